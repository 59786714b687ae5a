"""Multiplies a block of quantised weights by activations that were rounded to bytes.

The codes are multiplied as they are, and their zero point times the lhs's sum comes off. The sums are exact,
and every way of finding them ends in `add_scaled`, so that a row has the same bits in any company.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

from graphkiln.ir.immutable import immutable
from graphkiln.planner.ir.packing import BlockQuantization
from graphkiln.targets.cpu.llvm.values import F32, I32, U8, U32, Int, Pointer, Reg, Type
from graphkiln.targets.cpu.microkernels.operands import Accumulators, by_lane, by_splat
from graphkiln.targets.cpu.microkernels.table import Microkernel


class RowFactors(NamedTuple):
    """What follows the codes in a record of the lhs."""

    scale: Reg
    sum: Reg

    @classmethod
    def of(cls, record: Pointer, layout: BlockQuantization) -> "RowFactors":
        after_codes = record.cast(I32) + layout.size // 4
        return cls(after_codes.cast(F32)[0], after_codes[1])


def add_scaled(total: Reg, integers: Reg, row: RowFactors, scales: Reg, offsets: Reg | None = None) -> Reg:
    part = integers.to(F32) * scales
    if offsets is not None:
        part = row.sum.to(F32).fma(offsets, part)
    return part.fma(row.scale, total)


def zero_point(layout: BlockQuantization) -> int:
    """What comes off each code within the integer sums. A zero point that is stored comes off after them."""
    return 0 if layout.has_zero_points else int(2 ** (layout.bits - 1))


def unpacked_shift(layout: BlockQuantization) -> int:
    """What comes off each code as it becomes a signed byte in memory."""
    return 128 if layout.bits == 8 else zero_point(layout)


@immutable
class QuantizedBlock:
    row: Microkernel
    layout: BlockQuantization
    number: Reg
    """Within its step."""
    line: Callable[[Type, Int], list[Reg]]
    """Loads the step's word of some number, for each of the panel's columns."""

    @property
    def fields(self) -> int:
        """In a byte."""
        return 8 // self.layout.bits

    @property
    def _flip(self) -> int:
        """This comes off codes that would not fit an instruction's signed bytes."""
        return 128 if self.layout.bits == 8 and self.row.lhs == "int8" else 0

    def words(self, word: Int) -> list[Reg]:
        return self.line(I32, self.number * self.layout.code_words + word)

    def unpacked(self, words: Sequence[Reg], field: int, shift: int) -> list[Reg]:
        """Bytes are shifted, so the highest field needs no mask."""
        bits = self.layout.bits
        return [(((x.regrouped(U8) >> (field * bits)) & (2**bits - 1)) - shift).regrouped(I32) for x in words]

    def factors(self) -> list[list[Reg]]:
        """The columns' scales, and with zero points their offsets."""
        layout = self.layout
        scales = self.line(F32, layout.per_step * layout.code_words)
        if layout.per_step == 2:
            shift = (16 - 16 * self.number).to(U32)
            scales = [((pair.bitcast(U32) << shift) & 0xFFFF0000).bitcast(F32) for pair in scales]
        return [scales, self.line(F32, layout.code_words + 1)] if layout.has_zero_points else [scales]

    def add_to(self, lhs: Sequence[Pointer], totals: Accumulators) -> None:
        """`lhs` points at each row's record for the step's first block."""
        layout, fn, lanes = self.layout, self.number.fn, totals[0][0].element.lanes
        records = [row.cast(I32) + self.number * layout.lhs_words for row in lhs]

        def variables(first_value: Callable[[Pointer], Reg]) -> Accumulators:
            return [[fn.variable(first_value(row).splat(lanes)) for _ in totals[0]] for row in records]

        def correction(record: Pointer) -> Reg:
            return RowFactors.of(record, layout).sum * (self._flip - zero_point(layout))

        if (add_halves := self.row.add_halves) is None:
            exact = variables(correction)
            if self.row.by_lane and layout.size % (4 * lanes) == 0:
                self._multiply_by_lane(records, lanes, exact)
            else:
                self._multiply(records, 0, layout.code_words, exact)
        else:
            exact, words = [], self._words_within_16_bits()
            for first in range(0, layout.code_words, words):
                halves = variables(lambda row: fn.constant(0, I32))
                self._multiply(records, first, min(first + words, layout.code_words), halves)
                exact = exact or variables(correction)
                for total, pair in zip(chain(*exact), chain(*halves)):
                    total.value = add_halves(pair.value, total.value)
        factors = self.factors()
        for record, row_integers, row_totals in zip(records, exact, totals):
            row = RowFactors.of(record, layout)
            for total, integers, *of_columns in zip(row_totals, row_integers, *factors):
                total.value = add_scaled(total.value, integers.value, row, *of_columns)

    def _words_within_16_bits(self) -> int:
        """How many words of codes can be summed in int16. Each field adds two products to half a lane."""
        largest_pair = 2 * (2**self.layout.bits - 1) * 128
        return int((2**15 - 1) // largest_pair // self.fields)

    def _dot(self, activations: Reg, codes: Reg, total: Reg) -> Reg:
        """If an operand is unsigned, it is the codes."""
        operands = (activations, codes) if self.row.lhs == "int8" else (codes, activations)
        return self.row.multiply(*operands, total)

    def _multiply(self, records: Sequence[Pointer], first: int, stop: int, sums: Accumulators) -> None:
        """The codes in a range of the block's words."""
        bits, fields = self.layout.bits, self.fields
        for word in self.number.fn.range(first, stop):
            for field in range(fields):
                codes = [(x >> (field * bits)) & ((2**bits - 1) * 0x01010101) for x in self.words(word)]
                codes = [x ^ (self._flip * 0x01010101) for x in codes] if self._flip else codes
                by_splat(self._dot, [row + (word * fields + field) for row in records], codes, sums)

    def _multiply_by_lane(self, records: Sequence[Pointer], lanes: int, sums: Accumulators) -> None:
        """All the codes, for a vector of each row at a time."""
        count = lanes // self.fields
        for first in self.number.fn.range(0, self.layout.code_words, count):
            words = [self.words(first + n) for n in range(count)]
            lines = [self.unpacked(line, field, self._flip) for line in words for field in range(self.fields)]
            by_lane(self._dot, [row + first * self.fields for row in records], lines, sums)
