"""Generates the check that a processor can run a target's kernels. The check itself runs on any."""

from functools import reduce
from operator import or_

from graphkiln.system.x86_features import CPUID, EAX, ECX, PLACES, XCR0, saved_state
from graphkiln.targets.cpu.llvm.function import Function, spelt_bytes
from graphkiln.targets.cpu.llvm.values import I64, U32, Reg
from graphkiln.targets.cpu.runtime.os_calls import has_arm_feature
from graphkiln.targets.cpu.target import CpuTarget

# llvmlite has an assembler only for the host, so these two are given as machine code.
_STUBS = {"void @cpuid(ptr, ptr, ptr, ptr)": CPUID, "i32 @xcr0()": XCR0}


def stubs(target: CpuTarget) -> str:
    """As LLVM assembly, what `is_supported` calls."""
    return "\n".join(
        f"define {head} naked nounwind prologue {spelt_bytes(code)} {{ unreachable }}"
        for head, code in (_STUBS.items() if target.is_x86 else ())
    )


def needed_features(target: CpuTarget) -> tuple[str, ...]:
    return *target.isa.features, *target.extensions


def is_supported(target: CpuTarget) -> Function:
    fn = Function("is_supported", [], I64)

    def require(holds: Reg) -> None:
        with fn.when(~holds):
            fn.finish(0)

    def cpuid(leaf: int, subleaf: int, register: int) -> Reg:
        registers = fn.array(U32, 4)
        registers[EAX], registers[ECX] = fn.constant(leaf, U32), fn.constant(subleaf, U32)
        fn.run("cpuid", *[registers] * 4)
        return registers[register]

    if not target.is_x86:
        for feature in target.extensions:
            require(has_arm_feature(fn, feature, target))
    elif features := needed_features(target):
        require(cpuid(0, 0, EAX) >= 7)
        for feature in "osxsave", "avx", *features:
            leaf, subleaf, register, bit = PLACES[feature]
            require((cpuid(leaf, subleaf, register) & (1 << bit)).ne(0))
        state = reduce(or_, map(saved_state, features))
        require((fn.call("xcr0", U32) & state).eq(state))
    fn.finish(1)
    return fn
