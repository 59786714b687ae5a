import numpy as np
import pytest
from support import (
    Const,
    assert_close,
    assert_native,
    node_model,
    normal,
    onnxruntime_outputs,
    parse,
    run,
    run_node,
)

import graphkiln as gk


def test_shape_arithmetic_vanishes():
    graph = """(float[B, S, 12] x) => (y) {
        shape = Shape(x)  b = Gather(shape, zero)  rows = Unsqueeze(b, first)
        s = Shape<start = 1, end = -1>(x)  twice = Mul(s, two)
        target = Concat<axis = 0>(rows, twice, rest)  y = Reshape(x, target) }"""
    program = gk.parse_onnx(parse(graph, zero=0, first=[0], two=2, rest=[-1]))
    assert program.outputs[0].shape == ("B", "2*S", 6)
    assert len(str(program).splitlines()) == 3


def test_reshape_to_a_fed_shape(target):
    graph = "(float[N, M] x, int64[3] shape) => (y) { y = Reshape(x, shape) }"
    model = gk.compile(parse(graph), target=target)
    x = normal(4, 6)
    for asked, shape in [([2, 3, 4], (2, 3, 4)), ([0, -1, 2], (4, 3, 2)), ([-1, 0, 1], (4, 6, 1))]:
        assert_close(model.run({"x": x, "shape": asked})["y"], x.reshape(shape))
    assert model.run({"x": x[:0], "shape": [-1, 2, 3]})["y"].shape == (0, 2, 3)
    for asked in ([2, 3, 5], [-1, -1, 2], [-1, 5, 1], [4, 6, 0], [-2, -3, 4]):
        with pytest.raises(gk.InputError, match="Reshape 'y'"):
            model.run({"x": x, "shape": asked})
    assert_native(model, target)


def test_a_shape_whose_product_wraps_around_is_refused(target):
    with pytest.raises(gk.InputError, match=r"cannot be reshaped|too large for 64 bits"):
        run_node(target, "Reshape", normal(0), [2**32, 2**32])


@pytest.mark.parametrize(("allowzero", "shape"), [(0, (0, 3, 2)), (1, (0, 0, 2))])
def test_a_zero_copies_a_size_unless_it_is_allowed(target, allowzero, shape):
    assert run_node(target, "Reshape", normal(0, 3), [0, 0, 2], allowzero=allowzero).shape == shape


def test_expand_to_a_fed_shape(target):
    graph = "(float[N, 1] x, int64[3] shape) => (y) { y = Expand(x, shape) }"
    model = gk.compile(parse(graph), target=target)
    for rows, shape in [(3, [2, 3, 4]), (3, [1, 1, 20]), (1, [2, 5, 1]), (1, [1, 0, 2]), (0, [2, 1, 2])]:
        x = normal(rows, 1)
        assert_close(model.run({"x": x, "shape": shape})["y"], x * np.ones(shape, np.float32))
    with pytest.raises(gk.InputError, match=r"Expand 'y'.*cannot be broadcast"):
        model.run({"x": normal(3, 1), "shape": [1, 2, 1]})
    assert_native(model, target)


def test_squeeze_without_axes_compiles_once_for_each_rank(target):
    model = gk.compile(parse("(float[N, 1, M] x) => (y) { y = Squeeze(x) }"), target=target)
    for shape in [(2, 1, 3), (1, 1, 3), (4, 1, 5), (1, 1, 2)]:
        assert_close(model.run({"x": normal(*shape)})["y"], normal(*shape).squeeze())
    assert model.stats.compilations == 2


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Shape", [normal(2, 3, 4)], {"start": -9, "end": -1}),
        ("Size", [normal(2, 3)], {}),
        ("Flatten", [normal(2, 3, 4)], {"axis": 0}),
        ("Flatten", [normal(2, 3, 4)], {"axis": -1}),
        ("Flatten", [normal(2, 3)], {"axis": 2}),
        ("Squeeze", [normal(1, 3, 1)], {"axes": [-1], "opset": 11}),
        ("Squeeze", [normal(1, 3, 1), [0]], {}),
        ("Unsqueeze", [normal(2, 3), Const([-1, 1])], {}),
        ("Transpose", [normal(2, 3, 4)], {}),
        ("Transpose", [normal(3, 3, 3)], {"perm": [1, 2, 0]}),
        ("Concat", [normal(2, 3), normal(2, 0), normal(2, 18)], {"axis": -1}),
        ("DepthToSpace", [normal(2, 8, 2, 3)], {"blocksize": 2}),
        ("DepthToSpace", [normal(2, 8, 2, 3)], {"blocksize": 2, "mode": "CRD"}),
        ("SpaceToDepth", [normal(2, 2, 6, 9)], {"blocksize": 3}),
    ],
)
def test_like_onnxruntime(target, op_type, inputs, attributes):
    model, feeds = node_model(op_type, *inputs, symbolic=True, **attributes)
    assert_close(*run(model, feeds, target), *onnxruntime_outputs(model, feeds))


def test_space_to_depth_is_undone_in_the_same_mode(target):
    x = normal(1, 3, 4, 6)
    deep = run_node(target, "SpaceToDepth", x, blocksize=2, mode="CRD", opset=28)
    assert_close(run_node(target, "DepthToSpace", deep, blocksize=2, mode="CRD"), x)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Reshape", [normal(2, 3), Const([4, -1])], {}, r"float32\[2, 3\] cannot be reshaped to \[4, -1\]"),
        ("Reshape", [normal(0, 3), Const([0, -1])], {"allowzero": 1}, "cannot be reshaped"),
        ("Squeeze", [normal(2, 1), Const([0])], {}, "does not have length 1"),
        ("Unsqueeze", [normal(2), Const([0, -3])], {}, "one axis twice"),
        ("Transpose", [normal(2, 3)], {"perm": [0, 0]}, "not a permutation"),
        ("Flatten", [normal(2)], {"axis": 2}, "out of range"),
        ("Concat", [normal(2, 3), normal(3, 3)], {"axis": 1}, "cannot be joined"),
        ("Concat", [normal(2), np.int64([1])], {"axis": 0}, "one element type"),
        ("DepthToSpace", [normal(1, 6, 1, 1)], {"blocksize": 2}, "4 does not divide"),
        ("SpaceToDepth", [normal(1, 1, 2, 2)], {"blocksize": 0}, "must be positive"),
    ],
)
def test_refusals(op_type, inputs, attributes, message):
    with pytest.raises(gk.ModelError, match=f"{op_type} 'node'.*{message}"):
        run_node("ref", op_type, *inputs, **attributes)


def test_concat_ignores_an_empty_operand_of_other_sizes_but_no_other(target):
    model = gk.compile(
        parse("(float[n, c] some, float[m, 4] x) => (y) { y = Concat<axis = 0>(some, x) }"), target=target
    )
    x = normal(2, 4)
    assert_close(model.run({"some": normal(0, 0), "x": x})["y"], x)
    assert_close(model.run({"some": x, "x": x})["y"], np.tile(x, (2, 1)))
    with pytest.raises(gk.InputError, match="cannot be joined"):
        model.run({"some": normal(1, 3), "x": x})


def test_a_tools_notes_on_a_node_are_ignored(target):
    assert_close(run_node(target, "Identity", normal(3), __note="any"), normal(3))
