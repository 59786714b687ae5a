"""Each function must fill its arrays with the bytes that ONNX Runtime's does."""

import numpy as np
import pytest
from onnxruntime.capi import _pybind_state as real

from graphkiln.compat.onnxruntime import packing

pytestmark = [
    pytest.mark.parametrize("dtype", [np.float32, np.float16]),
    pytest.mark.parametrize(("rows", "columns", "block"), [(64, 8, 32), (75, 7, 16), (5, 1, 128)]),
]


def weights_of(rows, columns, dtype):
    """With a block of zeros, one of each sign, and ties."""
    weights = np.random.default_rng(rows).normal(size=(rows, columns))
    weights[:32, 1:2], weights[:, 2:3], weights[:, 3:4] = 0, abs(weights[:, 2:3]), -abs(weights[:, 3:4])
    weights[:, 4:5] = np.rint(weights[:, 4:5] * 20).clip(-16, 14) / 2
    return weights.astype(dtype)


def assert_same(name, arguments, used=lambda packed: packed):
    ours, theirs = ([x.copy() if isinstance(x, np.ndarray) else x for x in arguments] for _ in range(2))
    assert getattr(packing, name)(*ours) == getattr(real, name)(*theirs)
    ours[0], theirs[0] = used(ours[0]), used(theirs[0])
    for found, expected in zip(ours, theirs):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("is_symmetric", [True, False])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_for_matmul_nbits(rows, columns, block, dtype, bits, is_symmetric):
    blocks = -(-rows // block)
    weights = np.pad(weights_of(rows, columns, dtype), [(0, -rows % block), (0, 0)])
    packed = np.zeros((columns, blocks, block * bits // 8), np.uint8)
    scales, zeros = np.zeros((columns, blocks), dtype), np.zeros((columns, -(-blocks * bits // 8)), np.uint8)
    arguments = packed, weights, scales, zeros, block, columns, rows, is_symmetric

    def without_padding(codes):
        return np.unpackbits(codes.reshape(columns, -1), 1, rows * bits, "little")

    assert_same(f"quantize_matmul_{bits}bits", arguments, without_padding)


@pytest.mark.parametrize("is_symmetric", [True, False])
def test_for_dequantize_linear(rows, columns, block, dtype, is_symmetric):
    scales = np.zeros((-(-rows // block), columns), dtype)
    packed, zeros = (np.zeros((count + 1) // 2, np.uint8) for count in (rows * columns, scales.size))
    arguments = packed, weights_of(rows, columns, dtype), scales, zeros, block, columns, rows, is_symmetric
    assert_same("quantize_qdq_matmul_4bits", arguments)


@pytest.mark.parametrize("kind", [0, 1])
def test_for_bitsandbytes(rows, columns, block, dtype, kind):
    count = rows * columns
    packed, extremes = np.zeros((count + 1) // 2, np.uint8), np.zeros(-(-count // block), dtype)
    arguments = packed, weights_of(rows, columns, dtype), extremes, block, kind, columns, rows
    assert_same("quantize_matmul_bnb4", arguments)
