"""Scatters, running folds and sorts."""

import numpy as np
import pytest
from support import normal, parse
from support.gpu import OnGpu

import graphkiln as gk

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize(("axis", "reduction"), [(0, "none"), (1, "none"), (0, "add"), (1, "max")])
def test_scatters(axis, reduction):
    """Only updates that are combined may collide."""
    shape = "k, n" if axis == 0 else "n, k"
    graph = f"""(float[n, n] x, int64[{shape}] at, float[{shape}] updates) => (y) {{
        y = ScatterElements<axis = {axis}, reduction = "{reduction}">(x, at, updates)
    }}"""
    model, random = OnGpu(parse(graph)), np.random.default_rng(0)
    for n, k in (0, 0), (1, 1), (19, 7):
        at = random.integers(-n, max(n, 1), (k, n))
        if reduction == "none":
            at = random.permuted(np.indices((n, n))[0] - 3 * (n > 3), axis=0)[:k]
        model.at({"at": at.T if axis else at}, n=n, k=k)
    with pytest.raises(gk.InputError, match="index 5 is out of range"):
        model.native.run({"x": normal(1, 1), "at": np.array([[5]]), "updates": normal(1, 1)})


@pytest.mark.parametrize(("element", "axis"), [("float", 0), ("int64", 1), ("float16", 1)])
def test_running_sums(element, axis):
    model = parse(f"({element}[m, n] x) => (y) {{ y = CumSum(x, axis) }}", axis=axis)
    OnGpu(model).sweep(m=[0, 9], n=[1, 263])


@pytest.mark.parametrize(("axis", "largest"), [(0, 0), (1, 1)])
def test_sorts_keep_ties_in_order_and_take_nan_as_largest(axis, largest):
    graph = f"""(float[m, n] x) => (values, positions) {{
        all = Shape<start = {axis}, end = {axis + 1}>(x)
        values, positions = TopK<axis = {axis}, largest = {largest}>(x, all)
    }}"""
    model, choices = OnGpu(parse(graph)), np.float32([np.nan, -np.inf, -2, -0.0, 0, 1e-45, 1, np.inf])
    for shape in (0, 2), (1, 1), (131, 2):
        model.run({"x": np.random.default_rng(0).choice(choices, np.roll(shape, axis))})
