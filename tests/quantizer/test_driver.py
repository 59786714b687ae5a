"""What holds for every scheme."""

import numpy as np
import onnx
import pytest
from onnx import helper
from support import normal, parse
from support.plans import kinds, planned
from support.quantized import gemms, loss, operand_types

import graphkiln as gk

LOSSES = {"int8": 0.04, "int8-dynamic": 0.02, "int4": 0.15}
DENSE = "(float[N, 70] x) => (float[N, 256] y) { [dense] y = MatMul(x, w) }"
WEIGHTS, FEEDS = normal(70, 256), {"x": normal(16, 70)}


@pytest.fixture(params=LOSSES)
def scheme(request):
    return request.param


def check(original, scheme, feeds=FEEDS, source=None):
    model = gk.quantize(original if source is None else source, scheme, [feeds])
    assert 0 < loss(model, original, feeds) < LOSSES[scheme]
    return model


def test_a_product_shrinks_and_runs_on_integers(scheme):
    original = parse(DENSE, w=WEIGHTS)
    before = original.SerializeToString()
    model = check(original, scheme)
    assert original.SerializeToString() == before
    assert model.ByteSize() < 0.3 * len(before)
    (kernel,) = gemms(model)
    assert kernel.blocks.in_bytes if scheme == "int4" else kernel.lhs.dtype == np.uint8


@pytest.mark.parametrize(
    "node",
    [
        "y = Gemm<transB = 1>(x, w, c)",
        "y = Gemm<transA = 1, alpha = 0.5, beta = 3.0>(x, w, c)",
        "y = Gemm<beta = 0.0>(x, w, c)",
        "y = Gemm(x, w, x)",
        "t = Transpose(w) i = Identity(t) y = MatMul(x, i)",
    ],
)
def test_spellings_of_a_product(scheme, node):
    original = parse(f"(float[32, 32] x) => (float[32, 32] y) {{ {node} }}", w=normal(32, 32), c=normal(32))
    model = check(original, scheme, {"x": normal(32, 32, seed=1)})
    assert "w" not in [tensor.name for tensor in model.graph.initializer]


def test_embeddings_and_convolutions_are_stored_as_bytes(scheme):
    graph = """(int64[N, T] ids) => (float[N, 16, ?] y) {
        e = Gather(table, ids) t = Transpose<perm = [0, 2, 1]>(e) c = Conv(t, w) y = ConvTranspose(c, v)
    }"""
    original = parse(graph, table=normal(1024, 32), w=normal(64, 32, 3), v=normal(64, 16, 2))
    model = check(original, scheme, {"ids": np.arange(-24, 24).reshape(4, 12)})
    assert model.ByteSize() < 0.3 * original.ByteSize()


def test_layers_in_branches(scheme):
    graph = """(float[N, 70] x, bool which) => (float[N, 256] y) {
        y = If(which) <
            then_branch = first () => (float[N, 256] a) { a = MatMul(x, w) },
            else_branch = second () => (float[N, 256] b) { n = Neg(x) b = MatMul(n, w) }
        >
    }"""
    original = parse(graph, w=WEIGHTS)
    for which in np.array([True, False]):
        assert check(original, scheme, FEEDS | {"which": np.array(which)}).ByteSize() < 0.3 * WEIGHTS.nbytes


def test_layers_in_functions(scheme):
    original = parse("(float[N, 70] x) => (float[N, 256] y) { y = local.Dense(x, w) }", w=WEIGHTS)
    body, opsets = [helper.make_node("MatMul", ["a", "b"], ["c"])], [helper.make_opsetid("", 21)]
    original.functions.append(helper.make_function("local", "Dense", ["a", "b"], ["c"], body, opsets))
    original.opset_import.append(helper.make_opsetid("local", 1))
    check(original, scheme)


def test_weights_that_cannot_be_quantised_stay(scheme):
    graph = "(float[N, 70] x, float[70, 3] fed) => (y, z) { y = MatMul(x, fed) z = MatMul(x, w) }"
    original = parse(graph, w=np.full((70, 3), np.inf, np.float32))
    assert gk.quantize(original, scheme, [FEEDS | {"fed": normal(70, 3)}]) == original


def test_shared_weights_stay_in_float_for_an_excluded_node(scheme):
    graph = "(float[N, 70] x) => (y, z) { [kept] y = MatMul(x, w) n = Neg(x) z = MatMul(n, w) }"
    original = parse(graph, w=WEIGHTS)
    model = gk.quantize(original, scheme, [FEEDS], exclude=["kept"])
    assert original.graph.node[0] in model.graph.node
    assert original.graph.initializer[0] in model.graph.initializer
    assert operand_types(model) in (["float32", "uint8"], ["float32", "int32"])


def test_the_result_holds_what_was_external(scheme, tmp_path):
    graph = "(float[N, 70] x) => (float[N, 256] y) { p = MatMul(x, w) y = Add(p, c) }"
    original, path = parse(graph, w=WEIGHTS, c=normal(256)), tmp_path / "model.onnx"
    onnx.save(parse(graph, w=WEIGHTS, c=normal(256)), path, save_as_external_data=True, size_threshold=0)
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert check(original, scheme, source=path) == gk.quantize(gk.parse_onnx(path), scheme, [FEEDS])
    assert files == {file: file.read_bytes() for file in tmp_path.iterdir()}


def test_an_old_file_that_lists_its_weights_as_inputs(scheme, tmp_path):
    graph = """(float[N, 70] x, float[70, 256] w, float[256] c) => (float[N, 1, 256] y) {
        p = Gemm(x, w, c) k = Clip<min = -9.0>(p) y = Unsqueeze<axes = [1]>(k)
    }"""
    original, saved = (parse(graph, opset=7, w=WEIGHTS, c=normal(256)) for _ in range(2))
    original.ir_version = saved.ir_version = 3
    onnx.save(saved, tmp_path / "old.onnx", save_as_external_data=True)
    model = check(original, scheme, source=tmp_path / "old.onnx")
    assert [info.name for info in model.graph.input] == ["x"]


def test_attention_is_still_fused_after_a_change_of_opset():
    graph = """(float[N, 70] x) => (float[1, N, 256] y) {
        p = MatMul(x, w) size = Shape(p) shape = Concat<axis = 0>(one, size) q = Reshape(p, shape)
        k = Transpose<perm = [0, 2, 1]>(q) s = MatMul(q, k) a = Softmax<axis = 2>(s) y = MatMul(a, q)
    }"""
    assert "attention" in kinds(planned(check(parse(graph, opset=11, w=WEIGHTS / 50, one=[1]), "int8")))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"scheme": "int3"}, gk.UnsupportedError, "'int3'.*int8-dynamic"),
        ({"exclude": ["dens"]}, gk.InputError, "no node 'dens'"),
        ({"exclude": "dense"}, gk.InputError, "must be a list"),
        ({"source": parse(DENSE, w=WEIGHTS[1:])}, gk.ModelError, "'dense'"),
        (
            {"source": parse(DENSE.replace("float", "float16"), w=WEIGHTS.astype(np.float16))},
            gk.UnsupportedError,
            "not float32",
        ),
    ],
)
def test_refusals(arguments, error, message):
    with pytest.raises(error, match=message):
        gk.quantize(**{"source": parse(DENSE, w=WEIGHTS), "scheme": "int4"} | arguments)
