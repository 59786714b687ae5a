"""One step along K for a whole tile: of plain operands, or of a block of quantised weights.

Narrow operands come KR to a 32-bit lane, so that a tile of them moves through memory as one of float32 does.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import product

import numpy as np

from graphkiln.ir.immutable import immutable
from graphkiln.planner.ir.packing import BlockQuantization, Packing
from graphkiln.targets.cpu.codegen.conversions import decode, stored_type
from graphkiln.targets.cpu.llvm.values import F32, I16, I32, Int, Pointer, Reg, Type
from graphkiln.targets.cpu.microkernels import x86
from graphkiln.targets.cpu.microkernels.codes import (
    QuantizedBlock,
    RowFactors,
    add_scaled,
    unpacked_shift,
    zero_point,
)
from graphkiln.targets.cpu.microkernels.operands import (
    Accumulators,
    by_lane,
    by_pairs,
    by_splat,
    rows_of_squares,
)
from graphkiln.targets.cpu.microkernels.table import (
    MATRIX_SIDE,
    MAX_MR,
    Microkernel,
    find_microkernel,
    microkernel_of,
)
from graphkiln.targets.cpu.target import CpuTarget


@immutable
class RegisterTile:
    """A row of the table, at one NR on one target."""

    target: CpuTarget
    packing: Packing
    has_unpacked_codes: bool = False
    """Whether its blocks are not as they were packed, but as `unpacking.py` leaves them."""

    @classmethod
    def of(
        cls, target: CpuTarget, vectors: int, lhs: str = "float32", rhs: str = "float32"
    ) -> "RegisterTile":
        row = find_microkernel(target, lhs, rhs)
        return cls(target, row.packing_at(vectors * row.lanes(target)))

    @cached_property
    def row(self) -> Microkernel:
        return microkernel_of(self.packing)

    @property
    def accumulator(self) -> Type:
        return F32 if self.packing.blocks else stored_type(np.dtype(self.row.accumulator))

    @property
    def lanes(self) -> int:
        return self.row.lanes(self.target)

    @property
    def vectors(self) -> int:
        return self.packing.nr // self.lanes

    @property
    def mr(self) -> int:
        """Unpacking codes takes a register for their word, and one for a mask."""
        blocks = self.packing.blocks
        unpacks = blocks is not None and not (blocks.in_bytes and self.row.holds_rows)
        return self.row.mr(self.target, self.vectors, more_spares=2 if unpacks else 0)

    @property
    def max_mr(self) -> int:
        """How many addresses a line of the indirection buffer has."""
        return max(self.mr, MAX_MR)

    @property
    def k_grain(self) -> int:
        """How many steps are summed at once. K is cut only between those, or the rounding would change."""
        return MATRIX_SIDE if self.row.matrix_instruction else 1

    @property
    def rhs_step_bytes(self) -> int:
        if self.has_unpacked_codes:
            return (self.packing.k_per_step + 4 * self._factor_lines) * self.packing.nr
        return self.packing.step_elements * self.packing.dtype.itemsize

    @property
    def lhs_step_bytes(self) -> int:
        """For one row, if its elements lie side by side."""
        blocks = self.packing.blocks
        if blocks:
            return 4 * blocks.per_step * blocks.lhs_words
        return 8 if self.row.by_pairs else self.accumulator.bits // 8

    @property
    def step_multiplications(self) -> int:
        """How many vector instructions multiply one row by one step."""
        return math.ceil(self.vectors * self.packing.k_per_step / self.row.kr * self.row.instructions)

    @property
    def accumulates_in_memory(self) -> bool:
        """A block's integer sums take the registers."""
        return self.packing.blocks is not None and self.packing.blocks.in_bytes

    def step(self, lhs: Sequence[Pointer], rhs: Pointer, accumulators: Accumulators) -> None:
        """`lhs` points at each row's elements for this step, and `rhs` at the panel's."""
        blocks = self.packing.blocks
        if blocks is None:
            lhs = [row.cast(self.accumulator) for row in lhs]
            if self.row.by_pairs:
                by_pairs(self.row.multiply, lhs, [self._column_pairs(rhs)], accumulators)
            else:
                by_splat(self.row.multiply, lhs, self._plain_rhs(rhs), accumulators)
        elif self.has_unpacked_codes:
            self._unpacked_step(blocks, lhs, rhs, accumulators)
        elif blocks.in_bytes:
            for block in self.blocks_of(rhs):
                block.add_to(lhs, accumulators)
        else:
            for k, weights in self.float_weights(rhs):
                by_splat(self.row.multiply, [row.cast(F32) + k for row in lhs], weights, accumulators)

    def blocks_of(self, rhs: Pointer) -> Iterator[QuantizedBlock]:
        """A loop over those of a packed step. A matrix product leaves them to the dot product."""
        assert self.packing.blocks is not None
        row = find_microkernel(self.target, self.row.lhs, self.row.rhs) if self.row.by_pairs else self.row
        for number in rhs.fn.range(0, self.packing.blocks.per_step):
            yield QuantizedBlock(row, self.packing.blocks, number, partial(self._line, rhs))

    def _unpacked_step(
        self, blocks: BlockQuantization, lhs: Sequence[Pointer], rhs: Pointer, totals: Accumulators
    ) -> None:
        """The row's usual loop over the bytes of one block, and then their scaling."""
        fn, nr, vector_bytes = rhs.fn, self.packing.nr, self.target.isa.vector_bytes
        plain, sides = RegisterTile(self.target, self.row.packing_at(nr)), 2 if self.row.by_pairs else 1

        def factors_of_rows() -> list[RowFactors]:
            rows = [RowFactors.of(row, blocks) for row in lhs]
            if not self.row.by_pairs:
                return rows
            pairs = zip(rows[::2], [*rows[1::2], rows[-1]])
            return [RowFactors(*map(rows_of_squares, *pair)) for pair in pairs for _ in pair]

        left = unpacked_shift(blocks) - zero_point(blocks)
        sums = [
            [fn.variable((row.sum * left).splat(self.lanes)) for _ in range(self.vectors)]
            for row in factors_of_rows()
        ]
        in_vectors = blocks.size - blocks.size % vector_bytes
        for k in fn.range(0, in_vectors, vector_bytes):
            plain.dense_steps([row + k for row in lhs], rhs + k * nr, sums)
        for rest in range(in_vectors, blocks.size, self.row.kr):
            plain.step([row + rest for row in lhs], rhs + rest * nr, sums)

        rows, factors = factors_of_rows(), (rhs + blocks.size * nr).cast(F32)
        for side, n in product(range(sides), range(self.vectors)):
            # LLVM would load these too early, and carry the totals from block to block, and spill.
            lines = range(side, self._factor_lines, sides)
            columns = [(factors + (line * nr + n * self.lanes)).load_in_order(self.lanes) for line in lines]
            for row in range(side, len(rows), sides):
                total = totals[row][n].load_in_order(self.lanes)
                totals[row][n].value = add_scaled(total, sums[row][n].value, rows[row], *columns)

    @property
    def _factor_lines(self) -> int:
        """After a block of unpacked codes. Squares have one line for upper rows, and one for lower."""
        assert self.packing.blocks is not None
        return (2 if self.packing.blocks.has_zero_points else 1) * (2 if self.row.by_pairs else 1)

    @property
    def steps_at_once(self) -> int:
        """How many `dense_steps` takes: all that a vector of a row holds, if the instruction can use that."""
        loads_vectors = self.row.holds_rows and not self.packing.blocks
        return self.target.isa.vector_bytes // self.lhs_step_bytes if loads_vectors else 1

    def dense_steps(self, lhs: Sequence[Pointer], rhs: Pointer, accumulators: Accumulators) -> None:
        """For rows whose steps lie side by side."""
        if self.steps_at_once == 1:
            self.step(lhs, rhs, accumulators)
            return
        meet, line = (by_pairs, self._column_pairs) if self.row.by_pairs else (by_lane, self._plain_rhs)
        lines = [line(rhs + n * self.rhs_step_bytes) for n in range(self.steps_at_once)]
        meet(self.row.multiply, [row.cast(self.accumulator) for row in lhs], lines, accumulators)

    def widened_step(self, lhs: Sequence[Pointer], odd: bool, rhs: Pointer, totals: Accumulators) -> None:
        """Half a step of bytes: the even or the odd ones, which `lhs` has as int16 already."""
        weights = [x86.widened(vector, I16, odd) for vector in self._line(rhs, I32)]
        by_splat(x86.vpmaddwd, lhs, weights, totals)

    def _line(self, rhs: Pointer, element: Type, number: Int = 0) -> list[Reg]:
        """One element for each of the panel's columns."""
        start = rhs.cast(element) + number * self.packing.nr
        return [(start + n * self.lanes).load(self.lanes) for n in range(self.vectors)]

    def _plain_rhs(self, rhs: Pointer) -> list[Reg]:
        dtype = self.packing.dtype
        if self.packing.kr > 1:
            return self._line(rhs, self.accumulator)
        return [decode(vector, dtype, self.target) for vector in self._line(rhs, stored_type(dtype))]

    def _column_pairs(self, rhs: Pointer) -> Iterator[Reg]:
        """Each is loaded when it is asked for. LLVM would load them too early, and spill."""
        for n in range(2 * self.vectors):
            yield (rhs.cast(self.accumulator) + n * self.lanes).load_in_order(self.lanes)

    def float_weights(self, rhs: Pointer) -> Iterator[tuple[Int, list[Reg]]]:
        """A loop over the elements of K in a step, with the weights of each as float32."""
        if (blocks := self.packing.blocks) is None:
            yield 0, self._plain_rhs(rhs)
            return
        fn, fields, field_mask = rhs.fn, 8 // blocks.bits, 2**blocks.bits - 1
        for group in fn.range(0, blocks.size // 4):
            for byte in fn.range(0, 4):
                shift = (8 * byte + (group % fields) * blocks.bits).to(I32)
                codes = [(word >> shift) & field_mask for word in self._line(rhs, I32, group // fields)]
                scales = self._line(rhs, F32, blocks.code_words)
                if blocks.has_zero_points:
                    offsets = self._line(rhs, F32, blocks.code_words + 1)
                    weights = [code.to(F32).fma(*factors) for code, *factors in zip(codes, scales, offsets)]
                else:
                    middle = 2 ** (blocks.bits - 1)
                    weights = [(code - middle).to(F32) * scale for code, scale in zip(codes, scales)]
                yield 4 * group + byte, weights
