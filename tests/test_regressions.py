"""Small graphs on which the native target once went wrong. Most were found by `test_differential.py`."""

from support import assert_close, normal, parse, run


def check(graph, feeds, **constants):
    model = parse(graph, **constants)
    for actual, expected in zip(run(model, feeds, "cpu"), run(model, feeds, "ref")):
        assert_close(actual, expected)


def test_a_gather_from_a_reshaped_product_that_is_also_an_output():
    graph = "(float[B, S, 4] x, int64[2] at) => (p, y) { p = MatMul(x, w)  y = Gather<axis = 1>(p, at) }"
    check(graph, {"x": normal(2, 3, 4), "at": [2, 0]}, w=normal(4, 5))


def test_a_half_that_is_computed_in_float32_and_then_broadcast():
    graph = "(float16[N, 3] x) => (y) { m = ReduceSum(x, axes)  y = Equal(x, m) }"
    check(graph, {"x": [[1, 0, 0], [1, 2, 3]]}, axes=[1])
