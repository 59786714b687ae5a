"""What an x86-64 processor can do, by its own report."""

import ctypes
from functools import cache

from graphkiln.system.code_pages import CodePages

EAX, EBX, ECX, EDX = range(4)
_BITS = {
    (1, 0, ECX): {"fma": 12, "movbe": 22, "osxsave": 27, "avx": 28, "f16c": 29},
    (7, 0, EBX): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17}
    | {"avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, ECX): {"avx512vnni": 11},
    (7, 0, EDX): {"amx-bf16": 22, "amx-tile": 24, "amx-int8": 25},
    (7, 1, EAX): {"avxvnni": 4, "avx512bf16": 5},
    (0x8000_0001, 0, ECX): {"lzcnt": 5},
}
PLACES = {feature: (*place, bit) for place, bits in _BITS.items() for feature, bit in bits.items()}
"""The leaf, subleaf, register and bit at which CPUID tells of each feature."""
_SAVED_STATE = {"amx": 0x60000, "avx512": 0xE6, "avx": 0x06, "fma": 0x06, "f16c": 0x06}

CPUID = bytes.fromhex(
    "53  49 89 c8"  # push rbx; mov r8, rcx
    "41 8b 00  41 8b 48 08"  # mov eax, [r8]; mov ecx, [r8 + 8]
    "0f a2"  # cpuid
    "41 89 00  41 89 58 04  41 89 48 08  41 89 50 0c"  # mov [r8], eax; and so on for ebx, ecx and edx
    "5b  c3"  # pop rbx; ret
)
"""A function that runs CPUID on four registers in memory. It takes their address four times over, since
`rcx` holds the first argument on Windows and the fourth elsewhere."""
XCR0 = bytes.fromhex("31 c9  0f 01 d0  c3")  # xor ecx, ecx; xgetbv; ret
"""A function that returns which registers the system saves. Without "osxsave" it traps."""


def saved_state(feature: str) -> int:
    """The bits of XCR0 that it needs."""
    return next((bits for start, bits in _SAVED_STATE.items() if feature.startswith(start)), 0)


def reported() -> frozenset[str]:
    """Those of `PLACES` that both the processor and the system support, as LLVM spells them."""
    present = {name for name, (*leaf, register, bit) in PLACES.items() if _ask(*leaf)[register] >> bit & 1}
    state = _read_xcr0() if "osxsave" in present else 0
    return frozenset(name for name in present - {"osxsave"} if not saved_state(name) & ~state)


def signature() -> str:
    """The vendor, and the family and model without the stepping."""
    _, ebx, ecx, edx = _ask(0, 0)
    vendor = b"".join(part.to_bytes(4, "little") for part in (ebx, edx, ecx)).decode("latin-1")
    return f"{vendor} {_ask(1, 0)[EAX] >> 4:x}"


@cache  # In a virtual machine, each CPUID is a trap.
def _ask(leaf: int, subleaf: int) -> tuple[int, ...]:
    """Past the last leaf of a range, Intel's processors repeat another's answer, so that one is not asked."""
    first = leaf & 0x8000_0000
    if leaf != first and leaf > _ask(first, 0)[EAX]:
        return 0, 0, 0, 0
    registers = (ctypes.c_uint32 * 4)(leaf, 0, subleaf, 0)
    stubs = _stubs()
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(stubs.address)(*[registers] * 4)
    return tuple(registers)


def _read_xcr0() -> int:
    stubs = _stubs()
    return int(ctypes.CFUNCTYPE(ctypes.c_uint32)(stubs.address + len(CPUID))())


@cache
def _stubs() -> CodePages:
    pages = CodePages(len(CPUID + XCR0))
    pages.contents[:] = CPUID + XCR0
    pages.seal()
    return pages
