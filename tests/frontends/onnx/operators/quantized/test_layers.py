"""How ties are rounded. ONNX Runtime's answers depend on the processor; these are those of x86 with FMA."""

import numpy as np
import pytest
from support import Const, assert_close, run_node

CODES = np.arange(256)


def stored(codes, dtype):
    """All codes here are counted from the lowest of their type."""
    return np.asarray(np.clip(codes, 0, 255) + np.iinfo(dtype).min).astype(dtype)


def parameters(scale, zero_point, dtype):
    return Const(scale, np.float32), Const(stored(zero_point, dtype))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_adding_one_to_erf_rounds_each_tie_to_even(target, dtype):
    """These are the parameters that calibration finds in a GELU. The 1 is worth 127.5 codes of the sum."""
    erf = stored(CODES, dtype), *parameters(2 / 255, 128, dtype)
    one = stored(255, dtype), *parameters(1 / 255, 0, dtype)
    for operands in erf + one, one + erf:
        actual = run_node(
            target, "QLinearAdd", *operands, *parameters(2 / 255, 0, dtype), domain="com.microsoft"
        )
        assert_close(actual, stored(np.rint(CODES - 0.5), dtype))


def test_a_sum_with_one_number_is_rounded_to_float32_only_once(target):
    """Where `erf` never quite reached 1, its scale is a little smaller, and the sums are all but ties."""
    scale, y_scale = np.nextafter(np.float32(2 / 255), np.float32(0)), np.float32(2 / 255)
    erf = stored(CODES, np.uint8), *parameters(scale, 128, np.uint8)
    one = np.uint8(255), *parameters(1 / 255, 0, np.uint8)
    exact = (CODES - 128) * float(scale / y_scale) + 127.5
    for operands in erf + one, one + erf:
        actual = run_node(
            target, "QLinearAdd", *operands, *parameters(y_scale, 0, np.uint8), domain="com.microsoft"
        )
        assert_close(actual, stored(np.rint(np.float32(exact)), np.uint8))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(("op_type", "function"), [("QLinearAdd", np.add), ("QLinearMul", np.multiply)])
def test_an_odd_zero_point_is_added_before_a_tie_is_rounded(target, dtype, op_type, function):
    left = stored(CODES[:, None], dtype), *parameters(0.25, 120, dtype)
    right = stored(CODES, dtype), *parameters(0.5, 99, dtype)
    actual = run_node(target, op_type, *left, *right, *parameters(2, 101, dtype), domain="com.microsoft")
    exact = function((CODES[:, None] - 120) * 0.25, (CODES - 99) * 0.5)
    assert_close(actual, stored(np.rint(exact / 2 + 101), dtype))


def fma(x, y, addend):
    return np.float32(np.float64(x) * np.float64(y) + np.float64(addend))


ROW, COLUMN = CODES[None], CODES[:, None]
ROWS, COLUMNS = np.broadcast_arrays(ROW, COLUMN)


@pytest.mark.parametrize(
    ("left", "right", "is_swapped"),
    [(ROWS, COLUMNS, False), (CODES, COLUMNS, False), (ROWS, COLUMN, False), (COLUMN, ROWS, True)],
    ids=["two tensors", "a row first", "a column second", "a column first"],
)
def test_a_sum_is_three_fused_multiply_adds(target, left, right, is_swapped):
    """With these scales a tenth of the sums are all but ties, so that every rounding shows."""
    operands = [(left, np.float32(0.07), 111), (right, np.float32(0.03), 37)]
    y_scale = np.float32(0.1)
    inputs = [
        value
        for codes, scale, zero_point in operands
        for value in (stored(codes, np.uint8), *parameters(scale, zero_point, np.uint8))
    ]
    actual = run_node(
        target, "QLinearAdd", *inputs, *parameters(y_scale, 90, np.uint8), domain="com.microsoft"
    )
    (x, x_scale, x_zero), (z, z_scale, z_zero) = operands[::-1] if is_swapped else operands
    x_ratio, z_ratio = x_scale / y_scale, z_scale / y_scale
    offset = 90 - fma(x_zero, x_ratio, z_zero * z_ratio)
    assert_close(actual, stored(np.rint(fma(x, x_ratio, fma(z, z_ratio, offset))), np.uint8))
