"""Pointwise kernels and reductions."""

import numpy as np
import pytest
from support import assert_close, normal, parse, run
from support.native import Checked

LENGTHS = [0, 1, 3, 4, 15, 16, 17, 67]

POINTWISE = {
    "broadcast": "(float[m, n] x, float[n] r, float[m, 1] c) => (y) { s = Add(x, r) y = Mul(s, c) }",
    "transpose": "(double[m, n] x, double[n, m] z) => (y) { t = Transpose(x) y = Sub(t, z) }",
    "bytes": "(int8[m, n] x, bool[m, n] c) => (y) { n = Neg(x) y = Where(c, x, n) }",
    "halves": "(float16[m, n] x) => (y) { t = Transpose(x) y = Abs(t) }",
    "pad": "(float[m, n] x, float f) => (y) <int64[4] p = {1, 2, 0, 19}> { y = Pad(x, p, f) }",
    "backwards": """(float[m, n] x) => (y) <int64[1] last = {-1}, int64[1] end = {-999}, int64[1] step = {-3}>
        { y = Slice(x, last, end, last, step) }""",
    "strided": """(float[m, n] x) => (y) <int64[1] one = {1}, int64[1] end = {999}, int64[1] step = {2}>
        { y = Slice(x, one, end, one, step) }""",
    "interleaved": "(float[m, n, 1] x, float[m, n, 1] z) => (y) { y = Concat<axis = 2>(z, x) }",
    "colours last": "(float[m, 3, n] x) => (y) { y = Transpose<perm = [0, 2, 1]>(x) }",
    "padded pairs": """(uint8[m, 2, n] x) => (y) <int64[6] p = {0, 1, 0, 0, 2, 2}>
        { t = Transpose<perm = [0, 2, 1]>(x) y = Pad(t, p) }""",
    "flatten": "(int64[m, n] x) => (y) <int64[1] all = {-1}> { t = Transpose(x) y = Reshape(t, all) }",
    "concat": "(float[m, n] x, float[m, 3] z) => (y) { y = Concat<axis = 1>(z, x) }",
}


@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise_work(isa, name):
    Checked(parse(POINTWISE[name])).sweep(m=[0, 1, 5], n=LENGTHS)


@pytest.mark.parametrize("axis", [0, 1])
def test_gathers(isa, axis):
    model = Checked(parse(f"(float[m, n] x, int64[k] at) => (y) {{ y = Gather<axis = {axis}>(x, at) }}"))
    for length in LENGTHS[1:]:
        for count in (0, 1, 19):
            at = np.random.default_rng(length).integers(-length, length, count)
            model.at({"at": at}, m=length, n=length, k=count)


@pytest.mark.parametrize("axes", [[0], [1], [2], [0, 2], [0, 1, 2]], ids=str)
def test_sums_along_each_axis(isa, axes):
    model = parse("(float[a, b, c] x) => (y) { y = ReduceSum(x, axes) }", axes=axes)
    Checked(model, atol=1e-4).sweep(a=[1, 35], b=[0, 1, 33], c=[0, 1, 131])


@pytest.mark.parametrize(
    ("reduction", "element", "axis"),
    [("Max", "float", 1), ("Min", "int8", 0), ("Prod", "int64", 1), ("Max", "bool", 1), ("L1", "double", 0)],
)
def test_other_reductions(isa, reduction, element, axis):
    model = parse(f"({element}[m, n] x) => (y) {{ y = Reduce{reduction}(x, axes) }}", axes=[axis])
    Checked(model).sweep(m=[0, 1, 35], n=LENGTHS)


@pytest.mark.parametrize("shape", ["m, 3", "3, n", "m, 0", "m, 40"])
def test_rows_of_a_fixed_length(isa, shape):
    """A short fold is unrolled, and the loop that fills the vectors depends on the lengths."""
    Checked(parse(f"(float[{shape}] x) => (y) {{ y = Softmax(x) }}")).sweep(m=[0, 1, 19], n=[1, 70])


def test_folds_that_feed_one_another(isa):
    model = parse("(float[m, n] x, float[n] gain) => (y) { y = LayerNormalization(x, gain, gain) }")
    Checked(model, atol=1e-4).sweep(m=[0, 1, 5], n=[*LENGTHS, 4200])


def test_a_nan_in_any_lane_wins_the_maximum(isa):
    x = normal(70, 70)
    np.fill_diagonal(x[1:], np.nan)
    (y,) = run(parse("(float[m, n] x) => (y) { y = ReduceMax(x, axes) }", axes=[1]), {"x": x})
    assert np.isnan(y).ravel().tolist() == [False] + [True] * 69


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((1, 1, 1 << 22), [2]), ((1 << 20, 1, 4), [0]), ((1 << 10, 2, 1 << 11), [0, 2])],
    ids=str,
)
def test_long_sums_do_not_drift(isa, shape, axes):
    """Added one by one in float32, a million tenths come out 1% too high."""
    x = np.full(shape, 0.1, np.float32)
    (y,) = run(parse("(float[a, b, c] x) => (y) { y = ReduceSum(x, axes) }", axes=axes), {"x": x})
    assert_close(y, x.sum(tuple(axes), np.float64, keepdims=True).astype(np.float32), rtol=2e-6)


def test_rounding_straight_to_an_integer(isa):
    model = Checked(parse("(float[n] x) => (y) { r = Round(x) y = Cast<to = 6>(r) }"))
    ties, beyond = np.arange(-20, 20) / 2, [2**31, -(2**31) - 300, np.inf, np.nan]
    y = model.run({"x": np.float32([*ties, *beyond])})["y"]
    assert y[19:26].tolist() == [0, 0, 0, 1, 2, 2, 2] and set(y[-4:]) == {-(2**31)}


def test_scaled_terms_are_rounded_before_they_are_summed(isa):
    graph = "(float[m, 2] x) => (y) { s = Mul(x, scale) y = ReduceSum(s, axes) }"
    Checked(parse(graph, scale=np.float32(0.05), axes=[1]), rtol=0, atol=0).at(m=100)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_softmax_that_leaves_its_terms_in_its_result(isa, axis):
    graph = f"(float[a, b, c] x) => (y) {{ s = Softmax<axis = {axis}>(x) y = Mul(s, x) }}"
    Checked(parse(graph)).sweep(a=[0, 1, 5], b=[3], c=[1, 7, 70])


def test_a_long_sum_of_terms_that_hold_a_larger_sum():
    graph = """(float[6, 32, 17] x, float[32, n] z) => (y) {
        s = ReduceSum(x, last)  p = Mul(z, s)  y = ReduceSum(p, last) }"""
    Checked(parse(graph, last=np.array([-1])), atol=1e-4).sweep(n=[3, 40])
