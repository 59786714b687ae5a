"""Lays all the constants of a plan out in one block, in the order in which generated code reads them."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
from numpy.lib.array_utils import byte_bounds

from graphkiln.ir.types import UINT8, Array
from graphkiln.ops.rules import integers
from graphkiln.planner.plan import Buffer
from graphkiln.targets.cpu.memory import CACHE_LINE, address_of, aligned_bytes, allocate


class Weights:
    """Takes over the contents of the buffers, so that the plan does not keep a second copy alive.

    The block is made a piece at a time, so that on its way to a file it is never all in memory.
    """

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self.size = 0
        self.offsets: dict[Buffer, int] = {}
        self._makers: list[Callable[[], Array]] = []
        spans: dict[tuple[int, int], int] = {}
        for buffer in buffers:
            contents = buffer.contents
            if contents is None or contents.dtype.hasobject:
                continue
            if buffer.kind == "packed":
                (count,) = integers([buffer.count])
                packed = partial(_panels, contents, count, buffer.panel, buffer.batch_rank)
                self.offsets[buffer] = self._append(packed, count * contents.itemsize)
            else:
                low, high = span = byte_bounds(contents)
                if span not in spans:
                    spans[span] = self._append(partial(_span, contents), high - low)
                self.offsets[buffer] = spans[span] + address_of(contents) - low
            buffer.contents = None
        self._append(partial(np.zeros, 1, UINT8), 1)  # An empty file could not be mapped.

    def _append(self, maker: Callable[[], Array], size: int) -> int:
        start, padding = self.size, -size % CACHE_LINE
        self._makers += [maker, partial(np.zeros, padding, UINT8)]
        self.size += size + padding
        return start

    def pieces(self) -> Iterator[memoryview]:
        return (make().view(UINT8).data for make in self._makers)


def join(size: int, pieces: Iterable[memoryview]) -> Array:
    block, start = aligned_bytes(size), 0
    for piece in pieces:
        block.data[start : start + len(piece)] = piece
        start += len(piece)
    return block


def _span(array: Array) -> Array:
    """The bytes from the lowest element to the highest. Kernels step through them by the array's strides."""
    low, high = byte_bounds(array)
    lowest = array[*(slice(1) if stride >= 0 else slice(-1, None) for stride in array.strides), ...]
    return np.lib.stride_tricks.as_strided(lowest.reshape(-1).view(UINT8), [high - low], [1])


def _panels(source: Array, count: int, width: int, batch_rank: int) -> Array:
    batch, (*depth, columns) = source.shape[:batch_rank], source.shape[batch_rank:]
    shape = (*batch, -(-columns // width), *depth, width)
    packed = allocate([count], source.dtype)
    panels, spare = np.split(packed, [math.prod(shape)])
    spare[:] = 0
    for number, panel in enumerate(np.moveaxis(panels.reshape(shape), batch_rank, 0)):
        part = source[..., number * width : (number + 1) * width]
        panel[..., : part.shape[-1]] = part
        panel[..., part.shape[-1] :] = 0
    return packed
