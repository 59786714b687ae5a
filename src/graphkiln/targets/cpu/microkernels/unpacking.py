"""Unpacks narrow weights into scratch memory, so that all the tiles that meet them share that work."""

from dataclasses import replace
from typing import NamedTuple

from graphkiln.ir.types import FLOAT16
from graphkiln.targets.cpu.llvm.values import F32, I32, Pointer, concatenate, interleaved
from graphkiln.targets.cpu.microkernels.codes import QuantizedBlock, unpacked_shift
from graphkiln.targets.cpu.microkernels.operands import columns_of_squares
from graphkiln.targets.cpu.microkernels.steps import RegisterTile

MIN_CONVERTING_TILES = 16
"""A pass that converts a panel of float16 takes a little less time than multiplying one tile by it."""
MIN_UNPACKING_TILES = 3
"""The same for quantised blocks, which take far longer to unpack, and for Arm, where converting
takes the units that multiply."""


class Unpacking(NamedTuple):
    packed: RegisterTile
    unpacked: RegisterTile
    min_tiles: int
    """For fewer, the microkernel unpacks in registers."""

    @property
    def steps(self) -> int:
        """How many one packed step becomes."""
        return self.packed.packing.k_per_step // self.unpacked.packing.k_per_step

    @property
    def step_bytes(self) -> int:
        return self.steps * self.unpacked.rhs_step_bytes

    def emit_step(self, source: Pointer, destination: Pointer) -> None:
        """Both count bytes."""
        if self.unpacked.has_unpacked_codes:
            for block in self.packed.blocks_of(source):
                self._emit_block(block, destination + block.number * self.unpacked.rhs_step_bytes)
        else:
            for k, vectors in self.packed.float_weights(source):
                (destination.cast(F32) + k * self.packed.packing.nr).store(concatenate(vectors))

    def _emit_block(self, block: QuantizedBlock, destination: Pointer) -> None:
        """The codes, as the row's plain weights lie. Then the factors, as its accumulators do."""
        row, nr, words = self.unpacked.row, self.packed.packing.nr, destination.cast(I32)
        at_once, shift = max(row.kr // 4 // block.fields, 1), unpacked_shift(block.layout)
        for first in destination.fn.range(0, block.layout.code_words, at_once):
            lines = [
                concatenate(block.unpacked(line, field, shift))
                for line in (block.words(first + n) for n in range(at_once))
                for field in range(block.fields)
            ]
            for n in range(0, len(lines), row.kr // 4):
                (words + (first * block.fields + n) * nr).store(interleaved(lines[n : n + row.kr // 4]))
        factors = block.factors()
        if row.by_pairs:
            factors = [columns_of_squares(line, half) for line in factors for half in (0, 1)]
        for n, line in enumerate(factors):
            (words.cast(F32) + (block.layout.size // 4 + n) * nr).store(concatenate(line))


def unpacking_for(tile: RegisterTile) -> Unpacking | None:
    blocks = tile.packing.blocks
    if blocks and blocks.in_bytes:
        packing = replace(tile.packing, blocks=replace(blocks, per_step=1))
        unpacked = replace(tile, packing=packing, has_unpacked_codes=True)
        return Unpacking(tile, unpacked, 1) if tile.row.holds_rows else None
    if not blocks and tile.packing.dtype != FLOAT16:
        return None
    min_tiles = MIN_UNPACKING_TILES if blocks or tile.target.is_arm else MIN_CONVERTING_TILES
    return Unpacking(tile, RegisterTile.of(tile.target, tile.vectors), min_tiles)
