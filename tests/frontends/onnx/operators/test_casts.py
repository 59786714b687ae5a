import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from support import Const, assert_close, run_node

import graphkiln as gk

INF, NAN = np.inf, np.nan


def cast(target, x, dtype, op_type="Cast", opset=25, **attributes):
    to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return run_node(target, op_type, x, to=to, opset=opset, **attributes)


@pytest.mark.parametrize(
    ("x", "dtype", "expected"),
    [
        (np.float32([2.9, -2.9, -0.5]), np.int32, [2, -2, 0]),
        (np.float64([2.0**63, 1.5]), np.uint64, [2**63, 1]),
        (np.float32([0, -0.0, 1e-30, NAN]), np.bool_, [False, False, True, True]),
        (np.int16([200, -129]), np.int8, [-56, 127]),
        (np.int32([-1]), np.uint64, [2**64 - 1]),
        (np.uint32([2**32 - 1]), np.float64, [2**32 - 1]),
        (np.array([True, False]), np.float16, [1, 0]),
        (np.float32([1e6, 2049, 2051]), np.float16, [INF, 2048, 2052]),
        (np.float32([257, 259, NAN]), ml_dtypes.bfloat16, [256, 260, NAN]),
        (np.int32([7, 8, -9]), ml_dtypes.int4, [7, -8, 7]),
        (np.float32([1.9, -2.5, -0.5]), ml_dtypes.int2, [1, -2, 0]),
        (np.array([15, 3], ml_dtypes.uint4), np.float32, [15, 3]),
        (np.float32([0.7, 100, -INF]), ml_dtypes.float4_e2m1fn, [0.5, 6, -6]),
    ],
)
def test_between_numbers(target, x, dtype, expected):
    assert_close(cast(target, x, dtype), np.array(expected, dtype), 0, 0)


@pytest.mark.parametrize(
    ("dtype", "opset", "saturate", "expected"),
    [
        (ml_dtypes.float8_e4m3fn, 25, 1, [448, -448, NAN, 1.25]),
        (ml_dtypes.float8_e4m3fn, 25, 0, [NAN, NAN, NAN, 1.25]),
        (ml_dtypes.float8_e5m2, 25, 1, [57344, -57344, NAN, 1.25]),
        (ml_dtypes.float8_e5m2, 25, 0, [INF, -INF, NAN, 1.25]),
        (ml_dtypes.float8_e4m3fnuz, 24, 1, [240, -240, NAN, 1.25]),
        (ml_dtypes.float8_e4m3fnuz, 23, 1, [240, NAN, NAN, 1.25]),
    ],
)
def test_saturation(target, dtype, opset, saturate, expected):
    actual = cast(target, np.float32([1e6, -INF, NAN, 1.27]), dtype, opset=opset, saturate=saturate)
    assert_close(actual, np.array(expected, dtype))


@pytest.mark.parametrize(
    ("mode", "saturate", "expected"),
    [
        ("up", 1, [2, 4, 4, 2.0**-127, 2.0**127, NAN]),
        ("down", 1, [2, 2, 2, 2.0**-127, 2.0**127, NAN]),
        ("nearest", 0, [2, 2, 4, NAN, NAN, NAN]),
    ],
)
def test_rounding_to_a_power_of_two(target, mode, saturate, expected):
    x = np.float32([2, 2.9, 3, 0, INF, NAN])
    actual = cast(target, x, ml_dtypes.float8_e8m0fnu, round_mode=mode, saturate=saturate)
    assert_close(actual.astype(np.float64), np.array(expected), 0, 0)


@pytest.mark.parametrize(
    ("x", "texts"),
    [
        (np.float32([0.5, -3, 1e20, INF, -INF, NAN]), ["0.5", "-3", "1e+20", "INF", "-INF", "NaN"]),
        (np.int64([2**63 - 1, -5]), ["9223372036854775807", "-5"]),
        (np.array([True, False]), ["1", "0"]),
    ],
)
def test_to_text_and_back(target, x, texts):
    assert cast(target, x, object).tolist() == texts
    assert_close(cast(target, np.array(texts, object), x.dtype), x, 0, 0)


def test_text_with_a_fraction_becomes_an_integer(target):
    assert cast(target, np.array(["100.5", "-1e3"], object), np.int32).tolist() == [100, -1000]


@pytest.mark.parametrize(("text", "dtype"), [("one", np.float32), ("NaN", np.int32), ("1e999999", np.int64)])
def test_text_that_is_no_number(target, text, dtype):
    with pytest.raises(gk.InputError, match=f"Cast 'node': the text '{text}'"):
        cast(target, np.array([text], object), dtype)


def test_cast_like(target):
    actual = run_node(target, "CastLike", np.float32([1000]), Const([], ml_dtypes.float8_e4m3fn), saturate=1)
    assert_close(actual, np.array([448], ml_dtypes.float8_e4m3fn))


@pytest.mark.parametrize(
    ("x", "dtype"),
    [(np.float32([1, -0.0]), np.int32), (np.array([True]), np.int8), (np.uint8([0, 1]), np.bool_)],
)
def test_bit_cast(target, x, dtype):
    assert_close(cast(target, x, dtype, "BitCast", 26), x.view(dtype))


@pytest.mark.parametrize("dtype", [np.int16, ml_dtypes.int4, object])
def test_bit_cast_needs_equal_widths(dtype):
    with pytest.raises(gk.ModelError, match=r"the bits of int8\[1\] cannot be read"):
        cast("ref", np.int8([1]), dtype, "BitCast", 26)
