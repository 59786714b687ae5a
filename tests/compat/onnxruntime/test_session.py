import copy
import pickle
import queue

import numpy as np
import onnx
import onnxruntime
import pytest
from support import assert_close, normal, parse

import graphkiln as gk
from graphkiln.compat import onnxruntime as stand_in

X, WEIGHTS = normal(2, 3), normal(3, 4)
TWO_OUTPUTS = "(float[N, 3] x) => (float[N, 3] y, z) { y = Neg(x)  z = MatMul(x, w) }"


def open_session(ort, graph=TWO_OUTPUTS, *arguments, **keywords):
    constants = {"w": WEIGHTS} if graph == TWO_OUTPUTS else {}
    return ort.InferenceSession(parse(graph, **constants).SerializeToString(), *arguments, **keywords)


def test_outputs_come_in_the_order_that_is_asked_for(ort):
    session = open_session(ort)
    for names, expected in [
        (None, [-X, X @ WEIGHTS]),
        ([], [-X, X @ WEIGHTS]),
        (["z", "y", "z"], [X @ WEIGHTS, -X, X @ WEIGHTS]),
        (("z",), [X @ WEIGHTS]),
    ]:
        for actual, wanted in zip(session.run(names, {"x": X}), expected, strict=True):
            assert_close(actual, wanted)


def test_the_forms_of_a_feed(ort):
    session = open_session(ort)
    for feeds in {"x": X.tolist()}, {"x": ort.OrtValue.ortvalue_from_numpy(X)}, {"x": X, "unused": None}:
        assert_close(session.run(["y"], feeds)[0], -X)


def test_a_declared_scalar_takes_any_shape(ort):
    session = open_session(ort, "(float x, float[2] b) => (y) { y = Add(x, b) }")
    for x in np.float32([[1], [5]]), np.array(1, np.float32), np.float32([3]):
        assert_close(session.run(None, {"x": x, "b": np.float32([1, 2])})[0], x + np.float32([1, 2]))


@pytest.mark.parametrize(
    "graph",
    [
        TWO_OUTPUTS,
        "(double x, float16[-1] h, string[1] s, bfloat16[?] b, int4[2] n) => (y) { y = Neg(x) }",
        "(float[] x, float8e4m3fn[] f) => (float[] y) { y = Neg(x) }",
        "(seq(float) x, optional(bool[2]) k, map(string, int64) m) => (seq(float) y) { y = Identity(x) }",
        "(float[N, 1] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap<classlabels_int64s=[7]>(x) }",
        "(float[N, 2] x) => (y, z, w) { y = Concat<axis = 0>(x, x)  z = NonZero(x)  w = Shape(x) }",
        "(float[N, 2] x) => (float[rows, ?] y, float[rows, columns] z) { y = Neg(x)  z = Neg(x) }",
        "(float[N] x, float[1] b) => (y) <float[1] b = {2}> { y = Add(x, b) }",
    ],
)
def test_descriptions_are_spelt_as_the_real_ones(graph):
    def describe(ort):
        session = open_session(ort, graph)
        groups = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        return [[str(argument) for argument in group] for group in groups]

    assert describe(stand_in) == describe(onnxruntime)


def test_metadata_and_the_private_attributes_that_clients_read(ort, tmp_path):
    model = parse("(float x) => (y) { y = Neg(x) }")
    model.producer_name, model.model_version, model.doc_string = "maker", 3, "about"
    onnx.helper.set_model_props(model, {"character": "a\nb"})
    onnx.save(model, tmp_path / "model.onnx")
    session = ort.InferenceSession(tmp_path / "model.onnx")
    meta = session.get_modelmeta()
    assert (meta.producer_name, meta.version, meta.description, meta.graph_name) == (
        "maker",
        3,
        "about",
        "test",
    )
    assert meta.custom_metadata_map == {"character": "a\nb"}
    assert session._model_path == str(tmp_path / "model.onnx")
    assert session._providers == session.get_providers() == ["CPUExecutionProvider"]
    assert session._provider_options == session.get_provider_options() == {"CPUExecutionProvider": {}}


def test_each_error_is_caught_by_the_clause_that_clients_write(ort, tmp_path):
    errors, session = ort.capi.onnxruntime_pybind11_state, open_session(ort)
    stopped = ort.RunOptions()
    stopped.terminate = True
    for kind, call in [
        (errors.NoSuchFile, lambda: ort.InferenceSession(tmp_path / "absent.onnx")),
        (errors.InvalidProtobuf, lambda: ort.InferenceSession(b"junkjunk")),
        (errors.InvalidProtobuf, lambda: ort.InferenceSession(b"<html>Not found</html>")),
        (errors.Fail, lambda: open_session(ort, "(float x) => (y) { y = com.microsoft.Unheard(x) }")),
        (errors.Fail, lambda: open_session(ort, "(float[2] a, float[3] b) => (y) { y = Add(a, b) }")),
        (ValueError, lambda: session.run(None, {})),
        (errors.InvalidArgument, lambda: session.run(None, {"x": X, "other": X})),
        (errors.InvalidArgument, lambda: session.run(None, {"x": X[0]})),
        (errors.InvalidArgument, lambda: session.run(None, {"x": X.astype(np.int64)})),
        (errors.InvalidArgument, lambda: session.run(["other"], {"x": X})),
        (errors.Fail, lambda: session.run(None, {"x": X}, stopped)),
    ]:
        with pytest.raises(kind) as caught:
            call()
        assert isinstance(caught.value, gk.Error) == (ort is stand_in)


def test_tuning_is_accepted(ort):
    options, run_options = ort.SessionOptions(), ort.RunOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = 2, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    providers = [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
    session = open_session(ort, sess_options=options, providers=providers, disabled_optimizers=[])
    assert_close(session.run(["y"], {"x": X}, run_options)[0], -X)
    assert session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1


@pytest.mark.parametrize(
    "ask",
    [
        lambda: stand_in.SessionOptions().add_initializer("w", stand_in.OrtValue.ortvalue_from_numpy(X)),
        lambda: stand_in.SessionOptions().register_custom_ops_library("ops.so"),
        lambda: stand_in.SessionOptions().add_session_config_entry("session.gqa_value_layout", "BNHS"),
        lambda: stand_in.RunOptions().add_active_adapter(None),
        lambda: open_session(stand_in, providers=["CUDAExecutionProvider"]),
        lambda: open_session(stand_in).set_providers([("CUDAExecutionProvider", {})]),
        lambda: stand_in.OrtValue.ortvalue_from_numpy(X, "cuda"),
    ],
)
def test_what_cannot_be_honoured_is_refused(ask, no_gpu):
    with pytest.raises(gk.UnsupportedError):
        ask()


def test_falling_back_to_the_cpu_is_announced(no_gpu):
    with pytest.warns(match="CUDAExecutionProvider"):
        session = open_session(stand_in, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_sizes_can_be_fixed(ort):
    model = parse("(float[N, ?] x) => (float[N, ?] y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_FEATURE"
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("N", 2)
    options.add_free_dimension_override_by_name("unknown", 5)
    options.add_free_dimension_override_by_denotation("DATA_FEATURE", 3)
    session = ort.InferenceSession(model.SerializeToString(), options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [2, 3]


def test_bytes_with_a_folder_for_their_external_data(ort, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(parse(TWO_OUTPUTS, w=WEIGHTS), path, save_as_external_data=True, size_threshold=0)
    options = ort.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    assert_close(ort.InferenceSession(path.read_bytes(), options).run(["z"], {"x": X})[0], X @ WEIGHTS)


def test_the_optimised_file_can_be_loaded(ort, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    open_session(ort, sess_options=options)
    assert_close(ort.InferenceSession(tmp_path / "optimised.onnx").run(["z"], {"x": X})[0], X @ WEIGHTS)


@pytest.mark.parametrize("data_name", [None, "weights"])
def test_the_optimised_file_takes_its_data_along(tmp_path, data_name):
    weights, x = normal(64, 32), normal(2, 64)
    model = parse("(float[N, 64] x) => (y) { y = MatMul(x, w) }", w=weights)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    for folder in tmp_path / "cold", tmp_path / "warm":
        folder.mkdir()
        options = stand_in.SessionOptions(optimized_model_filepath=str(folder / "m.onnx"))
        if data_name:
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", data_name
            )
        stand_in.InferenceSession(tmp_path / "m.onnx", options)
        assert {path.name for path in folder.iterdir()} == {"m.onnx", data_name} - {None}
        assert_close(gk.compile(folder / "m.onnx").run({"x": x})["y"], x @ weights)


def test_external_initializers_are_given_by_name(ort):
    model = parse(TWO_OUTPUTS, w=WEIGHTS)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "absent")
    model.graph.initializer[0].ClearField("raw_data")

    def product(name, weights):
        options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(weights)
        options.add_external_initializers([name], [value])
        return ort.InferenceSession(model.SerializeToString(), options).run(["z"], {"x": X})[0]

    for weights in WEIGHTS, -WEIGHTS:
        assert_close(product("w", weights), X @ weights)
    for name, weights in ("other", WEIGHTS), ("w", WEIGHTS[1:]), ("w", WEIGHTS.astype(np.float64)):
        with pytest.raises(ort.capi._pybind_state.Fail):
            product(name, weights)


@pytest.mark.parametrize("body", ["y = Reshape(a, shape)", "y = Add(a, b)"])
def test_a_node_that_fails_is_told_from_a_wrong_feed(ort, body):
    model = parse(f"(float[N] a, float[M] b) => (float[?] y) {{ {body} }}", shape=np.array([4]))
    session, state = ort.InferenceSession(model.SerializeToString()), ort.capi._pybind_state
    with pytest.raises(state.Fail) as failure:
        session.run(None, {"a": normal(3), "b": normal(2)})
    assert isinstance(failure.value, state.InvalidArgument) or ort is not stand_in
    for names, a in (None, normal(4, 1)), (None, np.arange(4)), (["other"], normal(4)):
        with pytest.raises(state.InvalidArgument) as refusal:
            session.run(names, {"a": a, "b": normal(4)})
        assert not isinstance(refusal.value, state.Fail)


def test_running_in_the_background():
    session, answers = open_session(stand_in), queue.Queue()
    session.run_async(["y"], {"x": X}, lambda *answer: answers.put(answer), "mine")
    results, data, problem = answers.get(timeout=60)
    assert_close(results[0], -X)
    assert (data, problem) == ("mine", "")
    session.run_async(None, {}, lambda *answer: answers.put(answer), None)
    assert "'x' is not fed" in answers.get(timeout=60)[2]


def test_a_seed_makes_sessions_repeat(monkeypatch):
    monkeypatch.setattr(stand_in.session, "_seed", None)

    def draw():
        return (
            open_session(stand_in, "() => (y) { y = RandomNormal<shape = [4]>() }").run(None, {})[0].tolist()
        )

    assert draw() != draw()
    stand_in.set_seed(1)
    assert draw() == draw()


def test_a_session_can_be_copied():
    session = open_session(stand_in)
    for twin in pickle.loads(pickle.dumps(session)), copy.deepcopy(session):
        assert_close(twin.run(["y"], {"x": X})[0], -X)
        assert twin.get_modelmeta().graph_name == "test"
