"""Raw memory for generated code, and weights in the order in which it reads them."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.types import UINT8, Array, DType
from graphkiln.ops.rules import integers
from graphkiln.planner.plan import Buffer

CACHE_LINE = 64

DATA_FIELD = object.__basicsize__
"""NumPy's C interface puts an array's data pointer here, just after the header of a Python object."""


def address_of(array: Array) -> int:
    return ctypes.c_size_t.from_address(id(array) + DATA_FIELD).value


def allocate(shape: Sequence[int], dtype: DType) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError):
        needed = math.prod(shape) * dtype.itemsize
        raise InputError(f"this call needs {needed:,} bytes, which is more memory than there is") from None


def aligned_bytes(count: int) -> Array:
    raw = allocate([count + CACHE_LINE], UINT8)
    start = -address_of(raw) % CACHE_LINE
    return raw[start : start + count]


def copy_from(address: int, shape: Sequence[int], dtype: DType) -> Array:
    array = allocate(shape, dtype)
    ctypes.memmove(address_of(array), address, array.nbytes)
    return array


def pack(buffers: Sequence[Buffer]) -> dict[Buffer, Array]:
    """Fill packed buffers. They lie one after another in one block, which is large enough for huge pages."""
    sizes = [size + -size % CACHE_LINE for size in integers([buffer.bytes for buffer in buffers])]
    block, start, packed = aligned_bytes(sum(sizes)), 0, {}
    for buffer, size in zip(buffers, sizes):
        packed[buffer] = block[start : start + size].view(buffer.dtype)
        _fill_panels(packed[buffer], buffer)
        start += size
    return packed


def _fill_panels(target: Array, buffer: Buffer) -> None:
    source, width = buffer.contents, buffer.panel
    assert source is not None
    batch, (*depth, columns) = source.shape[: buffer.batch_rank], source.shape[buffer.batch_rank :]
    shape = (*batch, -(-columns // width), *depth, width)
    for number, panel in enumerate(np.moveaxis(target[: math.prod(shape)].reshape(shape), len(batch), 0)):
        part = source[..., number * width : (number + 1) * width]
        panel[..., : part.shape[-1]] = part
        panel[..., part.shape[-1] :] = 0
