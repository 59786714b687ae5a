"""One description of each instruction set. All that differs between their kernels follows from it."""

import os
import platform
from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

from graphkiln.errors import UnsupportedError
from graphkiln.ir.size import Size
from graphkiln.ir.types import DType

IS_X86 = platform.machine() == "x86_64"

MAX_MR = 8
"""Each row of a product tile keeps a pointer in a general register."""


@dataclass(frozen=True)
class Isa:
    name: str
    llvm_cpu: str
    needs: tuple[str, ...]
    vector_bytes: int
    registers: int
    cheap_masks: bool = False
    """Whether a masked load or store costs no more than a plain one."""
    converts_halves: bool = False
    extras: tuple[str, ...] = ()
    """Instructions for narrow products, which are used if the processor has them."""
    needs_panels = True

    @property
    def lanes(self) -> int:
        return self.vector_bytes // 4

    @property
    def widest_tile(self) -> int:
        """In vectors."""
        return self.registers // 8

    def tile_height(self, vectors: int) -> int:
        """The rows whose sums fit in registers, beside one row of the right side and one left element."""
        return min((self.registers - vectors - 1) // vectors, MAX_MR)

    def panel_width(self, columns: Size, dtype: DType, is_coded: bool = False) -> int:
        """The widest tile does the fewest loads for each product, but a narrower one may waste less.

        Coded weights are unpacked once for all the rows of a tile, so theirs is narrow and tall.
        """
        lanes = self.vector_bytes // max(dtype.itemsize, 4)

        def cost(vectors: int) -> float:
            padded = -(-columns // (vectors * lanes)) * vectors if isinstance(columns, int) else 1
            return padded * (1 + 0.8 / vectors**2)

        return lanes * min(range(self.widest_tile // (1 + is_coded), 0, -1), key=cost)


_LEVEL_3 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_LEVEL_4 = (*_LEVEL_3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_DOTS = ("avx512vnni", "avx512bf16")

ISAS = (
    Isa("avx512", "x86-64-v4", _LEVEL_4, 64, 32, cheap_masks=True, converts_halves=True, extras=_DOTS),
    Isa("avx2", "x86-64-v3", _LEVEL_3, 32, 16, converts_halves=True),
    Isa("generic", "x86-64" if IS_X86 else "generic", (), 16, 16),
)


@cache
def available_isas() -> dict[str, Isa]:
    """Those that this processor can run, the fastest first."""
    features = llvm.get_host_cpu_features()
    return {
        isa.name: replace(isa, extras=tuple(filter(features.get, isa.extras)))
        for isa in ISAS
        if all(map(features.get, isa.needs))
    }


def chosen_isa() -> Isa:
    available = available_isas()
    name = os.environ.get("GRAPHKILN_ISA") or next(iter(available))
    if name not in available:
        raise UnsupportedError(f"GRAPHKILN_ISA is {name!r}, but this processor runs only {list(available)}")
    return available[name]
