"""What compiling leaves, apart from the block of weights. It is plain data, which runs without Triton."""

from dataclasses import dataclass

from graphkiln.planner.ir.kernels import Kernel
from graphkiln.planner.ir.plan import Buffer, Plan
from graphkiln.targets.gpu.source import TritonSource


@dataclass(frozen=True, eq=False)
class Candidate:
    """One way to run a kernel. The interpreter needs only its code."""

    code: TritonSource
    entry: str = ""
    threads: int = 1
    shared_bytes: int = 0
    code_object: Buffer | None = None
    """The cubin or hsaco. It lies among the weights, so a saved file holds its very bytes."""


@dataclass(frozen=True)
class GpuBinary:
    arch: str
    plan: Plan
    candidates: dict[Kernel, list[Candidate]]
    """The default comes first. There are others only if tuning was asked for."""
    offsets: dict[Buffer, int]
    """Where each constant and packed buffer lies among the weights."""
    extents: dict[Buffer, tuple[int, int]]
