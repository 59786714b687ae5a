"""Both engines let a caller lend memory by its address."""

import ctypes

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.types import UINT8, Array


def bytes_at(address: int, count: int) -> Array:
    """A writable view. Nothing can check that the memory is there: the caller answers for it."""
    if count == 0:
        return np.empty(0, UINT8)
    if count < 0 or address <= 0:
        raise InputError(f"there cannot be {count} bytes at the address {address}")
    return np.ctypeslib.as_array((ctypes.c_uint8 * count).from_address(address))
