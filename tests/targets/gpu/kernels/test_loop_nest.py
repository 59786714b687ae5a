"""Pointwise kernels and reductions."""

import numpy as np
import pytest
from support import normal, parse, run
from support.gpu import OnGpu
from targets.cpu.kernels.test_loop_nest import POINTWISE

import graphkiln as gk

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise_work(name):
    OnGpu(parse(POINTWISE[name])).sweep(m=[0, 9], n=[1, 131])


@pytest.mark.parametrize("axis", [0, 1])
def test_gathers(axis):
    model = OnGpu(parse(f"(float[m, n] x, int64[k] at) => (y) {{ y = Gather<axis = {axis}>(x, at) }}"))
    model.at({"at": np.arange(-19, 19)}, m=19, n=19, k=38)
    for length, at in (19, [0, 3, -20, 1]), (0, [-20]):
        with pytest.raises(gk.InputError, match="index -20 is out of range"):
            model.native.run({"x": normal(*np.roll([length, 2], axis)), "at": np.array(at)})


@pytest.mark.parametrize("axes", [[0], [1], [2], [0, 2]], ids=str)
def test_sums_along_each_axis(axes):
    model = parse("(float[a, b, c] x) => (y) { y = ReduceSum(x, axes) }", axes=axes)
    OnGpu(model, atol=1e-4).sweep(a=[3], b=[0, 5], c=[1, 131])


@pytest.mark.parametrize(
    ("reduction", "element", "axis"),
    [
        ("Min", "int8", 0),
        ("Prod", "int64", 1),
        ("Max", "bool", 1),
        ("L1", "double", 1),
        ("Max", "bfloat16", 1),
    ],
)
def test_other_reductions(reduction, element, axis):
    model = parse(f"({element}[m, n] x) => (y) {{ y = Reduce{reduction}(x, axes) }}", axes=[axis])
    OnGpu(model).sweep(m=[9], n=[0, 3, 131])


@pytest.mark.parametrize("shape", ["m, 3", "3, n", "m, 0", "m, 40", "m, 1100"])
def test_folds_that_feed_one_another(shape):
    graph = f"(float[{shape}] x) => (y) {{ s = Softmax(x) y = LogSoftmax(s) }}"
    OnGpu(parse(graph)).sweep(m=[5], n=[1, 131])


def test_a_nan_in_any_lane_wins_the_maximum():
    x = normal(10, 140)
    x[range(1, 10), [0, 1, 2, 31, 64, 127, 128, 129, 139]] = np.nan
    y = OnGpu(parse("(float[m, n] x) => (y) { y = ReduceMax(x, axes) }", axes=[1])).run({"x": x})["y"]
    assert np.isnan(y).ravel().tolist() == [False] + [True] * 9


def test_positions_beyond_32_bits():
    graph = """(float[1] x) => (y) <int64[1] first = {5}, int64[1] end = {9000000000}, int64[1] axis = {0}> {
        shifted = Pad(x, pads) y = Slice(shifted, first, end, axis, step)
    }"""
    y = OnGpu(parse(graph, pads=[2**32 + 5, 2**30], step=[2**30])).native.run({"x": np.float32([7])})["y"]
    assert y.tolist() == [0, 0, 0, 0, 7, 0]


def test_random_streams_are_those_of_the_cpu():
    graph = """(float[n] x) => (uniform, gaussian) {
        uniform = RandomUniformLike<low = -3.0, high = 0.7>(x) gaussian = RandomNormalLike(x)
    }"""
    ours, theirs = (run(parse(graph), {"x": normal(1031)}, target, seed=7) for target in ("gpu", "cpu"))
    np.testing.assert_array_equal(ours[0], theirs[0])
    np.testing.assert_allclose(ours[1], theirs[1], atol=1e-5)


def test_sizes_beyond_32_bits_take_the_version_that_assumes_nothing():
    """The same few elements are read through a view of any length."""
    graph = """(float[1, 1] x, float[p] pattern, int64[2] shape, int64[1] step) => (y) {
        rows = Expand(pattern, shape)  flat = Reshape(rows, all)  picked = Slice(flat, zero, end, zero, step)
        y = Add(picked, x) }"""
    model = gk.compile(parse(graph, all=[-1], zero=[0], end=[2**62]), target="gpu")
    for rows in 4, 2**31:
        step = rows * 7 // 5 + 1
        feeds = {"x": np.float32([[0]]), "pattern": normal(7), "shape": [rows, 7], "step": [step]}
        np.testing.assert_array_equal(model.run(feeds)["y"][0], normal(7)[np.arange(0, 7 * rows, step) % 7])


def test_rows_that_are_whole_vectors_and_rows_that_are_not():
    OnGpu(parse("(float[a, b, c] x, float[a, 1, c] r) => (y) { y = Add(x, r) }")).sweep(
        a=[3], b=[5], c=[8, 6, 7]
    )
