"""What compiling leaves, apart from the block of weights. It is plain data, which runs without Triton."""

from graphkiln.ir.immutable import immutable, unique
from graphkiln.planner.ir.kernels import Kernel
from graphkiln.planner.ir.plan import Buffer, Plan
from graphkiln.targets.gpu.schedule import TileSchedule
from graphkiln.targets.gpu.source import TritonSource


@unique
class Candidate:
    """One way to run a kernel."""

    code: TritonSource
    schedule: TileSchedule | None
    entry: str
    threads: int
    shared_bytes: int
    code_object: Buffer
    """The cubin or hsaco. It lies among the weights, so a saved file holds its very bytes."""


@immutable
class GpuBinary:
    arch: str
    plan: Plan
    candidates: dict[Kernel, list[Candidate]]
    """Of those that share a schedule, the fastest comes first."""
    offsets: dict[Buffer, int]
    """Where each constant and packed buffer lies among the weights."""
    extents: dict[Buffer, tuple[int, int]]
    tunes: bool
    """Whether schedules are chosen by timing them, and not by their estimates."""
