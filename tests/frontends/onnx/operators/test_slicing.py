import itertools

import numpy as np
import pytest
from support import Const, assert_close, assert_native, node_model, normal, parse, run_node

import graphkiln as gk

LOWEST, HIGHEST = -(2**63), 2**63 - 1
POSITIONS = [LOWEST, -7, -5, -2, -1, 0, 1, 4, 5, HIGHEST]


def naive_slice(x, start, end, step, axis):
    """Python's slice, except that a start before the first element is the first, going backwards too."""
    return np.take(x, np.arange(x.shape[axis])[max(start, -x.shape[axis]) : end : step], axis)


def test_every_fed_slice_compiles_once(target):
    graph = """(float[N, M] x, int64[1] start, int64[1] end, int64[1] axis, int64[1] step) => (y) {
        y = Slice(x, start, end, axis, step) }"""
    model = gk.compile(parse(graph), target=target)
    steps = [LOWEST, -2, -1, 1, 3, HIGHEST]
    for n, (start, end, step) in enumerate(itertools.product(POSITIONS, POSITIONS, steps)):
        x, axis = normal(*[(5, 3), (1, 5), (0, 2), (5, 21), (2, 0)][n % 5]), n // 7 % 4 - 2
        feeds = {"x": x, "start": [start], "end": [end], "axis": [axis], "step": [step]}
        assert_close(model.run(feeds)["y"], naive_slice(x, start, end, step, axis))
    assert_native(model, target)
    with pytest.raises(gk.InputError, match="Slice 'y': a step must not be 0"):
        model.run(feeds | {"step": [0]})


@pytest.mark.parametrize("step", [-2, -1, 1, 3])
def test_every_constant_slice_of_a_symbolic_axis(step):
    for start, end in itertools.product(POSITIONS, POSITIONS):
        source, _ = node_model("Slice", normal(1), *map(Const, ([start], [end], [0], [step])), symbolic=True)
        model = gk.compile(source, target="ref")
        for x in map(normal, (0, 1, 5, 8)):
            assert_close(model.run({"x0": x})["y0"], naive_slice(x, start, end, step, 0))
        assert model.stats.compilations == 1


def test_before_opset_10_the_bounds_are_attributes(target):
    x = normal(3, 4, 5)
    assert_close(run_node(target, "Slice", x, starts=[1, -3], ends=[9, -1], opset=9), x[1:, -3:-1])
    assert_close(run_node(target, "Slice", x, starts=[1], ends=[3], axes=[2], opset=9), x[..., 1:3])


@pytest.mark.parametrize(
    ("inputs", "attributes", "lengths"),
    [
        ([], {"opset": 13}, [5, 5]),
        ([], {"opset": 11, "split": [3, 0, 7]}, [3, 0, 7]),
        ([np.int64([9, 1])], {}, [9, 1]),
        ([], {"num_outputs": 4}, [3, 3, 3, 1]),
        ([], {"num_outputs": 6}, [2, 2, 2, 2, 2, 0]),
    ],
)
def test_split(target, inputs, attributes, lengths):
    x = normal(2, 10)
    parts = run_node(target, "Split", x, *inputs, axis=-1, outputs=len(lengths), symbolic=True, **attributes)
    for actual, expected in zip(parts, np.split(x, np.cumsum(lengths)[:-1], 1)):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [([], {"opset": 13}), ([[2, 2]], {}), ([[6, -1]], {}), ([[5]], {}), ([], {"num_outputs": 3})],
)
def test_the_parts_of_a_split_must_add_up(target, inputs, attributes):
    with pytest.raises(gk.Error, match="Split 'node'"):
        run_node(target, "Split", normal(5), *inputs, outputs=2, **attributes)


def test_the_last_n_elements_need_no_second_variant(target):
    graph = "(float[M] x, float[N] like) => (y) { n = Shape(like)  start = Neg(n)  y = Slice(x, start, end) }"
    model, x = gk.compile(parse(graph, end=[2**62]), target=target), normal(5)
    for count, compilations in (2, 1), (7, 1), (0, 2):
        assert_close(model.run({"x": x, "like": normal(count)})["y"], x[-count:])
        assert model.stats.compilations == compilations
