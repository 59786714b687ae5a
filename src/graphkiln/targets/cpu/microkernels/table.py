"""The table of microkernels. To use another instruction, write its function and add its row.

The host is then asked for the row's features, the planner packs weights to suit it, quantised blocks use it
if it multiplies bytes, and the tests run it, or report that they could not.

A warm start reads this table, so it names types as text and imports no generator.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from graphkiln.ir.immutable import immutable
from graphkiln.ir.size import Size
from graphkiln.ir.types import FLOAT32, UINT32, Array, DType
from graphkiln.planner.ir.packing import Banding, BlockQuantization, Packing
from graphkiln.targets.cpu.llvm.values import Reg
from graphkiln.targets.cpu.microkernels import arm, generic, x86
from graphkiln.targets.cpu.microkernels.operands import Multiply
from graphkiln.targets.cpu.runtime.bytecode import BAND_BYTES
from graphkiln.targets.cpu.target import CpuTarget, Isa

MAX_MR = 8
"""Each row of a tile keeps a pointer in a general register."""
MIN_BAND_HEIGHT = 3 * MAX_MR
MATRIX_SIDE = 16
"""A matrix register has this many rows, of this many 32-bit words."""


@immutable
class Microkernel:
    """It keeps a tile of MR × NR accumulators in registers, and takes KR elements of K at each step."""

    name: str
    lhs: str
    rhs: str
    accumulator: str
    multiply: Multiply
    """Emits one vector of `accumulator + lhs * rhs`, from those three in the order lhs, rhs, accumulator."""
    kr: int = 1
    isa: str | None = None
    """The ISA whose vectors it is written for. None suits any."""
    needs: tuple[str, ...] = ()
    accepts: Callable[[Array], bool] | None = None
    """If it is exact only for some weights, this says which. K is their last axis."""
    packed: str | None = None
    """The type in which the rhs is packed, if that is not its own."""
    may_saturate: bool = False
    """Whether `multiply` is exact only for small bytes in the lhs. The loop then looks at those first."""
    add_halves: Callable[[Reg, Reg], Reg] | None = None
    """Where `multiply` sums in the 16-bit halves of each lane, this adds them to an accumulator."""
    spare_registers: int = 1
    """Those that it needs besides the accumulators and one step of the rhs."""
    instructions: float = 1
    """About how many a vector of accumulators takes at each step."""
    matrix_instruction: str | None = None
    """If whole matrices are multiplied at once, this does it, and `multiply` only says what it means."""
    by_lane: bool = False
    """Whether `multiply` can take its lhs from one lane of a register. Each row of a tile then has one."""
    by_pairs: bool = False
    """Whether `multiply` takes two rows and two columns, and accumulates their 2 × 2 sums."""

    def suits(self, target: CpuTarget) -> bool:
        return self.isa in (None, target.isa.name) and target.has(*self.needs)

    @property
    def holds_rows(self) -> bool:
        """Whether a vector of each row stays in a register, while the rhs passes through two.

        That leaves none in which to unpack codes, so they come from scratch memory as signed bytes.
        """
        return self.by_lane or self.by_pairs

    @property
    def takes_codes(self) -> bool:
        """Whether its multiplication serves for rounded activations and the codes of quantised blocks."""
        if self.holds_rows:
            return self.lhs == "int8"
        return self.rhs == "int8" and not (self.may_saturate or self.accepts or self.matrix_instruction)

    def may_unroll(self, target: CpuTarget) -> bool:
        """Where a multiply-add is spelt in plain arithmetic, LLVM interleaves the steps, and spills."""
        return self.isa is not None or (self.lhs.startswith("float") and target.has("fma"))

    def lanes(self, target: CpuTarget) -> int:
        return target.isa.vector_bytes // np.dtype(self.accumulator).itemsize

    def max_vectors(self, target: CpuTarget) -> int:
        """The usual NR, in vectors."""
        return 2 if self.matrix_instruction else target.isa.registers // 8

    def mr(self, target: CpuTarget, vectors: int, more_spares: int = 0) -> int:
        if self.matrix_instruction:
            return 2 * MATRIX_SIDE
        if self.holds_rows:
            rows = min((target.isa.registers - 2 - more_spares) // (vectors + 1), MAX_MR)
            return rows - rows % 2 if self.by_pairs else rows
        free = target.isa.registers - vectors - self.spare_registers - more_spares
        return min(free // vectors, MAX_MR)

    def nr(self, target: CpuTarget, columns: Size, vectors: int, may_widen: bool = False) -> int:
        """A tile of so many vectors does few loads for each multiplication, but another may pad less."""
        lanes, widths = self.lanes(target), [*range(vectors, 0, -1), *([vectors + 1] if may_widen else [])]

        def cost(width: int) -> float:
            padded = -(-columns // (width * lanes)) * width if isinstance(columns, int) else 1
            return padded * (1 + 0.8 / min(width, vectors) ** 2)

        return lanes * min(widths, key=cost)

    def packing_at(self, nr: int) -> Packing:
        dtype, reads_runs = (
            np.dtype(self.packed or self.rhs),
            self.may_saturate or bool(self.matrix_instruction),
        )
        return Packing(dtype, nr, self.kr, microkernel=self.name, needs_dense_lhs=reads_runs)


_BYTES = "uint8", "int8", "int32"
_SIGNED_BYTES = "int8", "int8", "int32"
_NIBBLES = "uint4", "int8", "int32"
_INT16 = "int16", "int16", "int32"
_BFLOAT16 = "bfloat16", "bfloat16", "float32"
_FLOATS = "float32", "float32", "float32"
_HALF_WEIGHTS = "float32", "float16", "float32"
_WIDE_TYPES = "float32", "float64", "int32", "int64", "uint32", "uint64"

_PAIRS: dict[str, Any] = {"kr": 4, "spare_registers": 3, "instructions": 3}
_SMALL_PAIRS: dict[str, Any] = {**_PAIRS, "accepts": x86.pairs_cannot_saturate}
_CHECKED_PAIRS: dict[str, Any] = {**_PAIRS, "may_saturate": True}
_IN_HALVES: dict[str, Any] = {"kr": 4, "add_halves": x86.add_halves, "instructions": 2}
_TWO_STEPS: dict[str, Any] = {"kr": 2, "spare_registers": 2, "instructions": 2}
_AMX: dict[str, Any] = {"isa": "avx512", "instructions": 1 / 8}
_AMX_BYTES: dict[str, Any] = {**_AMX, "needs": ("amx-tile", "amx-int8"), "matrix_instruction": "tdpbusd"}
_AMX_BF16: dict[str, Any] = {**_AMX, "needs": ("amx-tile", "amx-bf16"), "matrix_instruction": "tdpbf16ps"}
_BY_LANE: dict[str, Any] = {"isa": "neon", "by_lane": True}
_BY_PAIRS: dict[str, Any] = {"isa": "neon", "by_pairs": True, "accepts": arm.fills_halves}

MICROKERNELS = (
    Microkernel("amx-int8", *_BYTES, generic.dot_bytes, kr=4, **_AMX_BYTES),
    Microkernel("avx512-vnni", *_BYTES, x86.vpdpbusd, kr=4, isa="avx512", needs=("avx512vnni",)),
    Microkernel("avx-vnni", *_BYTES, x86.vpdpbusd, kr=4, isa="avx2", needs=("avxvnni",)),
    Microkernel("avx512-int4", *_NIBBLES, x86.nibbles, isa="avx512", **_IN_HALVES),
    Microkernel("avx2-int4", *_NIBBLES, x86.nibbles, isa="avx2", **_IN_HALVES),
    Microkernel("avx512-small-pairs", *_BYTES, x86.small_pairs, isa="avx512", **_SMALL_PAIRS),
    Microkernel("avx2-small-pairs", *_BYTES, x86.small_pairs, isa="avx2", **_SMALL_PAIRS),
    Microkernel("avx512-checked-pairs", *_BYTES, x86.small_pairs, isa="avx512", **_CHECKED_PAIRS),
    Microkernel("avx2-checked-pairs", *_BYTES, x86.small_pairs, isa="avx2", **_CHECKED_PAIRS),
    Microkernel("avx512-int8", *_BYTES, x86.widened_bytes, kr=4, isa="avx512", instructions=4),
    Microkernel("avx2-int8", *_BYTES, x86.widened_bytes, kr=4, isa="avx2", instructions=4),
    Microkernel("neon-usmmla", *_BYTES, arm.usmmla, kr=8, needs=("i8mm",), **_BY_PAIRS),
    Microkernel("neon-usdot", *_BYTES, arm.usdot, kr=4, needs=("i8mm",), **_BY_LANE),
    Microkernel("neon-smmla", *_SIGNED_BYTES, arm.smmla, kr=8, needs=("i8mm", "dotprod"), **_BY_PAIRS),
    Microkernel("neon-sdot", *_SIGNED_BYTES, arm.sdot, kr=4, needs=("dotprod",), **_BY_LANE),
    Microkernel("int8", *_BYTES, generic.dot_bytes, kr=4, instructions=16),
    Microkernel("avx512-int16", *_INT16, x86.vpmaddwd, isa="avx512", **_TWO_STEPS),
    Microkernel("avx2-int16", *_INT16, x86.vpmaddwd, isa="avx2", **_TWO_STEPS),
    Microkernel("int16", *_INT16, generic.dot_int16, kr=2, instructions=8),
    Microkernel("amx-bf16", *_BFLOAT16, generic.dot_bfloat16, kr=2, **_AMX_BF16),
    Microkernel("avx512-bf16", *_BFLOAT16, x86.vdpbf16ps, kr=2, isa="avx512", needs=("avx512bf16",)),
    Microkernel("neon-bfmmla", *_BFLOAT16, arm.bfmmla, kr=4, needs=("bf16",), **_BY_PAIRS),
    Microkernel("bfloat16", *_BFLOAT16, generic.dot_bfloat16, kr=2),
    Microkernel("f16c", *_HALF_WEIGHTS, generic.multiply_add, needs=("f16c",)),
    Microkernel("neon-float16", *_HALF_WEIGHTS, generic.multiply_add, **_BY_LANE),
    Microkernel("float16", *_HALF_WEIGHTS, generic.multiply_add, packed="float32"),
    Microkernel("neon-float32", *_FLOATS, generic.multiply_add, **_BY_LANE),
    *(Microkernel(name, name, name, name, generic.multiply_add) for name in _WIDE_TYPES),
)
"""The first row that suits the types and the target is taken. The last for any types suits every target,
but for signed activations, which only a target with a row for them is given."""


def find_microkernel(
    target: CpuTarget, lhs: str = "float32", rhs: str = "float32", weights: Array | None = None
) -> Microkernel:
    rows = (row for row in MICROKERNELS if (row.lhs, row.rhs) == (lhs, rhs) and row.suits(target))
    return next(row for row in rows if row.accepts is None or (weights is not None and row.accepts(weights)))


def find_block_microkernel(target: CpuTarget, bits: int) -> Microkernel:
    """For codes of this many bits times rounded activations."""
    codes = ("uint8", "int8", "uint4") if bits <= 4 else ("uint8", "int8")
    rows = (row for row in MICROKERNELS if row.lhs in codes and row.takes_codes)
    return next(row for row in rows if row.suits(target))


def microkernel_of(packing: Packing) -> Microkernel:
    return next(row for row in MICROKERNELS if row.name == packing.microkernel)


def extensions_of(isa: Isa) -> tuple[str, ...]:
    """The features that are worth looking for on a processor that has this ISA."""
    return tuple(dict.fromkeys(need for row in MICROKERNELS if row.isa == isa.name for need in row.needs))


@immutable
class CpuMachine:
    """Answers the planner from the table."""

    target: CpuTarget
    transposes_tiles: ClassVar[bool] = True
    always_packs: ClassVar[bool] = True
    max_padded_channels: ClassVar[int] = 32

    @property
    def max_decode_rows(self) -> int:
        """With more, they fill most of a vector."""
        return self.target.lanes // 2

    @property
    def activation_codes(self) -> DType:
        """Whether quantised activations are signed: as the best row for bytes takes them."""
        rows = (row for row in MICROKERNELS if row.lhs in ("uint8", "int8"))
        return np.dtype(next(row.lhs for row in rows if row.suits(self.target)))

    def banding(self, row_bytes: int, weight_bytes: int) -> Banding | None:
        """Each band reads all the weights. If they outgrow L2, that pays only for far larger rows."""
        resident = self.target.blocking.resident_bytes
        height = max(min(resident // 3, BAND_BYTES // 2) // row_bytes, MIN_BAND_HEIGHT)
        if height * row_bytes > BAND_BYTES * 15 // 16:
            return None
        return Banding(height, 0 if weight_bytes <= resident else 4 * weight_bytes // row_bytes)

    def packing(self, lhs: DType, rhs: DType, columns: Size, weights: Array | None = None) -> Packing:
        row = find_microkernel(self.target, lhs.name, rhs.name, weights)
        # A wider tile may take every register, and leave none for a product that is yet to be added.
        is_fused = lhs == FLOAT32 and self.target.has("fma")
        return row.packing_at(row.nr(self.target, columns, row.max_vectors(self.target), may_widen=is_fused))

    def multiply_cost(self, lhs: DType, rhs: DType) -> float:
        """With float32 as 1."""
        row = find_microkernel(self.target, lhs.name, rhs.name)
        return row.instructions / row.kr

    def checks_bytes(self, weights: Array | None) -> bool:
        """Whether large activations are slower to multiply by these weights, whose last axis is K."""
        return find_microkernel(self.target, "uint8", "int8", weights).may_saturate

    def block_packing(self, blocks: BlockQuantization, columns: Size) -> Packing:
        """Where codes are unpacked in registers, once for all the rows of a tile, it is narrow and tall."""
        if blocks.in_bytes:
            row = find_block_microkernel(self.target, blocks.bits)
        else:
            row = find_microkernel(self.target)
        vectors = row.max_vectors(self.target) if blocks.in_bytes and row.holds_rows else 2
        return Packing(UINT32, row.nr(self.target, columns, vectors), blocks=blocks, microkernel=row.name)
