from collections import defaultdict
from fractions import Fraction
from math import floor, prod

import numpy as np
import pytest
from support import assert_close, node_model, normal, run_node

import graphkiln as gk

COMBINE = {
    "none": lambda group: group[-1],
    "add": sum,
    "mul": prod,
    "min": min,
    "max": max,
    "mean": lambda group: sum(group) / len(group),
}


def naive_scatter(data, writes, combine):
    """`writes` are pairs of a position and a value."""
    groups = defaultdict(list)
    for position, value in writes:
        groups[tuple(at % size for at, size in zip(position, data.shape))].append(value.item())
    result = data.copy()
    for position, values in groups.items():
        result[position] = combine([data[position].item(), *values])
    return result


@pytest.mark.parametrize("reduction", COMBINE)
def test_scatter_elements(target, reduction):
    data, updates = normal(3, 4, 5), normal(2, 6, 5)
    indices = np.random.default_rng(0).integers(-4, 4, updates.shape)
    writes = (((i, indices[i, j, k], k), value) for (i, j, k), value in np.ndenumerate(updates))
    actual = run_node(
        target,
        "ScatterElements",
        data,
        indices,
        updates,
        axis=-2,
        reduction=reduction,
        opset=29,
        symbolic=True,
    )
    assert_close(actual, naive_scatter(data, writes, COMBINE[reduction]))


@pytest.mark.parametrize("depth", [0, 1, 2, 3])
def test_scatter_nd(target, depth):
    data = normal(3, 4, 5)
    indices, updates = np.random.default_rng(0).integers(-3, 3, (7, depth)), normal(7, *data.shape[depth:])
    writes = (((*indices[row], *rest), value) for (row, *rest), value in np.ndenumerate(updates))
    actual = run_node(target, "ScatterND", data, indices, updates, reduction="add", opset=29)
    assert_close(actual, naive_scatter(data, writes, sum))


def test_the_mean_of_integers_is_exact_and_rounds_down(target):
    data, indices = np.int64([2**63 - 1, -(2**63), -1, 4]), np.int64([0, 0, 1, 2])
    updates = np.int64([2**63 - 2, 2**63 - 1, -(2**63) + 1, -2])
    expected = naive_scatter(data, zip(indices[:, None], updates), lambda g: floor(Fraction(sum(g), len(g))))
    assert_close(
        run_node(target, "ScatterElements", data, indices, updates, reduction="mean", opset=29), expected
    )


@pytest.mark.parametrize(("reduction", "expected"), [("add", [True, True]), ("mul", [False, False])])
def test_booleans_combine_by_logic(target, reduction, expected):
    inputs = [True, False], [0, 1], [False, True]
    assert run_node(target, "ScatterElements", *inputs, reduction=reduction).tolist() == expected


def test_the_old_name_and_strings(target):
    data, updates = np.array(["a", "b"], object), np.array(["c"], object)
    assert run_node(target, "Scatter", data, [1], updates, opset=9).tolist() == ["a", "c"]


def test_scatter_leaves_the_feed_alone_and_checks_its_indices(target):
    source, feeds = node_model("ScatterND", np.zeros((2, 3), np.float32), [[1, 2]], np.float32([9]))
    model = gk.compile(source, target=target)
    assert model.run(feeds)["y0"].tolist() == [[0, 0, 0], [0, 0, 9]]
    assert not feeds["x0"].any()
    with pytest.raises(gk.InputError, match="the index 3 is out of range for an axis of length 3"):
        model.run(feeds | {"x1": [[0, 3]]})


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 3]), ("circular", [4, 13]), ("linear", None)])
def test_tensor_scatter(target, mode, starts):
    cache, update = normal(2, 3, 5, 4), normal(2, 3, 2, 4)
    expected = cache.copy()
    for row, start in enumerate(starts or [0, 0]):
        expected[row][:, (start + np.arange(2)) % 5] = update[row]
    actual = run_node(target, "TensorScatter", cache, update, starts, mode=mode, opset=24, symbolic=True)
    assert_close(actual, expected)


@pytest.mark.parametrize("start", [-1, 4])
def test_a_linear_update_must_fit_into_the_cache(target, start):
    with pytest.raises(gk.InputError, match="does not fit into the cache"):
        run_node(target, "TensorScatter", normal(1, 5, 4), normal(1, 2, 4), [start], opset=24)
