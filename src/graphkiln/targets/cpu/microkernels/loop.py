"""The microkernel as a function. Matrix multiplications, convolutions and attention all call this one.

Its MR × NR accumulators stay in registers while K goes by. At each step it loads one line of a panel of the
rhs, and multiplies that by one element of each row of the lhs.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, reduce

from graphkiln.targets.cpu.llvm.function import Function
from graphkiln.targets.cpu.llvm.values import I16, I32, I64, U8, U16, Int, Pointer, Reg
from graphkiln.targets.cpu.microkernels import amx, x86
from graphkiln.targets.cpu.microkernels.calls import Arguments, start_microkernel
from graphkiln.targets.cpu.microkernels.operands import Accumulators, swap_squares
from graphkiln.targets.cpu.microkernels.steps import RegisterTile

CHECKED_STEPS = 32
"""So many steps are checked at once. Fewer make the loops too short, and more are widened more often."""
UNROLLED_MULTIPLICATIONS = 48
MAX_UNROLLED_STEPS = 4


@cache
def microkernel(tile: RegisterTile) -> Function:
    fn, arguments = start_microkernel()
    if tile.row.matrix_instruction:
        amx.emit_loop(tile, arguments)
    else:
        _emit_loop(tile, arguments)
    return fn


def ready_for(tile: RegisterTile, fn: Function) -> AbstractContextManager[None]:
    """The microkernel may be called only in here."""
    return amx.configured(fn) if tile.row.matrix_instruction else nullcontext()


def _emit_loop(tile: RegisterTile, arguments: Arguments) -> None:
    fn, vector, vectors = arguments.rhs.fn, tile.accumulator.times(tile.lanes), tile.vectors
    for rows in fn.switch(fn.integer(arguments.lhs.rows), range(1, tile.mr + 1)):
        held = rows + rows % 2 if tile.row.by_pairs else rows
        results = [arguments.result.cast(vector) + n for n in range(held * vectors)]
        accumulators = results if tile.accumulates_in_memory else [fn.array(vector, 1) for _ in results]
        by_row = [accumulators[row * vectors : (row + 1) * vectors] for row in range(held)]
        squares = by_row if tile.row.by_pairs else []
        for is_adding in fn.switch(arguments.adding.to(I64), (False, True)):
            for accumulator, stored in zip(accumulators, results):
                accumulator.value = stored.value if is_adding else 0
            swap_squares(squares)
        for number in fn.range(0, arguments.lhs.segments):
            segment = _Segment(tile, arguments, number, rows, by_row)
            if tile.row.may_saturate:
                segment.multiply_checked()
            else:
                segment.multiply(segment.multiply_unrolled(), arguments.lhs.steps)
        swap_squares(squares)
        for accumulator, stored in zip(accumulators, results):
            stored.value = accumulator.value


class _Segment:
    def __init__(
        self, tile: RegisterTile, arguments: Arguments, number: Reg, rows: int, totals: Accumulators
    ) -> None:
        self.tile, self.arguments, self.number, self.totals = tile, arguments, number, totals
        self.fn, addresses = number.fn, arguments.lhs.indirection + number * tile.max_mr
        self.starts = [addresses[row].pointing_at(U8) for row in range(rows)]
        self.line = tile.target.cache_line

    def _steps(self, first: Int, stop: Int) -> Iterator[tuple[Reg, Pointer]]:
        """Each one's number, and its line of the rhs.

        A line that L2 has already is not free to prefetch again: the request competes with those for weights.
        A step that does more than multiply is long enough to hide that.
        """
        (lhs, rhs, _, _, next_lhs, next_rhs), fn, tile = self.arguments, self.fn, self.tile
        is_short = tile.step_multiplications == tile.vectors and not tile.row.by_pairs
        is_sparing = is_short or tile.has_unpacked_codes
        for k in fn.range(first, stop):
            step = self.number * lhs.steps + k
            (ahead := next_rhs.start + step * next_rhs.stride).prefetch(2)
            with fn.when(fn.integer(next_rhs.stride) > self.line) if is_sparing else nullcontext():
                for line in range(self.line, tile.rhs_step_bytes, self.line):
                    (ahead + line).prefetch(2)
            (next_lhs.start + k * next_lhs.stride).prefetch(1)
            yield k, rhs + step * tile.rhs_step_bytes

    def multiply_unrolled(self) -> Int:
        """The usual case: a tall tile of dense rows, with a small share to prefetch. Returns the steps done.

        A core that decodes four instructions a cycle has no time to count and to prefetch at every step.
        """
        (lhs, rhs, _, _, next_lhs, next_rhs), fn, tile = self.arguments, self.fn, self.tile
        count = min(UNROLLED_MULTIPLICATIONS // (tile.mr * tile.step_multiplications), MAX_UNROLLED_STEPS)
        count = tile.steps_at_once if tile.steps_at_once > 1 else count
        if count < 2 or len(self.starts) < tile.mr - 1 or not tile.row.may_unroll(tile.target):
            return 0
        steps, stride, share = map(fn.integer, (lhs.steps, lhs.stride, next_rhs.stride))
        done = (stride.eq(tile.lhs_step_bytes) & (share * count <= self.line)).select(
            steps // count * count, 0
        )
        # Given a constant, LLVM for Arm would advance each row's pointer, and not one offset for them all.
        pitch = stride if tile.steps_at_once > 1 else tile.lhs_step_bytes
        # A matrix product is so quick that these prefetches would hold it up.
        lhs_bytes = 0 if tile.row.by_pairs else count * tile.mr * tile.lhs_step_bytes
        for first in fn.range(0, done, count):
            step = self.number * steps + first
            (next_rhs.start + step * share).prefetch(2)
            for line in range(0, lhs_bytes, self.line):
                (next_lhs.start + first * next_lhs.stride + line).prefetch(1)
            for n in range(0, count, tile.steps_at_once):
                rows = [start + (first + n) * pitch for start in self.starts]
                tile.dense_steps(rows, rhs + (step + n) * tile.rhs_step_bytes, self.totals)
        return done

    def multiply(self, first: Int, stop: Int) -> None:
        stride = 4 if self.tile.packing.needs_dense_lhs else self.arguments.lhs.stride
        for k, rhs in self._steps(first, stop):
            self.tile.step([start + k * stride for start in self.starts], rhs, self.totals)

    def multiply_checked(self) -> None:
        """Look at a run of each row, and widen it to int16 only if its bytes could saturate a sum.

        After a ReLU that is rare: a range is calibrated to the largest activation, and most are far smaller.
        """
        fn, lanes, steps = self.fn, self.tile.lanes, self.arguments.lhs.steps
        widened = fn.array(I32.times(lanes), len(self.starts) * CHECKED_STEPS // lanes).cast(I32)
        for first in fn.range(0, steps, CHECKED_STEPS):
            stop, largest = (
                (first + CHECKED_STEPS).min(steps),
                fn.variable(fn.constant(0, I16.times(2 * lanes))),
            )
            for _, rows in self._vectors(first, stop):
                largest.value = reduce(Reg.max, map(x86.sums_of_pairs, rows), largest.value)
            for must_widen in fn.switch((largest.value > x86.MAX_SAFE_PAIR).any().to(I64), (False, True)):
                if not must_widen:
                    self.multiply(first, stop)
                    continue
                copies = [widened + (row * CHECKED_STEPS - first) for row in range(len(self.starts))]
                for odd in False, True:  # In one loop, LLVM would interleave the two, and spill.
                    for k, rows in self._vectors(first, stop):
                        for copy, row in zip(copies, rows):
                            (copy + k).store(x86.widened(row, U16, odd))
                    for k, rhs in self._steps(first, stop):
                        self.tile.widened_step([copy + k for copy in copies], odd, rhs, self.totals)

    def _vectors(self, first: Reg, stop: Reg) -> Iterator[tuple[Reg, list[Reg]]]:
        """The words of each row for a vector of steps, with the first step's number."""
        lanes = self.tile.lanes
        for k in self.fn.range(first, stop, lanes):
            inside = self.fn.vector(range(lanes), I32) < (stop - k).to(I32)
            yield k, [(start.cast(I32) + k).load(lanes, inside) for start in self.starts]
