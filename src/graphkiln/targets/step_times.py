"""What a profile says of each step of a plan."""

from collections.abc import Callable
from dataclasses import replace

from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Origin
from graphkiln.ir.printer import describe
from graphkiln.ir.size import Symbol, evaluate
from graphkiln.planner.ir.plan import HostStep, Launch


@immutable
class StepTime:
    """One kernel or host step of a run. Within a loop, `seconds` covers all trips and the rest the last."""

    kind: str
    detail: str
    seconds: float
    flops: int
    bytes: int
    origins: tuple[Origin, ...]

    def repeated(self, trips: int) -> "StepTime":
        return replace(self, flops=trips * self.flops, bytes=trips * self.bytes)


def step_time(step: Launch | HostStep, seconds: float, value_of: Callable[[Symbol], int]) -> StepTime:
    if isinstance(step, HostStep):
        size = sum(max(evaluate(buffer.bytes, value_of), 0) for buffer in step.buffers)
        return StepTime("host", describe(step.instruction.op), seconds, 0, size, step.instruction.origins)
    kernel, size = step.kernel, max(evaluate(step.traffic, value_of), 0)
    extents = " x ".join(str(evaluate(loop.extent, value_of)) for loop in kernel.loops)
    return StepTime(kernel.kind, extents, seconds, evaluate(kernel.flops, value_of), size, step.origins)
