"""Models that are small on disk, but ask for boundless memory, time or depth."""

import numpy as np
import onnx.parser
import pytest
from onnx import helper, numpy_helper
from support import assert_close, normal, parse, run
from support.plans import kinds, planned

import graphkiln as gk
from graphkiln.frontends.onnx.support import MAX_NESTING
from graphkiln.system import memory


def chain(step, count):
    """Nodes from `v0` to `y`. A step makes `v{1}` from `v{0}`."""
    return " ".join(step.format(n, n + 1) for n in range(count)) + f" y = Identity(v{count})"


def calls(depth, body):
    """Each function's body calls `G`, which stands for the next one. The last one negates."""
    model = parse("(float[2] x) => (y) { y = local.F0(x) }")
    for n in range(depth):
        nodes = body.replace("G", f"local.F{n + 1}") if n + 1 < depth else "y = Neg(x)"
        text = f'<domain: "local", opset_import: ["" : 21]> F{n} (x) => (y) {{ {nodes} }}'
        model.functions.append(onnx.parser.parse_function(text))
    return model


def branches(depth):
    nodes = f"y{depth} = Neg(x)"
    for n in reversed(range(depth)):
        otherwise = f"else_branch = no () => (z{n}) {{ z{n} = Abs(x) }}"
        nodes = f"y{n} = If(c) <then_branch = yes () => (y{n + 1}) {{ {nodes} }}, {otherwise}>"
    return parse(f"(float[2] x, bool c) => (y0) {{ {nodes} }}")


@pytest.mark.parametrize(
    ("graph", "constants", "complaint"),
    [
        ("(float[4294967296, 4294967296] x) => (y) { y = Relu(x) }", {}, "'x'.*too large"),
        ("(float[0, 4294967296, 4294967296] x) => (y) { y = Relu(x) }", {}, "'x'.*too large"),
        ("(float[1] x) => (y) { y = Expand(x, s) }", {"s": [2**32, 2**32]}, "Expand 'y'.*too large"),
        ("(float[4] x) => (y) { y = Tile(x, s) }", {"s": [2**62]}, "Tile 'y'.*too large"),
        ("(float[4] x) => (y) { y = Pad(x, s) }", {"s": [2**63 - 1] * 2}, "Pad 'y'.*too large"),
        ("(float[4] x) => (y) { y = Reshape(x, s) }", {"s": [2**62 + 1, 4]}, "cannot be reshaped"),
        ("() => (y) { y = Range(a, b, c) }", {"a": 0, "b": 2**62, "c": 1}, "Range 'y'.*too large"),
        ("() => (y) { y = ConstantOfShape(s) }", {"s": [1] * 33}, "33 axes, but the limit is 32"),
        ("(float[1] x, int64[2147483648] s) => (y) { y = Reshape(x, s) }", {}, "too long for a list"),
        (
            "(float[1] x) => (y) { s = Range(a, b, c) y = Unsqueeze(x, s) }",
            {"a": 0, "b": 99999, "c": 1},
            "axes",
        ),
        ("(float[1] x, float[1] x) => (y) { y = Neg(x) }", {}, "2 inputs have the name 'x'"),
    ],
)
def test_impossible_shapes_are_refused_when_compiling(graph, constants, complaint):
    with pytest.raises(gk.ModelError, match=complaint):
        gk.compile(parse(graph, **constants))


@pytest.mark.parametrize("shape", [[2**40], [2**40, 2**40], [2**31, 2**31, 4]])
def test_a_fed_shape_that_no_memory_holds(target, shape):
    model = parse(f"(int64[{len(shape)}] s) => (y) {{ y = ConstantOfShape(s) }}")
    with pytest.raises(gk.InputError, match=r"memory|too large"):
        run(model, {"s": shape}, target)


def test_arithmetic_on_shapes_wraps_around_as_on_any_tensor(target):
    graph = f"(float[N, 3] x) => (y) {{ v0 = Shape(x) {chain('v{1} = Mul(v{0}, v{0})', 40)} }}"
    (powers,) = run(parse(graph), {"x": normal(1, 3)}, target)
    assert powers.view(np.uint64).tolist() == [1, pow(3, 2**40, 2**64)]


def test_sizes_that_grow_with_every_node_are_left_to_the_run(target):
    step = "s{0} = Shape(v{0})  v{1} = Tile(v{0}, s{0})"
    model = gk.compile(parse(f"(float[N] v0) => (y) {{ {chain(step, 40)} }}"), target=target)
    assert model.run({"v0": [5]})["y"].tolist() == [5]


def test_a_fed_shape_of_many_axes():
    model = parse("(float[2, 3] x, int64[30] s) => (y) { y = Reshape(x, s) }")
    assert run(model, {"x": normal(2, 3), "s": [1] * 29 + [-1]}, "ref")[0].shape == (1,) * 29 + (6,)


def test_a_long_chain_of_slices_needs_no_recursion():
    step = "s{0} = Slice(v{0}, one, far, zero, two)  v{1} = Concat<axis = 0>(s{0}, v0)"
    model = parse(f"(float[N] v0) => (y) {{ {chain(step, 400)} }}", zero=[0], one=[1], two=[2], far=[50])
    expected = x = normal(7)
    for _ in range(400):
        expected = np.concatenate([expected[1:50:2], x])
    assert_close(run(model, {"v0": x}, "ref")[0], expected)


def test_folding_never_reads_all_of_a_vast_constant():
    model = parse("() => (y) { c = ConstantOfShape(s)  y = ReduceSum(c) }", s=[2**23, 2**23])
    assert "reduce" in str(gk.parse_onnx(model))


def test_large_weights_that_a_vector_scales_still_fold():
    graph = "(float[1, 2048] x) => (y) { v = Mul(w, s)  y = MatMul(x, v) }"
    assert kinds(planned(parse(graph, w=np.ones((2048, 2200), np.float32), s=normal(2200)))) == ["matmul"]


@pytest.mark.parametrize(("join", "start"), [("Concat<axis = 0>", normal(2)), ("StringConcat", ["ab"])])
def test_folding_stops_when_memory_runs_short(monkeypatch, join, start):
    monkeypatch.setattr(memory, "UNCHECKED_BYTES", 0)
    monkeypatch.setattr(memory, "available_bytes", lambda: 1 << 20)
    model = parse(f"() => (y) {{ {chain('v{1} = ' + join + '(v{0}, v{0})', 24)} }}", v0=start)
    with pytest.raises(gk.InputError, match=r"Concat .*2,097,152 bytes.* more memory than there is"):
        run(model, {}, "ref")


def test_a_sparse_tensor_that_is_vast_when_dense():
    model = parse("() => (y) { y = Identity(w) }")
    parts = numpy_helper.from_array(np.float32([1]), "w"), numpy_helper.from_array(np.array([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2**44]))
    with pytest.raises(gk.ModelError, match="'w' is too large"):
        gk.compile(model)


def test_nesting_up_to_the_limit(target):
    assert run(calls(MAX_NESTING, "y = G(x)"), {"x": [1, 2]}, target)[0].tolist() == [-1, -2]
    assert run(branches(MAX_NESTING), {"x": [1, 2], "c": True}, target)[0].tolist() == [-1, -2]


@pytest.mark.parametrize("depth", [MAX_NESTING + 1, 3000])
def test_functions_nested_beyond_it(depth):
    with pytest.raises(gk.UnsupportedError, match=f"nested more than {MAX_NESTING} deep"):
        gk.compile(calls(depth, "y = G(x)"))


def test_graphs_nested_beyond_it():
    with pytest.raises(gk.UnsupportedError, match=f"nested more than {MAX_NESTING} deep"):
        gk.compile(branches(MAX_NESTING + 1))
    model = onnx.ModelProto()
    graph = model.graph
    for _ in range(50):
        graph = graph.node.add().attribute.add().g
    with pytest.raises(gk.ModelError, match="nests its graphs"):
        gk.compile(model.SerializeToString())


def test_functions_that_expand_exponentially():
    with pytest.raises(gk.UnsupportedError, match="nodes, but the limit is 1,000,000"):
        gk.compile(calls(25, "t = G(x)  y = G(t)"))


def test_loops_that_are_recorded_exponentially_often(monkeypatch):
    monkeypatch.setattr("graphkiln.frontends.onnx.graph.MAX_RECORDINGS", 5)
    nodes = "r24 = Concat<axis = 0>(x, x)"
    for n in reversed(range(24)):
        grow = f"g{n} = Concat<axis = 0>(c{n}, r{n + 1})"
        body = f"b (int64 i{n}, bool k{n}, float[?] c{n}) => (k{n}, g{n}) {{ {nodes} {grow} }}"
        nodes = f'r{n} = Loop(n, "", x) <body = {body}>'
    with pytest.raises(gk.UnsupportedError, match="would take too long"):
        gk.parse_onnx(parse(f"(float[2] x, int64 n) => (r0) {{ {nodes} }}"))
