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


def test_a_convolution_of_patches_that_are_folded_back_into_an_image():
    graph = """(float[B, 4, 16, 8] x) => (y) {
        a = Transpose<perm = [0, 3, 2, 1]>(x)  b = Reshape(a, patches)
        c = Transpose<perm = [0, 2, 1, 3]>(b)  d = Reshape(c, image)
        y = Conv(d, w)
    }"""
    constants = {"patches": [-1, 4, 2, 2], "image": [-1, 8, 8, 8]}
    check(graph, {"x": normal(3, 4, 16, 8)}, w=normal(16, 8, 1, 1), **constants)


def test_a_convolution_of_one_channel_whose_taps_lie_unevenly():
    graph = """(float[B, 4, 6] x) => (y) {
        a = Transpose<perm = [0, 2, 1]>(x)  b = Reshape(a, signal)  y = Conv(b, w)
    }"""
    check(graph, {"x": normal(2, 4, 6)}, w=normal(16, 1, 5), signal=[0, 1, 24])


def test_a_host_step_that_reads_the_first_part_of_a_concatenated_output():
    graph = """(float[2, 3] x) => (y, text) {
        a = Relu(x)  b = Neg(x)  y = Concat<axis = 0>(a, b)  text = Cast<to = 8>(a)
    }"""
    check(graph, {"x": normal(2, 3)})
