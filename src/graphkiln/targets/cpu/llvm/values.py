"""Values in generated code. Python's operators on them emit LLVM instructions.

A Python number takes the type of the register beside it, and a scalar beside a vector is repeated in every
lane. No instruction carries a fast-math or no-overflow flag, so nothing here is ever undefined but a
division by zero and a shift by the whole width.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from graphkiln.targets.cpu.llvm.function import Function, Region


class Type(NamedTuple):
    kind: Literal["int", "uint", "float", "ptr"]
    bits: int
    lanes: int = 1

    @cache  # noqa: B019
    def times(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    @property
    def suffix(self) -> str:
        """How the name of an intrinsic spells this type."""
        scalar = "p0" if self.kind == "ptr" else f"{'f' if self.kind == 'float' else 'i'}{self.bits}"
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    @cache  # noqa: B019
    def __str__(self) -> str:
        if self.lanes > 1:
            return f"<{self.lanes} x {self.times(1)}>"
        if self.kind == "float":
            return {16: "half", 32: "float", 64: "double"}[self.bits]
        return "ptr" if self.kind == "ptr" else f"i{self.bits}"

    def spell(self, number: float) -> str:
        """A constant with this number in every lane."""
        if self.lanes > 1:
            return f"splat ({self.times(1)} {self.times(1).spell(number)})"
        if self.kind == "float":
            return "0x" + struct.pack(">d", np.dtype(f"f{self.bits // 8}").type(number)).hex()
        if self.bits == 1:
            return "true" if number else "false"
        half = 1 << (self.bits - 1)
        return "null" if self.kind == "ptr" else str((int(number) + half) % (2 * half) - half)


BIT, U8, U16, U32, U64 = (Type("uint", bits) for bits in (1, 8, 16, 32, 64))
I16, I32, I64 = (Type("int", bits) for bits in (16, 32, 64))
F16, F32, F64 = Type("float", 16), Type("float", 32), Type("float", 64)
PTR = Type("ptr", 64)

RegOrNumber: TypeAlias = "Reg | float"
Int: TypeAlias = "Reg | int"


_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "udiv": 1}
_FOLDS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "icmp slt": operator.lt,
    "icmp sgt": operator.gt,
    "icmp eq": operator.eq,
}
_DIVISIONS = "sdiv", "udiv", "urem"


class Reg:
    def __init__(
        self, fn: Function, type_: Type, name: str, number: float | None = None, region: Region | None = None
    ) -> None:
        self.fn, self.type, self.name = fn, type_, name
        self.number = number
        """What every lane holds, if this is a constant."""
        self.region = region or fn.regions[0]
        """What was computed inside a loop or a branch is gone once that has ended."""

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a register has no value until the code runs")

    @property
    def lanes(self) -> int:
        return self.type.lanes

    @property
    def is_positive_constant(self) -> bool:
        return self.number is not None and 0 < self.number < 2 ** (self.type.bits - 1)

    # ------------------------------------------------------------ arithmetic

    def _binary(self, other: RegOrNumber, signed: str, unsigned: str, floating: str) -> Reg:
        is_matched = isinstance(other, Reg) and other.type == self.type
        left, right = (self, other) if is_matched else self.fn.matched(self, other)
        assert isinstance(right, Reg)
        opcode = signed if left.type.kind == "int" else floating if left.type.kind == "float" else unsigned
        result = BIT.times(left.lanes) if "cmp" in opcode else left.type
        if right.number is not None:
            if right.number == _NEUTRAL.get(opcode):
                return left
            if left.number is not None and left.type == I64 and opcode in _FOLDS:
                number = _FOLDS[opcode](int(left.name), int(right.name))
                return self.fn.constant(int(I64.spell(number)), result)  # Spelling wraps it.
        elif opcode in ("add", "mul") and left.number == _NEUTRAL[opcode] and left.type == right.type:
            return right
        may_trap = opcode in _DIVISIONS and not right.is_positive_constant
        return self.fn.compute(result, f"{opcode} {left}, {right.name}", left, right, may_trap=may_trap)

    def like(self, number: RegOrNumber) -> Reg:
        return self.fn.matched(self, number)[1]

    def __add__(self, other: RegOrNumber) -> Reg:
        return self._binary(other, "add", "add", "fadd")

    def __sub__(self, other: RegOrNumber) -> Reg:
        return self._binary(other, "sub", "sub", "fsub")

    def __mul__(self, other: RegOrNumber) -> Reg:
        return self._binary(other, "mul", "mul", "fmul")

    def __truediv__(self, other: RegOrNumber) -> Reg:
        """Integers round towards zero."""
        return self._binary(other, "sdiv", "udiv", "fdiv")

    def __floordiv__(self, other: Int) -> Reg:
        """For counts and positions, which are not negative."""
        return self._binary(other, "udiv", "udiv", "")

    def __mod__(self, other: Int) -> Reg:
        return self._binary(other, "urem", "urem", "")

    def __and__(self, other: Int) -> Reg:
        return self._binary(other, "and", "and", "")

    def __or__(self, other: Int) -> Reg:
        return self._binary(other, "or", "or", "")

    def __xor__(self, other: Int) -> Reg:
        return self._binary(other, "xor", "xor", "")

    def __lshift__(self, other: Int) -> Reg:
        return self._binary(other, "shl", "shl", "")

    def __rshift__(self, other: Int) -> Reg:
        return self._binary(other, "ashr", "lshr", "")

    def __radd__(self, other: float) -> Reg:
        return self + other

    def __rmul__(self, other: float) -> Reg:
        return self * other

    def __rsub__(self, other: float) -> Reg:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Reg:
        return self.like(other) / self

    def __rfloordiv__(self, other: int) -> Reg:
        return self.like(other) // self

    def __neg__(self) -> Reg:
        return self.fn.compute(self.type, f"fneg {self}", self) if self.type.kind == "float" else 0 - self

    def __invert__(self) -> Reg:
        return self ^ -1

    def __abs__(self) -> Reg:
        return (
            self.fn.intrinsic("fabs", self) if self.type.kind == "float" else (self < 0).select(-self, self)
        )

    def fma(self, factor: RegOrNumber, addend: RegOrNumber) -> Reg:
        """Rounded once where the processor has an instruction for it."""
        if self.type.kind != "float":
            return self * factor + addend
        return self.fn.intrinsic("fmuladd", self, factor, addend)

    # ------------------------------------------------------------ comparisons, all false of NaN but `ne`

    def eq(self, other: RegOrNumber) -> Reg:
        return self._binary(other, "icmp eq", "icmp eq", "fcmp oeq")

    def ne(self, other: RegOrNumber) -> Reg:
        return self._binary(other, "icmp ne", "icmp ne", "fcmp une")

    def __lt__(self, other: RegOrNumber) -> Reg:
        return self._binary(other, "icmp slt", "icmp ult", "fcmp olt")

    def __le__(self, other: RegOrNumber) -> Reg:
        return self._binary(other, "icmp sle", "icmp ule", "fcmp ole")

    def __gt__(self, other: RegOrNumber) -> Reg:
        return self._binary(other, "icmp sgt", "icmp ugt", "fcmp ogt")

    def __ge__(self, other: RegOrNumber) -> Reg:
        return self._binary(other, "icmp sge", "icmp uge", "fcmp oge")

    def select(self, chosen: RegOrNumber, otherwise: RegOrNumber) -> Reg:
        yes, no = self.fn.matched(chosen, otherwise, lanes=self.lanes)
        if self.number is not None:
            return yes if self.number else Reg(self.fn, yes.type, no.name, no.number, no.region)
        return self.fn.compute(yes.type, f"select {self}, {yes}, {no}", self, yes, no)

    def min(self, limit: RegOrNumber) -> Reg:
        """A NaN here stays, and one in `limit` is ignored. That takes one instruction."""
        return (self > limit).select(limit, self)

    def max(self, limit: RegOrNumber) -> Reg:
        return (self < limit).select(limit, self)

    # ------------------------------------------------------------ conversions

    def to(self, scalar: Type) -> Reg:
        """Convert each lane. A float must fit the integer type that it becomes."""
        source, target = self.type, scalar.times(self.lanes)
        if source.kind == target.kind == "float":
            opcode = "fpext" if target.bits > source.bits else "fptrunc"
        elif target.kind == "float":
            opcode = "sitofp" if source.kind == "int" else "uitofp"
        elif source.kind == "float":
            opcode = "fptosi" if target.kind == "int" else "fptoui"
        else:
            opcode = "trunc" if target.bits < source.bits else "sext" if source.kind == "int" else "zext"
        if self.number is not None and source == I64 and target in (U32, U64) and 0 <= self.number < 2**32:
            return self.fn.constant(self.number, target)
        if str(source) == str(target):
            return Reg(self.fn, target, self.name, region=self.region)
        return self.fn.compute(target, f"{opcode} {self} to {target}", self)

    def bitcast(self, scalar: Type) -> Reg:
        target = scalar.times(self.lanes)
        opcode = "inttoptr" if target.kind == "ptr" else "ptrtoint" if self.type.kind == "ptr" else "bitcast"
        return self.fn.compute(target, f"{opcode} {self} to {target}", self)

    def regrouped(self, scalar: Type) -> Reg:
        """The same bits, as lanes of another width."""
        target = scalar.times(self.lanes * self.type.bits // scalar.bits)
        return self.fn.compute(target, f"bitcast {self} to {target}", self)

    def pointing_at(self, element: Type) -> Pointer:
        return Pointer(self if self.type.kind == "ptr" else self.bitcast(PTR), element)

    # ------------------------------------------------------------ lanes

    def splat(self, lanes: int) -> Reg:
        if self.lanes == lanes:
            return self
        if self.number is not None:
            return self.fn.constant(self.number, self.type.times(lanes))
        vector = self.type.times(lanes)
        first = self.fn.compute(vector, f"insertelement {vector} poison, {self}, i32 0", self)
        return self.fn.compute(
            vector, f"shufflevector {first}, {first}, {I32.times(lanes)} zeroinitializer", first
        )

    def shuffle(self, order: Sequence[int], other: Reg | None = None) -> Reg:
        """Choose lanes by number. Those of `other` follow those of this vector."""
        result = self.type.times(len(order))
        if len(order) == 1:
            return self.fn.compute(result, f"extractelement {self}, i32 {order[0]}", self)
        second = self if other is None else other
        return self.fn.compute(
            result, f"shufflevector {self}, {second}, {self.fn.vector(order, I32)}", self, second
        )

    def spaced(self, step: int) -> Reg:
        """The lanes `step` apart, with zeros between them."""
        order = [self.lanes if at % step else at // step for at in range(step * self.lanes)]
        return self.shuffle(order, self.like(0))

    def true_lanes(self) -> Iterator[Reg]:
        """A loop over the lanes in which this holds, from the lowest."""
        word = Type("uint", self.lanes)
        left = self.fn.variable(self.fn.emit(word, f"bitcast {self} to {word}").to(I64))
        with self.fn.repeat() as leave_if:
            leave_if(left.value.eq(0))
            lane = self.fn.call("llvm.cttz.i64", I64, left.value, "i1 true")
            left.value &= left.value - 1
            yield lane

    def any(self) -> Reg:
        if self.lanes == 1:
            return self
        return self.fn.call(f"llvm.vector.reduce.or.{self.type.suffix}", BIT, self)


def concatenate(vectors: Sequence[Reg]) -> Reg:
    """Vectors of one length, end to end."""
    if len(vectors) == 1:
        return vectors[0]
    half = (len(vectors) + 1) // 2
    front, back = concatenate(vectors[:half]), concatenate([*vectors[half:], vectors[-1]][:half])
    return front.shuffle(range(len(vectors) * vectors[0].lanes), back)


def interleaved(vectors: Sequence[Reg]) -> Reg:
    """The first lane of each vector, then the second of each, and so on."""
    lanes = vectors[0].lanes
    return concatenate(vectors).shuffle(
        [lane + n * lanes for lane in range(lanes) for n in range(len(vectors))]
    )


def transposed(rows: Sequence[Reg]) -> list[Reg]:
    """The columns of a square whose side is a power of two. Blocks of 1, 2, 4 and so on change places."""
    rows, lanes = list(rows), len(rows)
    for block in (1 << n for n in range(lanes.bit_length() - 1)):
        low = [lanes + lane - block if lane & block else lane for lane in range(lanes)]
        for n in (n for n in range(lanes) if not n & block):
            upper, lower = rows[n], rows[n + block]
            rows[n], rows[n + block] = (
                upper.shuffle([at + side for at in low], lower) for side in (0, block)
            )
    return rows


class Pointer:
    """The address of an array, or one for each lane. Offsets count elements."""

    def __init__(self, address: Reg, element: Type, constant: bool = False) -> None:
        self.fn, self.address, self.element = address.fn, address, element
        self.constant = constant
        """Whether nothing writes to the array while the function runs, so that loads may be moved."""

    def __add__(self, offset: Int) -> Pointer:
        offset = self.fn.integer(offset)
        if offset.number == 0 and offset.lanes == 1:
            return self
        result, address = PTR.times(max(offset.lanes, self.address.lanes)), self.address
        moved = self.fn.compute(result, f"getelementptr {self.element}, {address}, {offset}", address, offset)
        return Pointer(moved, self.element, self.constant)

    def plus_all(self, offsets: Sequence[Reg]) -> Pointer:
        """Those that only outer loops change are added before the current one, as integers, to hide them.

        LLVM's strength reduction would try every grouping of them, which can double a kernel's compile time.
        """
        fn, base = self.fn, self
        loops = [region.depth for region in fn.regions if region.is_loop]
        outer = range(loops[0], loops[-1]) if loops else range(0)
        if hidden := [offset for offset in offsets if offset.region.depth in outer]:
            address = self.address.bitcast(I64) + fn.sum(hidden) * (self.element.bits // 8)
            base = Pointer(address.bitcast(PTR), self.element, self.constant)
        base += fn.sum(x for x in offsets if x.number is None and x.region.depth not in outer)
        return base + fn.sum(offset for offset in offsets if offset.number is not None)

    def __getitem__(self, offset: Int) -> Reg:
        return (self + offset).load()

    def __setitem__(self, offset: Int, value: RegOrNumber) -> None:
        (self + offset).store(value)

    def cast(self, element: Type) -> Pointer:
        return Pointer(self.address, element, self.constant)

    def or_zeros(self, valid: Reg) -> Pointer:
        """This pointer where `valid` holds, and else one to `ZERO_BYTES` zeros."""
        return Pointer(valid.select(self.address, self.fn.zeros()), self.element, self.constant)

    @property
    def _aligned(self) -> str:
        return f"align {max(self.element.bits // 8, 1)}"

    def _access(self, single: str, scattered: str, vector: Type) -> tuple[str, str]:
        """The name of a masked intrinsic, and this pointer as its argument."""
        address = self.address
        name = f"llvm.masked.{single if address.lanes == 1 else scattered}.{vector.suffix}"
        return f"{name}.{address.type.suffix}", f"{address.type} {self._aligned} {address.name}"

    def load(self, lanes: int = 1, mask: Reg | None = None) -> Reg:
        """Neighbouring elements, or one from each lane's address. Lanes outside the mask give zero."""
        result = self.element.times(max(lanes, self.address.lanes, self.element.lanes))
        if self.address.lanes == 1 and mask is not None and mask.lanes == 1:
            return self.or_zeros(mask).load(lanes)
        if self.address.lanes == 1 and mask is None:
            load = f"load {result}, {self.address}, {self._aligned}"
            if self.constant:
                return self.fn.compute(result, f"{load}, !invariant.load !{{}}", self.address, may_trap=True)
            return self.fn.emit(result, load)
        name, address = self._access("load", "gather", result)
        return self.fn.call(name, result, address, self._mask(mask, result), self.fn.constant(0, result))

    def load_in_order(self, lanes: int) -> Reg:
        """LLVM keeps such loads in their order, and does not merge one with its neighbour."""
        result = self.element.times(lanes)
        return self.fn.emit(result, f"load volatile {result}, {self.address}, {self._aligned}")

    def store(self, value: RegOrNumber, mask: Reg | None = None) -> None:
        value = value if isinstance(value, Reg) else self.fn.constant(value, self.element)
        value = value.splat(max(value.lanes, self.address.lanes))
        if self.address.lanes == 1 and mask is None:
            self.fn.do(f"store {value}, {self.address}, {self._aligned}")
        elif self.address.lanes == 1 and mask is not None and mask.lanes == 1:
            with self.fn.when(mask):
                self.store(value)
        else:
            name, address = self._access("store", "scatter", value.type)
            self.fn.run(name, value, address, self._mask(mask, value.type))

    def load_every(self, step: int, lanes: int, mask: Reg | None) -> Reg:
        if step <= 1:
            return self.load(lanes, mask)
        if mask is None or mask.lanes == 1:  # The last vector is moved back, to end at the last element.
            start, last = self if mask is None else self.or_zeros(mask), (step - 1) * (lanes - 1)
            parts = [(start + at).load(lanes) for at in (*range(0, last, lanes), last)]
            order = (at if at < last else at + -last % lanes for at in range(0, step * lanes, step))
            return concatenate(parts).shuffle([*order])
        wanted = self._mask(mask, BIT.times(lanes)).spaced(step)
        return self.load(wanted.lanes, wanted).shuffle(range(0, step * lanes, step))

    def store_every(self, step: int, value: Reg, mask: Reg | None) -> None:
        if step <= 1:
            self.store(value, mask)
        else:
            self.store(value.spaced(step), self._mask(mask, value.type).spaced(step))

    def _mask(self, mask: Reg | None, vector: Type) -> Reg:
        return (self.fn.constant(True, BIT) if mask is None else mask).splat(vector.lanes)

    def prefetch(self, level: int = 1) -> None:
        """Start to bring this address into L1 or L2. It need not be valid."""
        self.fn.run("llvm.prefetch.p0", self.address, "i32 0", f"i32 {4 - level}", "i32 1")

    @property
    def value(self) -> Reg:
        return self.load()

    @value.setter
    def value(self, value: RegOrNumber) -> None:
        self.store(value.splat(self.element.lanes) if isinstance(value, Reg) else value)

    # ------------------------------------------------------------ shared between threads

    def atomic_load(self) -> Reg:
        return self.fn.emit(self.element, f"load atomic {self.element}, {self.address} seq_cst, align 8")

    def atomic_store(self, value: Int, order: str = "release") -> None:
        """Whoever reads this value also sees all that was written before it."""
        self.fn.do(f"store atomic {self.fn.integer(value)}, {self.address} {order}, align 8")

    def atomic_add(self, amount: Int) -> Reg:
        return self.fn.emit(self.element, f"atomicrmw add {self.address}, {self.fn.integer(amount)} seq_cst")

    def compare_exchange(self, expected: Int, value: Int) -> Reg:
        """Whether the old value was the one expected, and has been replaced."""
        old, new = self.fn.integer(expected), self.fn.integer(value)
        pair = self.fn.emit(BIT, f"cmpxchg {self.address}, {old}, {new} seq_cst seq_cst")
        return self.fn.emit(BIT, f"extractvalue {{i64, i1}} {pair.name}, 1")
