"""What any target that compiles a plan needs to know about its steps."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from graphkiln.ir.module import Origin
from graphkiln.ir.printer import describe
from graphkiln.ir.size import Binary, Size, Symbol, bounds, evaluate, product, symbols_of, terms_of
from graphkiln.planner.body import walk
from graphkiln.planner.kernels import Kernel
from graphkiln.planner.plan import HostStep, Launch, Plan, ReadSizes


def detach(plan: Plan) -> None:
    """Through its operands, one instruction would keep most of the module alive, with all its constants."""
    for step in plan.steps:
        if isinstance(step, Launch):
            step.checks = tuple(instruction.detached() for instruction in step.checks)
        elif isinstance(step, HostStep | ReadSizes):
            step.instruction = step.instruction.detached()


def may_overflow(kernel: Kernel) -> list[Size]:
    """A kernel's own arithmetic wraps. So these sizes are worked out, and checked, before a launch."""

    def parts(size: Size) -> Iterator[Size]:
        """Those that are the same for every element."""
        if _is_fixed(size):
            yield size
            return
        for monomial, coefficient in terms_of(size).items():
            yield coefficient * product(filter(_is_fixed, monomial))
            for atom in monomial:
                if isinstance(atom, Binary) and not _is_fixed(atom):
                    yield from (*parts(atom.left), *parts(atom.right))

    found = (part for node in walk(*kernel.roots) for size in node.sizes for part in parts(size))
    return [size for size in dict.fromkeys(found) if max(map(abs, bounds(size))) >= 2**63]


def _is_fixed(size: Size) -> bool:
    return all(symbol.kind != "index" for symbol in symbols_of(size))


@dataclass(frozen=True)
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
