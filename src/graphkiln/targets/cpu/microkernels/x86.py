"""Multiply-accumulates for x86. Each lane of an operand holds KR elements."""

from graphkiln.targets.cpu.llvm.values import I16, U16, U32, Reg


def vpdpbusd(unsigned: Reg, signed: Reg, accumulator: Reg) -> Reg:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * accumulator.lanes}"
    return accumulator.fn.call(name, accumulator.type, accumulator, unsigned, signed)


def vpmaddwd(unsigned: Reg, signed: Reg, accumulator: Reg) -> Reg:
    """The instruction that multiplies pairs of bytes saturates, so they are widened to 16 bits first."""
    name = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}[accumulator.lanes]
    lhs, rhs = unsigned.regrouped(U16), signed.regrouped(I16)
    even, odd = (lhs & 255, (rhs << 8) >> 8), (lhs >> 8, rhs >> 8)
    for pair in even, odd:
        accumulator += accumulator.fn.call(name, accumulator.type, *pair)
    return accumulator


def vdpbf16ps(lhs: Reg, rhs: Reg, accumulator: Reg) -> Reg:
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    return accumulator.fn.call(name, accumulator.type, accumulator, lhs.bitcast(U32), rhs.bitcast(U32))
