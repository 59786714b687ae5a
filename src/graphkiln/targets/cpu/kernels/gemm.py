"""The kernel for matrix products and convolutions.

    for each block of rows                  the left side's block stays in cache
      for each panel of columns             a panel of weights is read from memory once
        for each slab of the depth          a slab of the panel stays in the second cache
          for each tile in the block
            multiply, while fetching the next tile's rows and a share of the next slab
            after the last slab, run the epilogue on the tile's sums

A unit of work is one tile of one panel.
"""

from collections.abc import Iterator

from graphkiln.ir.size import (
    Size,
    bounds,
    ceil_div,
    clamp,
    floor_div,
    index_symbol,
    maximum,
    product,
)
from graphkiln.ir.types import FLOAT32
from graphkiln.ops.views import unflatten
from graphkiln.planner.ir.expressions import Accumulator
from graphkiln.planner.ir.kernels import Gemm, volume
from graphkiln.targets.cpu.codegen.frame import EmittedKernel, Frame
from graphkiln.targets.cpu.codegen.scope import VectorScope
from graphkiln.targets.cpu.llvm.values import F32, I64, PTR, U8, Int, Pointer, Reg
from graphkiln.targets.cpu.microkernels.loop import Left, Stream, multiply, tile
from graphkiln.targets.cpu.microkernels.steps import Dot
from graphkiln.targets.cpu.target import MAX_MR, Isa

BLOCK_TILES = 40
SMALL_WEIGHTS, SMALL_BLOCK_TILES = 600_000, 8
"""Weights of this many bytes stay in the second cache. Small blocks then make threads share out rows, not
columns, so that each reads what it wrote in the kernel before."""
SLAB_BYTES = 1 << 18
SLAB_DEPTH = 1024
SLAB_TAPS = 64
STREAM_AHEAD = 4096
"""How many bytes ahead to prefetch weights that are used just once."""


def emit_gemm(kernel: Gemm, isa: Isa) -> EmittedKernel:
    return _Product(kernel, isa).emit()


def _even_share(count: Size, most: Size) -> Size:
    """The size of the parts when `count` is cut evenly into as few as can be, none above `most`."""
    count = maximum(count, 1)
    return ceil_div(count, ceil_div(count, most))


class _Product:
    def __init__(self, kernel: Gemm, isa: Isa) -> None:
        self.kernel, self.frame = kernel, Frame(kernel, isa)
        self.fn, self.root = self.frame.fn, VectorScope(self.frame)
        self.dot = Dot(isa, kernel.lhs.dtype, kernel.rhs.dtype, kernel.blocks)
        self.vectors = kernel.panel // self.dot.lanes
        self.step_bytes = self.dot.step_bytes(self.vectors)
        self.height = isa.tile_height(self.vectors)

        tiles = ceil_div(kernel.m.extent, self.height)
        weights = bounds(volume(*kernel.k, kernel.n))[1] * self.step_bytes // kernel.panel
        most_tiles = SMALL_BLOCK_TILES if weights <= SMALL_WEIGHTS else BLOCK_TILES
        self.blocks, self.block_tiles = ceil_div(tiles, most_tiles), _even_share(tiles, most_tiles)
        *self.taps, self.channel = kernel.k
        slab_steps = min(SLAB_BYTES // self.step_bytes, SLAB_DEPTH)
        self.slab_length = _even_share(self.channel.extent, slab_steps)
        most_taps = clamp(floor_div(slab_steps, maximum(self.channel.extent, 1)), 1, SLAB_TAPS)
        self.slab_taps = _even_share(volume(*self.taps), most_taps)
        self.is_one_slab = (self.slab_taps, self.slab_length) == (volume(*self.taps), self.channel.extent)

        self.sums = self.frame.scratch(self.dot.sum, BLOCK_TILES * self.height * kernel.panel)
        self.starts = self.frame.scratch(PTR, SLAB_TAPS * MAX_MR)

    def emit(self) -> EmittedKernel:
        kernel, root = self.kernel, self.root
        panels = ceil_div(kernel.n.extent, kernel.panel)
        counts = (*(loop.extent for loop in kernel.batch), self.blocks, panels, self.block_tiles)
        sizes = [root.size(count) for count in counts]
        with self.frame.flushing_subnormals():
            for (*batch, block, panel), first, stop in self.frame.runs(*sizes):
                scope = root.at(dict(zip(kernel.batch, batch)))
                self._tiles(scope, panel, block * sizes[-1] + first, stop - first)
        # Reading a weight from memory takes about as long as multiplying it by several rows.
        steps = (
            volume(*kernel.batch, *kernel.k) * panels * ceil_div(self.step_bytes, self.dot.isa.vector_bytes)
        )
        return EmittedKernel(self.fn, product(counts), (steps + 1) * (kernel.m.extent + 4))

    def _tiles(self, scope: VectorScope, panel: Reg, first_tile: Reg, count: Reg) -> None:
        kernel, fn = self.kernel, self.fn
        rows, tiles = scope.size(kernel.m.extent), scope.size(self.blocks * self.block_tiles)
        channels, depth = scope.size(self.channel.extent), scope.size(volume(*kernel.k))
        routine = fn.address_of(tile(self.dot, self.vectors))
        weights = scope.pointer(kernel.rhs)[0].cast(U8) + panel * depth * self.step_bytes
        # The tiles that meet a slab one after another share the fetching of the next.
        sharers = scope.size(self.block_tiles) if self.is_one_slab else count
        earlier = first_tile % sharers if self.is_one_slab else 0
        pace = (self.step_bytes + sharers - 1) // sharers
        stride = scope.size(kernel.lhs.stride(self.channel)) * kernel.lhs.dtype.itemsize
        for tap, taps, channel, length in self._slabs(scope):
            done, steps = tap * channels + channel, taps * length
            slab, at_slab = weights + done * self.step_bytes, scope.at({self.channel: channel})
            following = slab + sharers.eq(1).select(STREAM_AHEAD, steps * self.step_bytes)
            for number in fn.range(0, count):
                # Rows are spread evenly, so that no tile has too few sums to keep the processor busy.
                top, bottom = ((first_tile + number + n) * rows // tiles for n in (0, 1))
                self._find_rows(at_slab, top, tap, taps)
                left = Left(self.starts, bottom - top, taps, length, stride)
                sums = self.sums if self.is_one_slab else self.sums + number * (self.height * kernel.panel)
                next_right = Stream(following + (earlier + number) * steps * pace, pace)
                multiply(routine, left, slab, sums, done > 0, self._rows_from(at_slab, bottom), next_right)
                with fn.when(done + steps >= depth):
                    self._epilogue(scope, panel, top, bottom, sums)

    def _slabs(self, scope: VectorScope) -> Iterator[tuple[Reg, Reg, Reg, Reg]]:
        """Several whole taps, or a part of one. Even an empty depth has a slab, which zeroes the sums."""
        taps, channels = scope.size(volume(*self.taps)), scope.size(self.channel.extent)
        slab_taps, slab_length = scope.size(self.slab_taps), scope.size(self.slab_length)
        for tap in self.fn.range(0, taps.max(1), slab_taps):
            for channel in self.fn.range(0, channels.max(1), slab_length):
                yield tap, slab_taps.min(taps - tap), channel, slab_length.min(channels - channel)

    def _find_rows(self, scope: VectorScope, top: Reg, first_tap: Reg, taps: Int) -> None:
        """Note where each row of a tile starts for each tap. A row in the padding reads zeros."""
        left, flat = self.kernel.lhs, index_symbol("tap", volume(*self.taps))
        pixels = scope.at({self.kernel.m: top + self.fn.vector(range(MAX_MR), I64)})
        for number in self.fn.range(0, taps):
            counted = pixels.at({flat: first_tap + number})
            positions = unflatten(flat, tuple(tap.extent for tap in self.taps))
            tap = counted.at({loop: counted.size(at) for loop, at in zip(self.taps, positions)})
            start, inside = tap.pointer(left)[0], tap.holds(left.mask)
            start = start if inside is None else start.or_zeros(inside)
            (self.starts + number * MAX_MR).store(start.address.splat(MAX_MR))

    def _rows_from(self, scope: VectorScope, top: Reg) -> Stream:
        """The rows of a tile at its last tap, which no earlier tile has read. They usually lie end to end."""
        last_tap = {tap: scope.size(tap.extent - 1) for tap in self.taps}
        start, _ = scope.at({self.kernel.m: top, **last_tap}).pointer(self.kernel.lhs)
        words = blocks.in_step * blocks.lhs_words if (blocks := self.kernel.blocks) else 1
        return Stream(start, self.height * words * self.dot.sum.bits // 8)

    def _epilogue(self, scope: VectorScope, panel: Reg, top: Reg, bottom: Reg, sums: Pointer) -> None:
        kernel = self.kernel
        dtype = FLOAT32 if self.dot.sum == F32 else kernel.rhs.dtype
        for columns in scope.vectors(kernel.n, kernel.panel, panel, panel + 1):
            for row in self.fn.range(top, bottom):
                total = (sums + (row - top) * kernel.panel).load(kernel.panel)
                columns.at({kernel.m: row, Accumulator(dtype): total}).write(kernel.store)
