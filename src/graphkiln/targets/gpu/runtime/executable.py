"""A binary, ready to run. It asks for the GPU at its first call, so it can be saved without one."""

import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from graphkiln.errors import UnsupportedError
from graphkiln.ir.types import Array
from graphkiln.planner.ir.plan import Buffer, HostStep, Launch, Step
from graphkiln.targets.execution import PlanExecutable
from graphkiln.targets.gpu.runtime.binary import GpuBinary
from graphkiln.targets.gpu.runtime.context import GpuContext
from graphkiln.targets.gpu.runtime.device import Device, open_device
from graphkiln.targets.gpu.runtime.drivers import is_interpreted
from graphkiln.targets.gpu.runtime.resident import Resident, SharedWeights
from graphkiln.targets.step_times import StepTime, step_time


class GpuExecutable(PlanExecutable):
    """Callers that overlap get a context each, and share the code and the weights."""

    def __init__(
        self, binary: GpuBinary, weights: Array, donated: Collection[int], ordinal: int, shared: SharedWeights
    ) -> None:
        super().__init__(binary.plan)
        self._binary, self._weights, self._donated = binary, weights, donated
        self._ordinal, self._shared = ordinal, shared
        self._loading = threading.Lock()
        self._resident: Resident | None = None
        self._idle: list[GpuContext] = []
        self.arena_bytes = 0

    def run(self, inputs: Sequence[Any], sizes: Mapping[str, int], into: Sequence[Array | None]) -> list[Any]:
        with self._context() as context:
            return context.call(inputs, sizes, into)

    def profile(self, inputs: Sequence[Any], sizes: Mapping[str, int]) -> list[StepTime]:
        """Work and traffic cover all the trips of a loop."""
        steps = [step for step in self.plan.steps if isinstance(step, Launch | HostStep)]
        seconds: dict[Step, list[float]] = {step: [] for step in steps}
        with self._context() as context:
            context.call(inputs, sizes, [None] * len(self.plan.outputs), seconds)
            return [step_time(s, sum(seconds[s]), context.value_of).repeated(len(seconds[s])) for s in steps]

    def arena_ranges(self, inputs: Sequence[Any], sizes: Mapping[str, int]) -> dict[Buffer, range]:
        """Run once, and say which bytes of the arena each buffer took."""
        with self._context() as context:
            context.call(inputs, sizes, [None] * len(self.plan.outputs))
            return context.arena_ranges()

    @contextmanager
    def _context(self) -> Iterator[GpuContext]:
        device = open_device(self._ordinal)
        with device.entered():
            try:
                context = self._idle.pop()
            except IndexError:
                context = GpuContext(device, self._loaded(device), self._donated)
            try:
                yield context
            finally:
                self.arena_bytes = max(self.arena_bytes, context.arena_bytes)
                self._idle.append(context)

    def _loaded(self, device: Device) -> Resident:
        if device.driver.arch != self._binary.arch and not is_interpreted():
            raise UnsupportedError(
                f"the model was compiled for {self._binary.arch}, "
                f"but {device.driver.name} is {device.driver.arch}"
            )
        with self._loading:
            self._resident = self._resident or self._shared.load(device, self._binary, self._weights)
        return self._resident
