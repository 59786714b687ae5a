"""Each approximation keeps within the error that its docstring states."""

import re
from functools import cache

import numpy as np
import pytest
from support.native import chooser

from graphkiln.ir.types import FLOAT32
from graphkiln.ops import Map
from graphkiln.ops.interpreter import apply
from graphkiln.targets.cpu.codegen.vector_math import APPROXIMATIONS

UNARY = [function for function in APPROXIMATIONS if function != "pow"]
FINITE = np.arange(0, 0x7F800000, 40_009, dtype=np.uint32).view(np.float32)
SAMPLES = np.concatenate(
    [FINITE, -FINITE, np.linspace(-105, 90, 40_001), np.linspace(-7, 7, 200_001)], dtype=np.float32
)


@cache
def exact(function):
    return apply(Map(function), [SAMPLES.astype(np.float64)])[0]


def allowed_error(function, nearest):
    promise = APPROXIMATIONS[function].__doc__
    amount, unit = re.match(r"Within (\S+) (ULP|times `x`)", promise).groups()
    step = np.spacing(abs(nearest)).astype(np.float64)
    error = float(amount) * step if unit == "ULP" else np.maximum(float(amount) * abs(SAMPLES), step)
    if limit := re.search(r"down to results of (\S+)\.", promise):
        return np.where(nearest < float(limit[1]), float(limit[1]), error)
    return error


def test_the_stated_errors(isa):
    compute = chooser(lambda b, x: {function: b.map(function, x) for function in UNARY}, FLOAT32)
    for function in UNARY:
        actual = compute(function, SAMPLES)
        with np.errstate(all="ignore"):
            nearest = exact(function).astype(np.float32)
            is_near = abs(actual - exact(function)) <= allowed_error(function, nearest)
        is_same = (actual == nearest) | (np.isnan(actual) & np.isnan(nearest))
        assert (is_near | is_same).all(), f"{function} is off at {SAMPLES[~(is_near | is_same)]}"


def test_the_errors_of_circular_functions(isa):
    limits = {"sin": 2, "cos": 2, "tan": 4}
    compute = chooser(lambda b, x: {function: b.map(function, x) for function in limits}, FLOAT32)
    for function, limit in limits.items():
        step = np.spacing(abs(exact(function).astype(np.float32)))
        assert (abs(compute(function, SAMPLES) - exact(function)) <= limit * step).all()


def pairs():
    """Every special number with every other, and then ordinary ones of all sizes."""
    special = np.array([0, 1e-45, 1e-39, 0.5, 1, 1.0000001, 2, 2.5, 3, 2**24 - 1, 3e38, np.inf, np.nan])
    grid = np.meshgrid(*[np.concatenate([special, -special])] * 2)
    random = np.random.default_rng(0)
    x = random.choice(SAMPLES, 200_000)
    near_one = 1 + random.normal(size=50_000) * 1e-3, random.normal(size=50_000) * 3e4
    whole_multiples = np.float32(0.3) * random.integers(2**29, size=50_000), np.full(50_000, 0.3)
    parts = (
        grid,
        (x, random.permutation(x)),
        (x, random.normal(size=x.size).round(1)),
        near_one,
        whole_multiples,
    )
    return [np.concatenate([part[n].ravel() for part in parts], dtype=np.float32) for n in (0, 1)]


@pytest.mark.parametrize(("function", "oracle", "ulps"), [("pow", np.power, 1), ("rem", np.fmod, 0)])
def test_functions_of_two_numbers(isa, function, oracle, ulps):
    x, y = pairs()
    actual = chooser(lambda b, x, y: {function: b.map(function, x, y)}, FLOAT32, FLOAT32)(function, x, y)
    with np.errstate(all="ignore"):
        expected = oracle(x.astype(np.float64), y.astype(np.float64))
        nearest = expected.astype(np.float32)
        is_near = abs(actual - expected) <= ulps * np.spacing(abs(nearest)).astype(np.float64)
    is_right = (is_near | (actual == nearest)) & (np.signbit(actual) == np.signbit(nearest))
    is_right |= np.isnan(actual) & np.isnan(nearest)
    assert is_right.all(), f"{function} is off at {x[~is_right]}, {y[~is_right]}"


def test_saturating_functions_never_overshoot(isa):
    compute = chooser(
        lambda b, x: {function: b.map(function, x) for function in ("tanh", "sigmoid")}, FLOAT32
    )
    every = np.arange(*np.array([6, 12], np.float32).view(np.uint32), dtype=np.uint32).view(np.float32)
    assert compute("tanh", every).max() == compute("sigmoid", 2 * every).max() == 1
    assert compute("tanh", -every).min() == -1
    assert compute("sigmoid", np.array([-np.inf, -1e9, -100], np.float32)).tolist() == [0, 0, 0]
