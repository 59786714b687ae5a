"""Raw memory for generated code."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from graphkiln.ir.types import UINT8, Array, DType
from graphkiln.system.memory import out_of_memory, require_memory

CACHE_LINE = 64

DATA_FIELD = object.__basicsize__
"""NumPy's C interface puts an array's data pointer here, just after the header of a Python object."""


def address_of(array: Array) -> int:
    return ctypes.c_size_t.from_address(id(array) + DATA_FIELD).value


def allocate(shape: Sequence[int], dtype: DType) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError):
        raise out_of_memory(math.prod(shape) * dtype.itemsize) from None


def aligned_bytes(count: int) -> Array:
    raw = allocate([count + CACHE_LINE], UINT8)
    start = -address_of(raw) % CACHE_LINE
    return raw[start : start + count]


def copy_from(address: int, shape: Sequence[int], dtype: DType) -> Array:
    require_memory(math.prod(shape) * dtype.itemsize)
    array = allocate(shape, dtype)
    ctypes.memmove(address_of(array), address, array.nbytes)
    return array


def view_at(address: int, shape: Sequence[int], dtype: DType) -> Array:
    """It does not keep the memory alive."""
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memoryview(memory))
