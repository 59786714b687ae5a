"""The processor that code is generated for, as a value. Nothing below `host.py` asks what machine this is."""

from collections.abc import Mapping
from dataclasses import field

from graphkiln.ir.immutable import immutable


@immutable
class Isa:
    """A family of vector instructions. All that differs between the families' kernels follows from this."""

    name: str
    architecture: str | None
    """As `architecture_of` gives it. None suits any."""
    llvm_cpu: str
    features: tuple[str, ...]
    """What a processor needs to run it, as LLVM spells that."""
    vector_bytes: int
    registers: int
    cheap_masks: bool = False
    """Whether a masked load or store costs no more than a plain one."""


_LEVEL_3 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_LEVEL_4 = (*_LEVEL_3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

ISAS = (
    Isa("avx512", "x86_64", "x86-64-v4", _LEVEL_4, vector_bytes=64, registers=32, cheap_masks=True),
    Isa("avx2", "x86_64", "x86-64-v3", _LEVEL_3, vector_bytes=32, registers=16),
    # It has only the instructions of Armv8.0. LLVM schedules "generic" for an in-order core, and then spills.
    Isa("neon", "aarch64", "apple-a7", ("neon",), vector_bytes=16, registers=32),
    Isa("generic", "x86_64", "x86-64", (), vector_bytes=16, registers=16),
    Isa("generic", None, "generic", (), vector_bytes=16, registers=16),
)
"""The fastest first."""


def architecture_of(triple: str) -> str:
    name = triple.partition("-")[0]
    return "aarch64" if name == "arm64" else name  # Apple's name for it.


def isas_for(triple: str) -> dict[str, Isa]:
    found: dict[str, Isa] = {}
    for isa in ISAS:
        if isa.architecture in (architecture_of(triple), None):
            found.setdefault(isa.name, isa)
    return found


SMALL_CACHES = {1: 32 << 10, 2: 512 << 10}
"""They stand in for those that a system does not report. A wrong size costs only speed."""


@immutable
class Blocking:
    """What the schedule of every GEMM follows from. Any values give the same bits."""

    lhs_tile_bytes: int
    """The most that MR × KC of the lhs may take. They are prefetched into L1."""
    panel_bytes: int
    """The most that KC × NR of the weights may take. They stay in cache while MC rows go by."""
    resident_bytes: int
    """Weights of up to this size stay in L2 altogether."""
    mc_tiles: int = 40
    """MC for larger weights, in tiles of MR rows."""
    prefetch_steps: int = 16
    """How far ahead to prefetch weights that only one tile uses."""

    @classmethod
    def for_caches(cls, sizes: Mapping[int, int]) -> "Blocking":
        l1, l2 = (sizes.get(level, SMALL_CACHES[level]) for level in (1, 2))
        return cls(lhs_tile_bytes=l1, panel_bytes=l2 // 4, resident_bytes=l2 * 4 // 7)


@immutable
class CpuTarget:
    triple: str
    isa: Isa
    extensions: tuple[str, ...] = ()
    """Features beyond those of the ISA, which microkernels may use."""
    blocking: Blocking = field(default=Blocking.for_caches(SMALL_CACHES), repr=False, compare=False)
    """Code that was blocked for other caches runs too, so this is no part of a target's identity."""

    def __str__(self) -> str:
        return " ".join([self.triple, self.isa.name, *self.extensions])

    def has(self, *features: str) -> bool:
        return all(feature in self.isa.features or feature in self.extensions for feature in features)

    @property
    def baseline(self) -> "CpuTarget":
        """What every processor of this triple runs."""
        return CpuTarget(self.triple, isas_for(self.triple)["generic"])

    @property
    def is_x86(self) -> bool:
        return self.isa.architecture == "x86_64"

    @property
    def is_arm(self) -> bool:
        return architecture_of(self.triple) == "aarch64"

    @property
    def cache_line(self) -> int:
        """How many bytes one prefetch brings."""
        return 128 if self.is_arm and "-apple-" in self.triple else 64

    @property
    def converts_halves(self) -> bool:
        return self.has("f16c") or self.has("neon")

    @property
    def lanes(self) -> int:
        """Of float32."""
        return self.isa.vector_bytes // 4
