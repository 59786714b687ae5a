"""Puts the weights of a GEMM into the layout that its kernel reads. Every target packs them here."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from graphkiln.ir.types import UINT32, Array
from graphkiln.planner.ir.packing import BlockQuantization, Packing, QuantizedMatrix, Unpacked
from graphkiln.targets.memory import CACHE_LINE, allocate

PIECE_BYTES = 32 << 20
MAX_PIECES = 32
"""Of a tensor whose pieces are interleaved in its source, so that each pages all of that in again."""
CONFLICTING_PITCH = 8 * CACHE_LINE
STAGED_BYTES = 1 << 20
"""Few enough for L2, and no fewer: after each copy the thread may have to wait for the GIL."""
MIXED_AT_ONCE, MAX_MIXED_RUN = 4, 4096
"""For larger products BLAS wakes its own threads, which then spin on the cores that LLVM needs."""


def pack(source: Unpacked) -> Iterator[Array]:
    """In pieces. A large matrix is cut between panels, and a stack of matrices along its first long axis."""
    weights, packing = source.weights, source.packing
    if isinstance(weights, QuantizedMatrix) and source.batch_rank:
        for matrix in zip(*weights):
            yield from pack(Unpacked(QuantizedMatrix(*matrix), packing, source.batch_rank - 1))
        return
    if source.mixture is not None:
        assert not isinstance(weights, QuantizedMatrix)
        yield from _mixed(weights, source.mixture, packing)
        return
    if isinstance(weights, QuantizedMatrix):
        assert packing.blocks is not None
        weights = _block_words(weights, packing.blocks)
    axis = next((axis for axis in range(source.batch_rank) if weights.shape[axis] > 1), -1)
    length, grain = weights.shape[axis], packing.nr if axis == -1 else 1
    if abs(weights.strides[axis]) * length >= weights.nbytes:  # The pieces lie end to end in the source.
        pieces = weights.nbytes // STAGED_BYTES + 1
    else:
        pieces = min(weights.nbytes // PIECE_BYTES + 1, MAX_PIECES)
    step = grain * (length // grain // pieces + 1)
    for part in np.split(weights, range(step, length, step), axis):
        yield _panels(part, packing, source.batch_rank)


def _mixed(weights: Array, mixture: Array, packing: Packing) -> Iterator[Array]:
    """The matrices are packed before they are mixed, since there are fewer of them then."""
    given = _panels(weights, replace(packing, dtype=mixture.dtype), 1).reshape(len(weights), -1)
    runs = given.reshape(len(given), -1, math.gcd(given.shape[1], MAX_MIXED_RUN)).swapaxes(0, 1)
    for factors in np.array_split(mixture, len(mixture) // MIXED_AT_ONCE):
        mixed = np.empty((len(factors), *runs.shape[::2]), mixture.dtype)
        np.matmul(factors, runs, out=mixed.swapaxes(0, 1))
        yield mixed.astype(packing.dtype, copy=False).reshape(-1)


def _panels(weights: Array, packing: Packing, batch_rank: int) -> Array:
    batch, (*steps, kr, columns), nr = weights.shape[:batch_rank], weights.shape[batch_rank:], packing.nr
    if nr == 1:
        return np.moveaxis(weights, -1, batch_rank).astype(packing.dtype, order="C").reshape(-1)
    panels = allocate((*batch, -(-columns // nr), *steps, nr, kr), packing.dtype)
    by_columns = np.moveaxis(panels, batch_rank, -3)
    for start, part in _easy_to_transpose(weights, nr):
        into, (whole, rest) = by_columns[..., start // nr :, :, :], divmod(part.shape[-1], nr)
        for k in range(kr):  # NumPy is slow to copy along so short an axis.
            into[..., :whole, :, k] = part[..., k, : whole * nr].reshape(*batch, *steps, whole, nr)
            if rest:
                into[..., whole, :rest, k] = part[..., k, whole * nr :]
    by_columns[..., columns // nr :, columns % nr :, :] = 0
    return panels.reshape(-1)


def _easy_to_transpose(weights: Array, nr: int) -> Iterator[tuple[int, Array]]:
    """Runs of whole panels, each with its first column. A run lasts only until the next is asked for.

    Columns that lie a multiple of a large power of two apart evict each other from L1, which makes a copy
    across them up to five times slower. So they are first moved an odd number of cache lines apart.
    """
    *inner, columns = weights.shape
    if not weights.size or not weights.strides[-1] or weights.strides[-1] % CONFLICTING_PITCH:
        yield 0, weights
        return
    length, line = math.prod(inner), CACHE_LINE // weights.itemsize
    run = nr * max(STAGED_BYTES // (nr * length * weights.itemsize), 1)
    order = sorted(range(len(inner)), key=lambda axis: -abs(weights.strides[axis]))
    rows = allocate((min(run, columns), (-(-length // line) | 1) * line), weights.dtype)[:, :length]
    staged = np.moveaxis(
        rows.reshape(-1, *(inner[axis] for axis in order)), range(weights.ndim), [-1, *order]
    )
    for start in range(0, columns, run):
        part = staged[..., : columns - start]
        part[...] = weights[..., start : start + run]
        yield start, part


def _block_words(weights: QuantizedMatrix, blocks: BlockQuantization) -> Array:
    """`[words, 1, N]`, with the words of each step in the order that `BlockQuantization` describes."""
    codes, zero_points, scales = weights
    columns, steps = len(codes), scales.shape[1] // blocks.per_step
    shifts, field_mask = range(0, 8, blocks.bits), 2**blocks.bits - 1
    fields = np.ascontiguousarray(np.stack([(codes >> shift) & field_mask for shift in shifts], -1))
    fours = fields.reshape(columns, steps, -1, len(shifts), 4).view(UINT32)[..., 0]
    code_words = np.bitwise_or.reduce(fours << np.array(shifts, UINT32), -1)
    if blocks.per_step == 2:
        halves = scales.view(UINT32) >> 16
        factors = [halves[:, ::2] | (halves[:, 1::2] << 16)]
    elif blocks.has_zero_points:
        factors = [scales.view(UINT32), (-zero_points * scales).view(UINT32)]
    else:
        factors = [scales.view(UINT32)]
    words = np.concatenate([code_words, *(factor[..., None] for factor in factors)], -1)
    return words.reshape(columns, 1, -1).T
