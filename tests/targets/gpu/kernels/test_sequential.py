"""Scatters, running folds and sorts."""

import numpy as np
import pytest
from support import normal, parse
from support.gpu import OnGpu, gpu_plan, unbuilt
from support.plans import launches

import graphkiln as gk
from graphkiln.ir.size import evaluate
from graphkiln.passes import gpu as passes
from graphkiln.planner.ir.kernels import volume
from graphkiln.targets.gpu.target import ARCHS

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


@pytest.mark.parametrize("rest", [(), (5,)], ids=str)
def test_updates_that_collide_are_added_in_order_by_many_programs(rest):
    """Their magnitudes differ so much that any other order would round otherwise."""
    tail, random = "".join(f", {n}" for n in rest), np.random.default_rng(0)
    graph = f"""(float[7, 9{tail}] x, int64[k, 2] at, float[k{tail}] updates) => (y) {{
        y = ScatterND<reduction = "add">(x, at, updates)
    }}"""
    at, updates = random.integers(-7, 7, (200, 2)), np.float32(10 ** random.uniform(-4, 4, (200, *rest)))
    expected, feeds = normal(7, 9, *rest), {"x": normal(7, 9, *rest), "at": at, "updates": updates}
    np.add.at(expected, tuple(at.T), updates)
    np.testing.assert_array_equal(gk.compile(parse(graph), target="gpu").run(feeds)["y"], expected)
    (version, *_) = unbuilt(launches(gpu_plan(parse(graph)))[-1].kernel)
    assert evaluate(version.code.programs, lambda _: 10_000) >= ARCHS["sm_90"].sms


@pytest.mark.parametrize(("element", "largest"), [("float", 0), ("float", 1), ("int64", 0), ("int8", 1)])
def test_the_first_few_of_many_are_found_in_heats(element, largest, monkeypatch, empty_cache):
    for name, value in ("HEAT_SIZE", 8), ("MIN_HEAT_RATIO", 2), ("MAX_FINALISTS", 8):
        monkeypatch.setattr(passes, name, value)
    graph = (
        f"({element}[n, 2] x, int64[1] k) => (y, at) {{ y, at = TopK<axis = 0, largest = {largest}>(x, k) }}"
    )
    model, random = OnGpu(parse(graph)), np.random.default_rng(0)
    extremes = {"float": np.float32([np.nan, -np.inf, 0, np.inf]), "int64": np.int64([2**63 - 1, 0])}
    choices = extremes.get(element, np.int8([-128, 5]))
    for n, k in (0, 0), (3, 3), (61, 3), (21, 9):
        model.run({"x": random.choice(choices, (n, 2)), "k": np.array([k])})
    for choice in choices[:2]:
        model.run({"x": np.full((9, 2), choice), "k": np.array([3])})


def test_the_work_of_finding_the_first_few_grows_with_their_number():
    plan = gpu_plan(parse("(float[1, n] x) => (y, at) { y, at = TopK(x, k) }", k=[50]))
    sorts = [launch.kernel for launch in launches(plan) if launch.kernel.kind == "sort"]
    for n in 10**4, 10**6:
        comparisons = sum(evaluate(volume(*sort.loops, *sort.steps), lambda _, n=n: n) for sort in sorts)
        assert comparisons < 500 * n
