import numpy as np
import pytest
from support import normal, parse
from support.rewrites import Rewritten

from graphkiln.ops import Composite, Conv, MatMul


def lowered(graph, opset=21, size=4, **constants):
    return Rewritten(parse(graph, opset, **constants), lowered=True, size=size, atol=1e-3)


@pytest.mark.parametrize(
    ("heads", "has_kernel"),
    [("float[1, 4, 4, 4]", True), ("double[1, 4, 4, 4]", False), ("float[1, 4, 4, 1025]", False)],
)
def test_only_a_composite_that_has_a_kernel_is_kept(heads, has_kernel):
    graph = f"({heads} q, {heads} k) => (y) {{ a = Attention(q, k, k) y = Softmax(a) }}"
    assert len(lowered(graph, opset=23).values(Composite)) == has_kernel


@pytest.mark.parametrize(("columns", "stays"), [(1, False), (2, True)])
def test_a_product_with_one_column_becomes_a_sum(columns, stays):
    graph = f"(float[4, 4, 4] x, float[4, 4, {columns}] w) => (y) {{ y = MatMul(x, w) }}"
    assert bool(lowered(graph).values(MatMul)) == stays


@pytest.mark.parametrize(
    ("maps", "groups", "stays"), [(4, 4, False), (8, 4, False), (2, 1, False), (4, 2, False), (12, 4, True)]
)
def test_a_convolution_with_few_maps_in_a_group_becomes_a_sum(maps, groups, stays):
    graph = f"(float[4, 4, n, n] x) => (y) {{ y = Conv<group = {groups}, pads = [1, 0, 1, 2]>(x, w) }}"
    assert bool(lowered(graph, w=normal(maps, 4 // groups, 3, 3)).values(Conv)) == stays


@pytest.mark.parametrize("reduction", ["Sum", "Max", "Min"])
@pytest.mark.parametrize(
    ("shape", "axes", "splits"),
    [
        ("300, 300", [0], True),
        ("3, 40001", [1], True),
        ("n, n, n, n", [0, 2], True),
        ("n, 1, n", [0, 2], True),
        ("300, 300", [1], False),
        ("20, 20", [0], False),
        ("16, 40001", [1], False),
    ],
)
def test_long_columns_and_a_few_long_rows_are_reduced_in_chunks(reduction, shape, axes, splits):
    """The values have one sign, so that padding with anything but the identity shows."""
    sign = "Neg" if reduction == "Max" else "Identity"
    graph = f"(float[{shape}] x) => (y) {{ e = Exp(x) s = {sign}(e) y = Reduce{reduction}(s, axes) }}"
    assert lowered(graph, axes=axes).fired.count("split_reduction") == splits


def test_a_window_is_not_split_whatever_its_size_may_be():
    found = lowered("(float[1, 1, n] x, float[1, 1, t] w) => (y) { y = Conv(x, w) }")
    assert found.fired == ["thin_convolution"]


@pytest.mark.parametrize(
    ("weights", "attributes", "is_chosen"),
    [
        (normal(64, 64, 3, 3), "", True),
        (normal(64, 64, 3, 3), "<strides = [2, 2]>", False),
        (normal(64, 64, 3, 3), "<dilations = [1, 2]>", False),
        (normal(64, 64, 3, 2), "", False),
        (normal(64, 3, 3, 3), "", False),
        (np.full((64, 64, 3, 3), np.nan, np.float32), "", False),
        (np.full((64, 64, 3, 3), 3e38, np.float32), "", False),
    ],
    ids=["wide", "strided", "dilated", "other window", "few channels", "not finite", "huge"],
)
def test_winograd_is_for_wide_convolutions_of_3_by_3(weights, attributes, is_chosen):
    graph = f"(float[1, {weights.shape[1]}, 18, 18] x) => (y) {{ y = Conv{attributes}(x, w) }}"
    assert lowered(graph, w=weights).fired.count("choose_tile") == is_chosen
