"""Times a model, and each of its steps."""

import itertools
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphkiln.ir.module import Origin
from graphkiln.planner.ir.plan import Buffer, HostStep, Launch, Plan
from graphkiln.runtime.model import Model, dispatcher_of
from graphkiln.targets.cpu.runtime.executable import CpuExecutable
from graphkiln.targets.cpu.tools.trace import Trace, trace_call
from graphkiln.targets.execution import PlanExecutable
from graphkiln.targets.gpu.runtime.executable import GpuExecutable
from graphkiln.targets.step_times import StepTime

PERCENTILES = {"fastest": 0, "median": 50, "p90": 90, "p95": 95, "p99": 99}
MIN_RUNS, MAX_RUNS = 5, 1000


@dataclass(frozen=True)
class Runs:
    """Whole calls of `Model.run`."""

    seconds: list[float]

    @property
    def rate(self) -> float:
        return len(self.seconds) / sum(self.seconds)

    @property
    def milliseconds(self) -> dict[str, float]:
        return {name: 1000 * float(np.percentile(self.seconds, rank)) for name, rank in PERCENTILES.items()}

    def __str__(self) -> str:
        times = ", ".join(f"{name} {ms:.3f} ms" for name, ms in self.milliseconds.items())
        return f"{len(self.seconds)} runs, {self.rate:.1f} a second\n{times}"


@dataclass(frozen=True)
class Group:
    """One step, or several that are counted together. A branch that was not taken has no time and no rate."""

    steps: list[StepTime]
    whole: float
    """The seconds of all the model's steps."""

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    @property
    def share(self) -> float:
        return self.seconds and self.seconds / self.whole

    @property
    def gflop_per_s(self) -> float:
        return self.seconds and sum(step.flops for step in self.steps) / self.seconds / 1e9

    @property
    def gb_per_s(self) -> float:
        return self.seconds and sum(step.bytes for step in self.steps) / self.seconds / 1e9

    @property
    def rate(self) -> str:
        """That of the arithmetic, unless there is less than one operation for each byte."""
        flops, traffic = self.gflop_per_s, self.gb_per_s
        return f"{flops:.1f} GFLOP/s" if flops > traffic else f"{traffic:.1f} GB/s"


@dataclass(frozen=True)
class Profile:
    runs: Runs
    steps: list[StepTime]
    """Each has its median time. Within a loop, time and work cover all the trips."""
    plan: Plan
    traced: Trace | None
    """Only the CPU has threads to watch."""
    arena_bytes: int
    arena_ranges: dict[Buffer, range]

    @property
    def timed(self) -> list[Launch | HostStep]:
        """The steps of the plan that `steps` describes."""
        return [step for step in self.plan.steps if isinstance(step, Launch | HostStep)]

    @property
    def trace(self) -> Trace:
        assert self.traced is not None
        return self.traced

    def grouped(self, key: Callable[[StepTime], Hashable]) -> list[Group]:
        """The slowest first."""
        members: dict[Hashable, list[StepTime]] = {}
        for step in self.steps:
            members.setdefault(key(step), []).append(step)
        whole = sum(step.seconds for step in self.steps)
        return sorted((Group(steps, whole) for steps in members.values()), key=lambda group: -group.seconds)

    @property
    def kinds(self) -> list[Group]:
        return self.grouped(lambda step: step.kind)

    @property
    def singles(self) -> list[Group]:
        """In the order in which they run."""
        whole = sum(step.seconds for step in self.steps)
        return [Group([step], whole) for step in self.steps]


def time_runs(model: Model, feeds: Mapping[str, Any], count: int | None) -> Runs:
    """By default, a second's worth."""

    def once() -> float:
        start = time.perf_counter()
        model.run(feeds)
        return time.perf_counter() - start

    once()  # The first run also starts the threads and touches the arena.
    count = count or min(max(int(1 / once()), MIN_RUNS), MAX_RUNS)
    return Runs([once() for _ in range(count)])


def profile_model(model: Model, feeds: Mapping[str, Any], count: int | None) -> Profile:
    runs = time_runs(model, feeds, count)
    variant, arrays, sizes = dispatcher_of(model).bind(feeds)
    executable = variant.executable
    assert isinstance(executable, PlanExecutable)
    profiles = [executable.profile(arrays, sizes) for _ in runs.seconds]
    if isinstance(executable, CpuExecutable):
        trace = trace_call(executable, arrays, sizes)
        ranges = trace.arena_ranges
    else:
        assert isinstance(executable, GpuExecutable)
        trace, ranges = None, executable.arena_ranges(arrays, sizes)
    all_trips = trace.trips if trace else itertools.repeat(1)  # A GPU's profile has counted them.
    steps = [_typical(times, trips) for times, trips in zip(zip(*profiles), all_trips)]
    return Profile(runs, steps, executable.plan, trace, model.stats.arena_bytes, ranges)


def _typical(times: Sequence[StepTime], trips: int) -> StepTime:
    return replace(times[0].repeated(trips), seconds=statistics.median(each.seconds for each in times))


def name_nodes(origins: Sequence[Origin], most: int) -> str:
    names = ", ".join(f"{origin.op_type} {origin.name}" for origin in origins[:most])
    return names + (f" and {len(origins) - most} more" if origins[most:] else "")
