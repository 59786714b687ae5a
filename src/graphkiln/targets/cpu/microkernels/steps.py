"""One step of a product tile, for each way in which its operands can be stored.

Narrow operands come several to a 32-bit word, so that a tile of them moves through memory just as one of
float32 does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphkiln.ir.narrow import BFLOAT16
from graphkiln.ir.types import FLOAT32, UINT8, DType
from graphkiln.planner.ir.kernels import BlockQuantization
from graphkiln.targets.cpu.codegen.conversions import decode, stored_type
from graphkiln.targets.cpu.llvm.values import F32, I32, U16, U32, Int, Pointer, Reg, Type
from graphkiln.targets.cpu.target import Isa

I16 = Type("int", 16)
Lines = Callable[[Int], list[Reg]]
"""Loads one line of the right side."""
Sums = Sequence[Sequence[Pointer]]
"""For each row, a variable for each vector of sums."""


@dataclass(frozen=True)
class Dot:
    isa: Isa
    left: DType = FLOAT32
    right: DType = FLOAT32
    """The type of the packed side. Words of narrow operands have that of their sums."""
    blocks: BlockQuantization | None = None

    @property
    def sum(self) -> Type:
        return F32 if self.right.itemsize == 2 else stored_type(self.right)

    @property
    def lanes(self) -> int:
        return 8 * self.isa.vector_bytes // self.sum.bits

    def step_bytes(self, vectors: int) -> int:
        """How much of a panel one step reads."""
        return (self.blocks.rhs_words if self.blocks else 1) * vectors * self.lanes * self.right.itemsize

    @property
    def sums_in_memory(self) -> bool:
        """A block's integer sums take the registers."""
        return self.blocks is not None and self.blocks.in_bytes

    def step(self, rows: Sequence[Pointer], right: Pointer, sums: Sums) -> None:
        """`rows` point at the left side's elements for this step, and `right` at the panel's."""
        vectors = len(sums[0])

        def line(number: Int) -> list[Reg]:
            start = right.cast(stored_type(self.right)) + number * (vectors * self.lanes)
            return [
                decode((start + n * self.lanes).load(self.lanes), self.right, self.isa)
                for n in range(vectors)
            ]

        if self.blocks is None:
            multiply = {UINT8: self._bytes, BFLOAT16: self._bfloat16_pairs}.get(self.left, Reg.fma)
            _accumulate(multiply, [row.cast(self.sum) for row in rows], line(0), sums)
        elif self.blocks.in_bytes:
            for block in right.fn.range(0, self.blocks.in_step):
                records = [row.cast(I32) + block * self.blocks.lhs_words for row in rows]
                self._block_in_bytes(self.blocks, block, records, line, sums)
        else:
            _block_in_floats(self.blocks, [row.cast(F32) for row in rows], line, sums)

    def _bytes(self, unsigned: Reg, signed: Reg, total: Reg) -> Reg:
        """Adds the products of the four bytes in each lane, exactly."""
        fn, bits = total.fn, 8 * self.isa.vector_bytes
        if "avx512vnni" in self.isa.extras:
            return fn.call("llvm.x86.avx512.vpdpbusd.512", total.type, total, unsigned, signed)
        if bits == 128:
            for shift in range(0, 32, 8):
                total += (unsigned >> shift & 255) * (signed << 24 - shift >> 24)
            return total
        # The instruction that multiplies pairs of bytes saturates, so they are spread over 16 bits first.
        name = "llvm.x86.avx2.pmadd.wd" if bits == 256 else "llvm.x86.avx512.pmaddw.d.512"
        left, right = unsigned.regrouped(U16), signed.regrouped(I16)
        for pair in (left & 255, right << 8 >> 8), (left >> 8, right >> 8):
            total += fn.call(name, total.type, *pair)
        return total

    def _bfloat16_pairs(self, left: Reg, right: Reg, total: Reg) -> Reg:
        left, right = left.bitcast(U32), right.bitcast(U32)
        if "avx512bf16" in self.isa.extras:
            return total.fn.call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, left, right)
        total = (left & 0xFFFF0000).bitcast(F32).fma((right & 0xFFFF0000).bitcast(F32), total)
        return (left << 16).bitcast(F32).fma((right << 16).bitcast(F32), total)

    def _block_in_bytes(
        self, blocks: BlockQuantization, block: Reg, rows: Sequence[Pointer], line: Lines, sums: Sums
    ) -> None:
        """The codes are multiplied as they are. Their zero point times the left bytes' sum comes off."""
        fn, fields, at = rows[0].fn, 8 // blocks.bits, blocks.size // 4
        usual = 0 if blocks.has_zero_points else -(2 ** (blocks.bits - 1))
        exact = [[fn.variable((row[at + 1] * usual).splat(self.lanes)) for _ in sums[0]] for row in rows]
        for word in fn.range(0, blocks.code_words):
            for field in range(fields):
                codes = [
                    c.bitcast(I32) >> field * blocks.bits & (2**blocks.bits - 1) * 0x01010101
                    for c in line(word + block * blocks.code_words)
                ]
                left = [row + (word * fields + field) for row in rows]
                _accumulate(lambda a, w, total: self._bytes(w, a, total), left, codes, exact)
        scales = line(blocks.in_step * blocks.code_words)
        if blocks.in_step == 2:
            shift = (16 - 16 * block).to(U32)
            scales = [(pair.bitcast(U32) << shift & 0xFFFF0000).bitcast(F32) for pair in scales]
        for row, integers, totals in zip(rows, exact, sums):
            scale = row[at].bitcast(F32)
            for n, (integer, total) in enumerate(zip(integers, totals)):
                part = integer.value.to(F32) * scales[n]
                if blocks.has_zero_points:
                    part = row[at + 1].to(F32).fma(line(blocks.code_words + 1)[n], part)
                total.value = part.fma(scale, total.value)


def _block_in_floats(blocks: BlockQuantization, rows: Sequence[Pointer], line: Lines, sums: Sums) -> None:
    fn, fields = rows[0].fn, 8 // blocks.bits
    for group in fn.range(0, blocks.size // 4):
        for byte in fn.range(0, 4):
            shift = (8 * byte + group % fields * blocks.bits).to(I32)
            codes = [(word.bitcast(I32) >> shift & 2**blocks.bits - 1) for word in line(group // fields)]
            scales = line(blocks.code_words)
            if blocks.has_zero_points:
                weights = [c.to(F32).fma(s, z) for c, s, z in zip(codes, scales, line(blocks.code_words + 1))]
            else:
                weights = [(c - 2 ** (blocks.bits - 1)).to(F32) * s for c, s in zip(codes, scales)]
            _accumulate(Reg.fma, [row + (4 * group + byte) for row in rows], weights, sums)


def _accumulate(
    multiply: Callable[[Reg, Reg, Reg], Reg], rows: Sequence[Pointer], columns: Sequence[Reg], sums: Sums
) -> None:
    for row, totals in zip(rows, sums):
        factor = row.load().splat(columns[0].lanes)
        for column, total in zip(columns, totals):
            total.value = multiply(factor, column, total.value)
