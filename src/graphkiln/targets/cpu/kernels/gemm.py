"""The kernel for matrix multiplications and convolutions.

    for each block of MC rows               this block of the lhs stays in cache
      for each panel of NR columns          a panel of weights is read from memory once
        for each KC steps of K              KC × NR of the panel stay in L2
          for each tile of MR rows
            call the microkernel, which prefetches the next tile's rows and a share of the next weights
            after the last KC, run the epilogue on the tile's accumulators

A unit of work is one tile of one panel. A single row needs no blocking, and has a microkernel of its own.
"""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import NamedTuple

from graphkiln.ir.immutable import immutable
from graphkiln.ir.size import (
    MAX_AXIS_LENGTH,
    Size,
    bounds,
    ceil_div,
    clamp,
    floor_div,
    index_symbol,
    maximum,
    minimum,
    product,
    stride_of,
    total,
)
from graphkiln.ops.views import unflatten
from graphkiln.planner.ir.expressions import Accumulator, Load, Store, rebuild, walk
from graphkiln.planner.ir.kernels import Gemm, volume
from graphkiln.targets.cpu.codegen.frame import EmittedKernel, Frame
from graphkiln.targets.cpu.codegen.lockstep import chains_for, write_together
from graphkiln.targets.cpu.codegen.scope import VectorScope
from graphkiln.targets.cpu.kernels.schedule import GemmSchedule, default_schedule
from graphkiln.targets.cpu.llvm.values import BIT, I64, PTR, U8, Int, Pointer, Reg
from graphkiln.targets.cpu.microkernels.calls import LhsRows, Prefetch, call_microkernel
from graphkiln.targets.cpu.microkernels.gemv import MAX_PANELS, gemv, has_gemv
from graphkiln.targets.cpu.microkernels.loop import microkernel, ready_for
from graphkiln.targets.cpu.microkernels.steps import RegisterTile
from graphkiln.targets.cpu.microkernels.unpacking import unpacking_for
from graphkiln.targets.cpu.target import CpuTarget

SHORT_K = 32


@immutable
class BlockedGemm(Gemm):
    """Its schedule has become sizes, so that GEMMs of different schedules can have one form."""

    blocking: tuple[Size, Size, Size, Size]
    """The number of blocks of rows, the tiles in each, and KC in taps and in channels."""


class GemmStrategy(NamedTuple):
    limits: GemmSchedule
    """No block is larger than this schedule's."""
    is_one_pass: bool
    """Whether KC covers all of K."""
    reuses_indirection: bool
    has_gemv: bool
    """Whether there may be just one row. A convolution seldom has, and is spared the code."""
    has_whole_panels: bool
    short_sizes: tuple[Size, ...]
    """K and N, if K is so short that arithmetic on them would be a noticeable part of a tile's work."""


def blocked(kernel: Gemm, target: CpuTarget) -> tuple[BlockedGemm, GemmStrategy]:
    assert kernel.packing is not None
    tile, (*taps, channel) = RegisterTile(target, kernel.packing), kernel.k
    schedule = default_schedule(kernel, tile)
    schedule.check(kernel, tile)
    steps, tiles, kc = volume(*kernel.k), ceil_div(kernel.m.extent, tile.mr), _kc(kernel, tile, schedule)
    blocking = ceil_div(tiles, schedule.mc_tiles), _even_share(tiles, schedule.mc_tiles), *kc
    is_one_pass = kc == (volume(*taps), channel.extent)
    has_panels = bounds(volume(*kernel.groups, kernel.n))[1] > kernel.packing.nr
    as_planned = {each.name: getattr(kernel, each.name) for each in fields(kernel)}
    return BlockedGemm(**as_planned, blocking=blocking), GemmStrategy(
        limits=replace(schedule, mc_tiles=max(schedule.mc_tiles, target.blocking.mc_tiles)),
        is_one_pass=is_one_pass,
        reuses_indirection=is_one_pass and kernel.kind == "conv" and bool(taps) and has_panels,
        has_gemv=kernel.kind == "matmul" and has_gemv(tile) and bounds(kernel.m.extent)[0] <= 1,
        has_whole_panels=kernel.n.extent % kernel.packing.nr == 0,
        short_sizes=(steps, kernel.n.extent) if bounds(steps)[1] < SHORT_K else (),
    )


def emit_gemm(kernel: BlockedGemm, target: CpuTarget, strategy: GemmStrategy) -> EmittedKernel:
    assert kernel.packing is not None
    return _GemmEmitter(kernel, RegisterTile(target, kernel.packing), strategy).emit()


def _kc(kernel: Gemm, tile: RegisterTile, schedule: GemmSchedule) -> tuple[Size, Size]:
    """In taps and in channels. It is several whole taps, or a part of one."""
    *taps, channel = kernel.k
    channels = channel.extent
    if not isinstance(channels, int) or not 1 <= channels <= schedule.kc:
        grains = ceil_div(channel.extent, tile.k_grain), max(schedule.kc // tile.k_grain, 1)
        channels = _even_share(*grains) * tile.k_grain
    max_taps = clamp(floor_div(schedule.kc, maximum(channel.extent, 1)), 1, schedule.max_taps)
    return _even_share(volume(*taps), max_taps) if taps else 1, channels


def _even_share(count: Size, limit: Size) -> Size:
    """The size of the parts when `count` is cut evenly into as few as can be, none above the limit."""
    count = maximum(count, 1)
    return ceil_div(count, ceil_div(count, limit))


class _GemmEmitter:
    def __init__(self, kernel: BlockedGemm, tile: RegisterTile, strategy: GemmStrategy) -> None:
        schedule, self.is_one_pass, self.reuses_indirection, self.has_gemv, *_ = strategy
        self.kernel, self.tile, self.schedule = kernel, tile, schedule
        self.frame = Frame(kernel, tile.target)
        self.fn, self.root = self.frame.fn, VectorScope(self.frame)
        self.nr = tile.packing.nr

        self.m_blocks, self.block_tiles, self.kc_taps, self.kc_channels = kernel.blocking
        *self.taps, self.channel = kernel.k

        self.accumulators = self.frame.scratch(tile.accumulator, schedule.mc_tiles * tile.mr * self.nr)
        self.indirection = self.frame.scratch(PTR, schedule.max_taps * tile.max_mr)
        kept = schedule.mc_tiles if self.reuses_indirection else 0
        self.lists, self.listed = (
            self.frame.scratch(PTR, kept * schedule.max_taps * tile.max_mr),
            self.frame.scratch(I64, kept),
        )
        """For each tile of a block, an indirection buffer, and the first of the rows that it lists."""

    def emit(self) -> EmittedKernel:
        kernel, root = self.kernel, self.root
        panels = ceil_div(kernel.n.extent, self.nr)
        matrices = [loop for loop in kernel.batch if loop not in kernel.groups]
        outer_counts = *(loop.extent for loop in matrices), self.m_blocks
        counts = (*outer_counts, *(loop.extent for loop in kernel.groups), panels, self.block_tiles)
        sizes = [root.size(count) for count in counts]
        if self.reuses_indirection:
            self.listed.store(self.fn.constant(-1, I64.times(self.schedule.mc_tiles)))
        with self.frame.flushing_subnormals(), ready_for(self.tile, self.fn):
            for is_gemv in self._each_way():
                for outer, first, stop in self.frame.runs(*([*sizes[:-3], sizes[-2]] if is_gemv else sizes)):
                    scope = root.at(dict(zip(matrices, outer)))
                    if is_gemv:
                        self._single_row(scope, first, stop)
                    else:
                        block, *groups, panel = outer[len(matrices) :]
                        scope = scope.at(dict(zip(kernel.groups, groups)))
                        self._tiles(scope, panel, block * sizes[-1], first, stop - first)
        row_work = volume(*kernel.batch, *kernel.k) * panels * self.tile.step_multiplications
        # Reading a weight from memory takes about as long as multiplying it by several rows.
        return EmittedKernel(self.fn, product(counts), (row_work + 1) * (kernel.m.extent + 4))

    def _each_way(self) -> Iterator[bool]:
        """Whether there is just one row."""
        rows = self.kernel.m.extent
        if not self.has_gemv:
            return iter([False])
        if rows == 1:
            return iter([True])
        return self.fn.switch(self.root.size(rows).eq(1).to(I64), (False, True))

    def _single_row(self, scope: VectorScope, first: Reg, stop: Reg) -> None:
        """The panels are cut into a few runs, which are read side by side, each from its start to its end."""
        kernel, fn, steps = self.kernel, self.fn, scope.size(self.channel.extent)
        lhs = scope.at({kernel.m: 0, self.channel: 0}).pointer(kernel.lhs)[0]
        stride = scope.size(kernel.lhs.stride(self.channel)) * kernel.lhs.dtype.itemsize
        run, panel_bytes = (stop - first + (MAX_PANELS - 1)) // MAX_PANELS, steps * self.tile.rhs_step_bytes
        results = self.frame.scratch(self.tile.accumulator, MAX_PANELS * self.nr)
        distance = self.schedule.prefetch_bytes // MAX_PANELS
        for panel in fn.range(first, first + run):
            rhs = scope.pointer(kernel.rhs)[0].cast(U8) + panel * panel_bytes
            count = (stop - panel - 1) // run + 1
            fn.run(gemv(self.tile), lhs, stride, steps, rhs, run * panel_bytes, count, distance, results)
            for n in fn.range(0, count):
                self._epilogue(scope, panel + n * run, fn.integer(0), fn.integer(1), results + n * self.nr)

    def _tiles(self, scope: VectorScope, panel: Reg, origin: Reg, first: Reg, count: Reg) -> None:
        """So many tiles of a block, from its `first`. `origin` counts the tiles before the block."""
        kernel, fn, step_bytes = self.kernel, self.fn, self.tile.rhs_step_bytes
        channels, all_steps = scope.size(self.channel.extent), scope.size(volume(*kernel.k))
        weights = scope.pointer(kernel.rhs)[0].cast(U8) + panel * all_steps * step_bytes
        # The tiles that meet the same weights one after another share the prefetching of the next.
        sharers = scope.size(self.block_tiles) if self.is_one_pass else count
        earlier = first if self.is_one_pass else 0
        share = (step_bytes + sharers - 1) // sharers
        stride = scope.size(kernel.lhs.stride(self.channel)) * kernel.lhs.dtype.itemsize
        for tap, taps, channel, length in self._k_blocks(scope):
            done, steps = tap * channels + channel, taps * length
            is_last = fn.constant(True, BIT) if self.is_one_pass else done + steps >= all_steps
            rhs, at_block = weights + done * step_bytes, scope.at({self.channel: channel})
            following = rhs + sharers.eq(1).select(self.schedule.prefetch_bytes, steps * step_bytes)
            address, rhs, parts = self._unpacked(rhs, steps, count)
            for number, top, bottom in self._each_tile(scope, origin + first, count):
                indirection = self._indirection_for(at_block, first + number, top, tap, taps)
                lhs = LhsRows(indirection, bottom - top, taps, length * parts, stride // parts)
                result = self.accumulators
                if not self.is_one_pass:
                    result += number * (self.tile.mr * self.nr)
                next_rhs = Prefetch(
                    following + (earlier + number) * steps * share, (share + parts - 1) // parts
                )
                start, step = self._rows_from(at_block, bottom)
                with fn.when(is_last):
                    self._prefetch_epilogue(scope, panel, bottom)
                call_microkernel(
                    address, lhs, rhs, result, done > 0, Prefetch(start, step // parts), next_rhs
                )
                with fn.when(is_last):
                    self._epilogue(scope, panel, top, bottom, result)

    def _each_tile(self, scope: VectorScope, first: Reg, count: Reg) -> Iterator[tuple[Reg, Reg, Reg]]:
        """Its number among these, its first row, and the row after its last.

        Rows are spread evenly, so that no tile has too few accumulators to keep the units busy.
        """
        fn, rows = self.fn, scope.size(self.kernel.m.extent)
        tiles = scope.size(self.m_blocks * self.block_tiles)
        height, spare = rows // tiles, rows % tiles
        edge, owed = fn.variable(first * rows // tiles), fn.variable(first * rows % tiles)
        for number in fn.range(0, count):
            top, is_taller = edge.value, owed.value + spare >= tiles
            owed.value += is_taller.select(spare - tiles, spare)
            edge.value += height + is_taller.to(I64)
            yield number, top, edge.value

    def _unpacked(self, rhs: Pointer, steps: Reg, tiles: Reg) -> tuple[Reg, Pointer, Reg]:
        """For enough tiles, narrow weights are unpacked only once.

        Returns the microkernel's address, its weights, and how many steps it takes for one of the packing's.
        """
        fn, tile = self.fn, self.tile
        if (unpacking := unpacking_for(tile)) is None:
            return fn.address_of(microkernel(tile)), rhs, fn.integer(1)
        scratch = self.frame.scratch(U8, self.schedule.kc * unpacking.step_bytes)
        unpacks = tiles >= unpacking.min_tiles
        for step in fn.range(0, unpacks.select(steps, 0)):
            unpacking.emit_step(rhs + step * tile.rhs_step_bytes, scratch + step * unpacking.step_bytes)
        address = fn.address_of(microkernel(unpacking.unpacked))
        if unpacking.min_tiles == 1:
            return address, scratch, fn.integer(unpacking.steps)
        return (
            unpacks.select(address, fn.address_of(microkernel(tile))),
            unpacks.select(scratch.address, rhs.address).pointing_at(U8),
            unpacks.select(unpacking.steps, 1),
        )

    def _k_blocks(self, scope: VectorScope) -> Iterator[tuple[Reg, Reg, Reg, Reg]]:
        """The first tap and channel of each, and how many. An empty K has one too, which zeroes the tile."""
        taps, channels = scope.size(volume(*self.taps)), scope.size(self.channel.extent)
        kc_taps, kc_channels = scope.size(self.kc_taps), scope.size(self.kc_channels)
        if self.is_one_pass:
            yield self.fn.integer(0), taps, self.fn.integer(0), channels
            return
        for tap in self.fn.range(0, taps.max(1), kc_taps):
            for channel in self.fn.range(0, channels.max(1), kc_channels):
                yield tap, kc_taps.min(taps - tap), channel, kc_channels.min(channels - channel)

    def _indirection_for(self, scope: VectorScope, slot: Reg, top: Reg, first_tap: Reg, taps: Reg) -> Pointer:
        """Finding a tile's pixels takes divisions, so what one panel has found serves all, in any group."""
        if not self.reuses_indirection:
            self._fill_indirection(scope, self.indirection, top, first_tap, taps)
            return self.indirection
        fn, lhs, length = self.fn, self.kernel.lhs, self.tile.max_mr
        addresses = self.lists + slot * taps * length
        with fn.when(self.listed[slot].ne(top)):
            self.listed[slot] = top
            in_first_group = self.root.at(dict.fromkeys((*self.kernel.groups, self.channel), 0))
            self._fill_indirection(in_first_group, addresses, top, first_tap, taps)
        if not self.kernel.groups:
            return addresses
        offset = scope.size(total(group * lhs.stride(group) for group in self.kernel.groups))
        for at in fn.range(0, taps * length, length):
            starts = (addresses + at).load(length)
            moved = starts.pointing_at(U8) + offset * lhs.dtype.itemsize
            (self.indirection + at).store(moved.or_zeros(starts.ne(fn.zeros())).address)
        return self.indirection

    def _fill_indirection(
        self, scope: VectorScope, indirection: Pointer, top: Reg, first_tap: Reg, taps: Int
    ) -> None:
        """Note where each row of a tile starts for each tap. A row in the padding reads zeros."""
        # Each row is written to memory, so there are few enough for the quick way to divide.
        row = index_symbol("row", minimum(self.kernel.m.extent, MAX_AXIS_LENGTH))
        lhs, flat = rebuild(self.kernel.lhs, {self.kernel.m: row}), index_symbol("tap", volume(*self.taps))
        pixels = scope.at({row: top + self.fn.vector(range(self.tile.max_mr), I64)})
        for number in self.fn.range(0, taps):
            counted = pixels.at({flat: first_tap + number})
            positions = unflatten(flat, tuple(tap.extent for tap in self.taps))
            tap = counted.at({loop: counted.size(at) for loop, at in zip(self.taps, positions)})
            start, inside = tap.pointer(lhs)[0], tap.holds(lhs.mask)
            start = start if inside is None else start.or_zeros(inside)
            (indirection + number * self.tile.max_mr).store(start.address.splat(self.tile.max_mr))

    def _rows_from(self, scope: VectorScope, top: Reg) -> Prefetch:
        """The rows of a tile at its last tap, which no earlier tile has read. They usually lie end to end."""
        last_tap = {tap: scope.size(tap.extent - 1) for tap in self.taps}
        start, _ = scope.at({self.kernel.m: top, **last_tap}).pointer(self.kernel.lhs)
        return Prefetch(start, self.tile.mr * self.tile.lhs_step_bytes)

    def _prefetch_epilogue(self, scope: VectorScope, panel: Reg, top: Reg) -> None:
        """A tile touches a short piece of each row, an order which the processor does not foresee."""
        kernel = self.kernel
        for access in (node for node in walk(kernel.store) if isinstance(node, Load | Store)):
            down, across = (stride_of(access.offset, loop) for loop in (kernel.m, kernel.n))
            if down is not None and down != 0 and across == 1 and not access.indirect:
                start, _ = scope.at({kernel.m: top, kernel.n: panel * self.nr}).pointer(access)
                for row in range(self.tile.mr):
                    for line in range(0, self.nr * access.dtype.itemsize, self.tile.target.cache_line):
                        ((start + scope.size(down * row)).cast(U8) + line).prefetch()

    def _epilogue(self, scope: VectorScope, panel: Reg, top: Reg, bottom: Reg, result: Pointer) -> None:
        kernel = self.kernel
        together = max(chains_for(kernel.store) * self.tile.lanes // self.nr, 1)
        for columns in scope.one_vector(kernel.n, self.nr, panel):
            for first in self.fn.range(top, bottom, together):
                rows = [first, *((first + n).min(bottom - 1) for n in range(1, together))]
                totals = ((result + (row - top) * self.nr).load(self.nr) for row in rows)
                known = ({kernel.m: row, Accumulator(kernel.accumulator): x} for row, x in zip(rows, totals))
                write_together([*map(columns.at, known)], kernel.store)
