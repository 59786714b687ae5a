"""A kernel as source and as machine code. Both are plain data, which needs no Triton."""

from graphkiln.ir.immutable import immutable
from graphkiln.ir.size import Size

MAX_THREADS = 2**32 - 1
"""In one launch. This is AMD's limit, and within it NVIDIA's limit on programs holds too."""
MAX_PROGRAMS = MAX_THREADS // 32
SCRATCH_BYTES = 16 << 20
"""Where programs that share a sum leave their parts. All the launches of a call use it in turn."""
SCRATCH_COUNTERS = 4096
"""The scratch memory starts with so many int32, which are zero between launches."""


@immutable
class TritonSource:
    """A Triton function. Programs are numbered along one axis, and every pointer is aligned to 16 bytes.

    Its arguments are `kernel.symbols` as int64, a pointer for each of `slots`, a pointer to the scratch
    memory, and a pointer to three int64, which start as zeros. The first fault leaves its check plus one, its
    index and its length there.
    """

    name: str
    source: str
    parameters: tuple[str, ...]
    """Their types, as Triton spells them."""
    slots: tuple[int, ...]
    """Those of the launch's slots that the kernel touches."""
    programs: Size
    warps: int
    stages: int
    may_start_early: bool
    """Whether it waits by itself for the launch before it."""
    uses_scratch: bool
    assumptions: tuple[Size, ...]
    """It is right only where none of these is negative."""


@immutable
class CodeObject:
    """Triton gives the function two more parameters, for memory of its own. These kernels use none."""

    name: str
    contents: bytes
    """A cubin or an hsaco."""
    threads: int
    shared_bytes: int
    stack_bytes: int
    """For each thread. Registers that spill go here."""
