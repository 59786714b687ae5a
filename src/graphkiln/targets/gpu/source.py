"""A kernel as source and as machine code. Both are plain data, which needs no Triton."""

from dataclasses import dataclass

from graphkiln.ir.size import Size


@dataclass(frozen=True)
class TritonSource:
    """A Triton function. Programs are numbered along one axis, and every pointer is aligned to 16 bytes.

    Its arguments are `kernel.symbols` as int64, a pointer for each of `slots`, and a pointer to three int64,
    which start as zeros. The first fault leaves its check plus one, its index and its length there.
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


@dataclass(frozen=True)
class CodeObject:
    """Triton gives the function two more parameters, for scratch memory. These kernels use none."""

    name: str
    contents: bytes
    """A cubin or an hsaco."""
    threads: int
    shared_bytes: int
    stack_bytes: int
    """For each thread. Registers that spill go here."""
