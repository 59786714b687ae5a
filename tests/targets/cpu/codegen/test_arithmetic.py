"""Every function of `Map` and every cast, for every type, against its NumPy meaning.

Some have no ONNX operator to themselves, so the modules are built by hand. One kernel holds all the functions
of a type, and an input chooses among them.
"""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support import parse, run
from support.native import chooser

from graphkiln.ir.narrow import BFLOAT16
from graphkiln.ir.types import BOOL, FLOAT16, FLOAT32, UINT64, extremes, is_float
from graphkiln.ops.elementwise import FUNCTIONS, Cast, Map
from graphkiln.ops.interpreter import apply
from graphkiln.planner.native import NATIVE_TYPES

TYPES = sorted(NATIVE_TYPES, key=str)
ROUNDED_EXACTLY = {
    "neg",
    "abs",
    "floor",
    "ceil",
    "round",
    "sqrt",
    "add",
    "sub",
    "mul",
    "fma",
    "div",
    "rem",
    "select",
}


def special_values(dtype):
    if is_float(dtype):
        info = ml_dtypes.finfo(dtype)
        sizes = [
            0,
            info.smallest_subnormal,
            info.tiny,
            info.eps,
            0.3,
            0.5,
            1,
            1.5,
            2,
            2.5,
            7,
            88,
            100,
            info.max,
        ]
        positive = np.array([*map(float, sizes), np.inf, np.nan]).astype(dtype)
        return np.concatenate([positive, -positive])
    low, high = extremes(dtype)
    near = (low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 63, 64, high - 1, high)
    return np.array([number for number in near if low <= number <= high], dtype)


def every_pattern(dtype):
    return np.arange(1 << 16, dtype=np.uint16).view(dtype)


def operands(function, condition, x, y):
    if function == "select":
        return condition, x, y
    if function == "fma":
        return x, y, x
    is_binary = function in ("div", "pow") or getattr(FUNCTIONS[function][1], "nin", 1) == 2
    return (x, y) if is_binary else (x,)


def assert_same(actual, expected, what):
    """Equal numbers with equal signs. Any NaN is as good as another."""
    if is_float(actual.dtype):
        actual, expected = (
            np.where(x != x, np.nan, x.astype(float)).view(UINT64) for x in (actual, expected)
        )
    np.testing.assert_array_equal(actual, expected, what)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_function(isa, dtype):
    x, y = (grid.ravel() for grid in np.meshgrid(*[special_values(dtype)] * 2))
    if dtype in (FLOAT16, BFLOAT16):
        x = np.concatenate([x, every_pattern(dtype)])
        y = np.concatenate([y, np.random.default_rng(0).permutation(every_pattern(dtype))])
    condition = np.arange(len(x)) % 3 == 0
    functions = [function for function, (takes, _) in FUNCTIONS.items() if takes(dtype)]
    compute = chooser(
        lambda b, *args: {f: b.cast(b.map(f, *operands(f, *args)), dtype) for f in functions},
        BOOL,
        dtype,
        dtype,
    )
    for function in functions:
        actual = compute(function, condition, x, y)
        expected = apply(Map(function), operands(function, condition, x, y))[0].astype(dtype)
        if function == "fma" and isa.is_x86 and not isa.has("fma"):
            with np.errstate(over="ignore"):
                expected = x * y + x
        if function in ROUNDED_EXACTLY or not is_float(dtype):
            assert_same(actual, expected, function)
            continue
        info = ml_dtypes.finfo(dtype)
        steps = 0 if function in ("min", "max", "eq", "lt", "le") else 1 if dtype.itemsize == 2 else 8
        floor = {"gelu": 2e-6, "sigmoid": 1e-37}.get(function, 0) if dtype.itemsize < 8 else 0
        rtol, atol = steps * float(info.eps), max(floor, steps * float(info.smallest_subnormal))
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, atol, err_msg=function)


def cast_values(dtype):
    """The special values, and those at which another type overflows or rounds the other way."""
    if dtype in (FLOAT16, BFLOAT16):
        return every_pattern(dtype)
    edges = [2**n + step for n in (7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64) for step in (-1, 0, 1, 3)]
    edges += [2**n + 2 ** (n - 8) + step for n in (30, 40, 62) for step in (-1, 0, 1)]
    edges += [-edge for edge in edges]
    if not is_float(dtype):
        low, high = extremes(dtype)
        return np.append(special_values(dtype), np.array([n for n in edges if low <= n <= high], dtype))
    halves = [every_pattern(half)[:0x7C00].astype(dtype) for half in (FLOAT16, BFLOAT16)]
    ties = np.concatenate([[65520, 3.4e38], *((x[1:] + x[:-1]) / 2 for x in halves)])
    centres = np.concatenate([ties, -ties, np.array(edges, float)]).astype(dtype)
    return np.concatenate(
        [special_values(dtype), centres, *(np.nextafter(centres, c * centres) for c in (0, 2))]
    )


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
@pytest.mark.parametrize("source", TYPES, ids=str)
def test_every_cast(isa, source):
    def as_bits(b, x):
        return b.cast(x if x.dtype == BOOL else b.bitcast(x, np.dtype(f"u{x.dtype.itemsize}")), UINT64)

    compute = chooser(lambda b, x: {dtype: as_bits(b, b.cast(x, dtype)) for dtype in TYPES}, source)
    x = cast_values(source)
    for dtype in TYPES:
        actual = compute(dtype, x).astype(f"u{dtype.itemsize}").view(dtype)
        assert_same(actual, apply(Cast(dtype), [x])[0], f"to {dtype}")


@pytest.mark.parametrize(("element", "code"), [("float16", 10), ("bfloat16", 16)])
def test_moving_a_half_keeps_the_bits_of_a_nan(isa, element, code):
    graph = f"""(uint16[n] bits) => (halves, back) {{
        halves = BitCast<to = {code}>(bits)
        joined = Concat<axis = 0>(halves, halves)
        back = BitCast<to = 4>(joined)
    }}"""
    bits = every_pattern(np.uint16)
    halves, back = run(parse(graph, opset=26), {"bits": bits})
    np.testing.assert_array_equal(halves.view(np.uint16), bits)
    np.testing.assert_array_equal(back, np.tile(bits, 2))


def test_operands_that_are_known_at_compile_time(isa):
    """They take shorter ways, both here and in LLVM."""
    x, numbers = special_values(FLOAT32), [np.nan, -np.inf, 0.5]
    cases = list(itertools.product(["min", "max", "pow", "div"], range(len(numbers)), [1, -1]))
    compute = chooser(lambda b, x: {(f, n, o): b.map(f, *(x, numbers[n])[::o]) for f, n, o in cases}, FLOAT32)
    for function, n, order in cases:
        (expected,) = apply(Map(function), (x, np.full_like(x, numbers[n]))[::order])
        np.testing.assert_allclose(compute((function, n, order), x), expected, 1e-6, err_msg=function)
