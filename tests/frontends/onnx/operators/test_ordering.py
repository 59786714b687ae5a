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


@pytest.mark.parametrize(("op_type", "fold"), [("CumSum", np.sum), ("CumProd", np.prod)])
@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_cumulative(target, op_type, fold, exclusive, reverse):
    source, _ = node_model(
        op_type, normal(1, 1), Const(-2), exclusive=exclusive, reverse=reverse, opset=26, symbolic=True
    )
    model = gk.compile(source, target=target)
    for x in (normal(5, 19), normal(1, 2), normal(0, 3)):
        expected = np.empty_like(x)
        for row in range(len(x)):
            expected[row] = fold(x[row + exclusive :] if reverse else x[: row + 1 - exclusive], 0)
        assert_close(model.run({"x0": x})["y0"], expected)


def test_halves_are_summed_in_float32(target):
    assert run_node(target, "CumSum", np.ones(3000, np.float16), np.int32(0))[-1] == 3000


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_with_a_fed_k_keeps_ties_in_order(target, largest):
    graph = f"(int32[N, M] x, int64[1] k) => (y, at) {{ y, at = TopK<axis = 0, largest = {largest}>(x, k) }}"
    model = gk.compile(parse(graph), target=target)
    x = np.random.default_rng(0).integers(-3, 3, (40, 3), np.int32)
    order = np.argsort(-x if largest else x, 0, stable=True)
    for k in (0, 1, 17, 40):
        values, indices = model.run({"x": x, "k": [k]}).values()
        assert_close(indices, order[:k])
        assert_close(values, np.take_along_axis(x, order[:k], 0))
    assert_native(model, target)
    with pytest.raises(gk.InputError, match=r"TopK 'y'.*more than axis 0"):
        model.run({"x": x, "k": [41]})


def test_top_k_takes_nan_as_largest_and_k_as_an_attribute(target):
    _, indices = run_node(target, "TopK", np.float16([1, np.nan, np.inf, -0.0, 0]), k=5, opset=9, outputs=2)
    assert indices.tolist() == [1, 2, 0, 3, 4]


@pytest.mark.parametrize("is_sorted", [0, 1])
@pytest.mark.parametrize(
    ("x", "attributes"),
    [
        (np.float32([[2, 1, 1], [3, -4, 3]]), {}),
        (np.int64([[[1, 0, 1, 0]], [[5, 7, 5, 2]]]), {"axis": -1}),
        (np.array(["b", "a", "b", ""], object), {}),
    ],
)
def test_unique_like_onnxruntime(target, x, attributes, is_sorted):
    model, feeds = node_model("Unique", x, outputs=4, sorted=is_sorted, symbolic=True, **attributes)
    for actual, expected in zip(run(model, feeds, target), onnxruntime_outputs(model, feeds)):
        assert_close(actual, expected)


@pytest.mark.parametrize(("shape", "count"), [((0, 3), 0), ((3, 0), 1)])
def test_unique_of_an_empty_tensor(target, shape, count):
    results = run_node(target, "Unique", normal(*shape), outputs=4, axis=0)
    assert [result.shape for result in results] == [(count, shape[1]), (count,), shape[:1], (count,)]


@pytest.mark.parametrize("axis", [0, -1])
def test_log_cum_sum_exp_spans_any_range(target, axis):
    inf, nan, two = np.inf, np.nan, np.log(2)
    x = np.float32([[-inf, -inf, -1000, -1000, 1000], [0, inf, inf, nan, 0]])
    expected = np.float32([[-inf, -inf, -1000, -1000 + two, 1000], [0, inf, inf, nan, nan]])
    x, expected = (x, expected) if axis else (x.T, expected.T)
    assert_close(run_node(target, "LogCumSumExp", x, axis=axis, opset=29, symbolic=True), expected)
