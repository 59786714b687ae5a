"""Each approximation keeps within the error that its docstring states."""

import re
from functools import cache

import numpy as np
from support.native import chooser

from graphkiln.ir.types import FLOAT32
from graphkiln.ops import Map
from graphkiln.ops.interpreter import apply
from graphkiln.targets.cpu.codegen.vector_math import APPROXIMATIONS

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
    compute = chooser(lambda b, x: {function: b.map(function, x) for function in APPROXIMATIONS}, FLOAT32)
    for function in APPROXIMATIONS:
        actual = compute(function, SAMPLES)
        with np.errstate(all="ignore"):
            nearest = exact(function).astype(np.float32)
            is_near = abs(actual - exact(function)) <= allowed_error(function, nearest)
        is_same = (actual == nearest) | (np.isnan(actual) & np.isnan(nearest))
        assert (is_near | is_same).all(), f"{function} is off at {SAMPLES[~(is_near | is_same)]}"


def test_sines_and_cosines_are_within_2_ulp(isa):
    compute = chooser(lambda b, x: {function: b.map(function, x) for function in ("sin", "cos")}, FLOAT32)
    for function in ("sin", "cos"):
        step = np.spacing(abs(exact(function).astype(np.float32)))
        assert (abs(compute(function, SAMPLES) - exact(function)) <= 2 * step).all()
