import struct

import numpy as np
import pytest
from onnx import helper, numpy_helper
from support import assert_close, normal, onnxruntime_outputs, parse, run
from support.saved import saved_by_onnxruntime

import graphkiln as gk
from graphkiln.compat import onnxruntime as stand_in
from graphkiln.frontends.onnx.flatbuffer import Damaged, FlatBuffer

FEEDS = {"x": normal(3, 4), "trips": np.array(2)}


@pytest.fixture(scope="module")
def varied():
    """It has each kind of attribute, tensor and type that the format can hold."""
    model = parse(
        """(float[n, 4] x, int64 trips) => (float[n, 4] y, string[n] label, seq(float[4]) rows, z) {
            y = Loop(trips, , x) <body = step (int64 i, bool go, float[n, 4] s) => (bool on, float[n, 4] t) {
                on = Identity(go)
                l = LeakyRelu<alpha = 0.25>(s)
                t = Add(l, sparse)
            }>
            best = ArgMax<axis = -1, keepdims = 0>(y)
            label = Gather(names, best)
            rows = SplitToSequence<keepdims = 0>(x)
            shape = Shape(x)
            sevens = ConstantOfShape<value = float[1] {7}>(shape)
            scaled = ai.onnx.ml.Scaler<offset = [1.0], scale = [0.5]>(sevens)
            z = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b", "c", "d"]>(scaled)
        }""",
        names=np.array(["", "één", "two", "three"], object),
    )
    values = numpy_helper.from_array(np.float32([5]), "sparse")
    indices = numpy_helper.from_array(np.array([2]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4]))
    helper.set_model_props(model, {"author": "nobody"})
    return model


@pytest.fixture(scope="module")
def path(varied, tmp_path_factory):
    path = saved_by_onnxruntime(varied, tmp_path_factory.mktemp("ort") / "model.ort")
    assert path.read_bytes()[4:8] == b"ORTM"
    return path


def test_the_results_are_those_of_the_original(varied, path, target):
    y, label, rows, z = run(path, FEEDS, target)
    expected = onnxruntime_outputs(varied, FEEDS)
    assert_close(y, expected[0])
    assert_close(np.array(rows), expected[2])
    assert (label.tolist(), z) == (expected[1].tolist(), expected[3])


def test_the_stand_in_opens_it(varied, path):
    options = stand_in.SessionOptions()
    options.add_session_config_entry("session.load_model_format", "ORT")
    session = stand_in.InferenceSession(path.read_bytes(), options)
    assert [(each.name, each.shape) for each in session.get_inputs()] == [("x", ["n", 4]), ("trips", [])]
    assert session.get_modelmeta().custom_metadata_map == {"author": "nobody"}
    assert_close(session.run(["y"], FEEDS)[0], onnxruntime_outputs(varied, FEEDS)[0])


@pytest.mark.filterwarnings("ignore:the model does not show")
def test_large_weights_are_found_in_the_file_and_in_a_saved_model(tmp_path):
    original = parse("(float[1, 128, 4, 4] x) => (y) { y = Conv(x, w) }", w=normal(250, 128, 3, 3) / 32)
    feeds = {"x": normal(1, 128, 4, 4)}
    model = gk.compile(saved_by_onnxruntime(original, tmp_path / "model.ort"), target="ref")
    model.save(tmp_path / "model.kiln")
    for each in model, gk.load(tmp_path / "model.kiln"):
        assert_close(each.run(feeds)["y"], onnxruntime_outputs(original, feeds)[0])


def test_an_onnx_file_with_the_same_letters_is_not_taken_for_one():
    model = parse("(float[2] x) => (y) { y = Neg(x) }")
    model.producer_name = "ORTModule"
    assert model.SerializeToString()[4:8] == b"ORTM"
    assert run(model, {"x": np.float32([1, 2])}, "ref")[0].tolist() == [-1, -2]


def test_a_newer_version_is_refused(path):
    contents = path.read_bytes()
    assert contents.count(b"\1\0\0\0006\0") == 1
    with pytest.raises(gk.UnsupportedError, match="version 7"):
        gk.parse_onnx(contents.replace(b"\1\0\0\0006\0", b"\1\0\0\0007\0"))


def test_a_cut_file_is_refused(path):
    contents = path.read_bytes()
    for length in range(8, len(contents) - 8, 61):
        with pytest.raises(gk.ModelError, match="cut short"):
            gk.parse_onnx(contents[:length])


def test_no_damage_is_worse_than_an_error(path):
    random, refused = np.random.default_rng(0), 0
    for _ in range(200):
        contents = np.fromfile(path, np.uint8)
        contents[random.integers(8, contents.size, 3)] = random.integers(0, 256, 3)
        try:
            gk.parse_onnx(contents.tobytes())
        except gk.Error:
            refused += 1
    assert refused > 50


def test_tables_that_are_shared_without_end_are_refused():
    """Each table has two fields, which both lead to the next."""
    tables = (struct.pack("<iII", 8 + 12 * n, 8, 4) for n in range(60))
    contents = struct.pack("<I4H", 12, 8, 12, 4, 8) + b"".join(tables)

    def count(table):
        return 1 if table.depth == 59 else count(table.table(0)) + count(table.table(1))

    with pytest.raises(Damaged, match="overlap"):
        count(FlatBuffer(memoryview(contents)).root())
