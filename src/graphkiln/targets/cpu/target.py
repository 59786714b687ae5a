"""The processor that code is generated for, as a value. Nothing below `host.py` asks what machine this is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Isa:
    """A family of vector instructions. All that differs between the families' kernels follows from this."""

    name: str
    architecture: str | None
    """As a triple begins. None suits any."""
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
    Isa("generic", "x86_64", "x86-64", (), vector_bytes=16, registers=16),
    Isa("generic", None, "generic", (), vector_bytes=16, registers=16),
)
"""The fastest first."""


def isas_for(triple: str) -> dict[str, Isa]:
    found: dict[str, Isa] = {}
    for isa in ISAS:
        if isa.architecture in (triple.partition("-")[0], None):
            found.setdefault(isa.name, isa)
    return found


@dataclass(frozen=True)
class CpuTarget:
    triple: str
    isa: Isa
    extensions: tuple[str, ...] = ()
    """Features beyond those of the ISA, which microkernels may use."""
    l2_bytes: int = 1 << 20
    """The L2 cache of one core that GEMMs are blocked for. It is a choice, not a reading of the machine."""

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
    def converts_halves(self) -> bool:
        return self.has("f16c")

    @property
    def lanes(self) -> int:
        """Of float32."""
        return self.isa.vector_bytes // 4
