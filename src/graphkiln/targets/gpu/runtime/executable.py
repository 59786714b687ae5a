"""A binary, ready to run. It asks for the GPU at its first call, so it can be saved without one."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from graphkiln.errors import UnsupportedError
from graphkiln.ir.types import Array
from graphkiln.planner.ir.plan import HostStep, Launch, Step
from graphkiln.targets.execution import PlanExecutable
from graphkiln.targets.gpu.runtime.binary import GpuBinary
from graphkiln.targets.gpu.runtime.context import GpuContext
from graphkiln.targets.gpu.runtime.device import open_device
from graphkiln.targets.gpu.runtime.drivers import is_interpreted
from graphkiln.targets.step_times import StepTime, step_time


class GpuExecutable(PlanExecutable):
    def __init__(self, binary: GpuBinary, weights: Array, donated: Collection[int]) -> None:
        super().__init__(binary.plan)
        self._binary, self._weights, self._donated = binary, weights, donated
        self._context: GpuContext | None = None

    @property
    def arena_bytes(self) -> int:
        return self._context.arena_bytes if self._context else 0

    def run(self, inputs: Sequence[Any], sizes: Mapping[str, int], into: Sequence[Array | None]) -> list[Any]:
        with open_device().turn():
            return self._loaded().call(inputs, sizes, into)

    def profile(self, inputs: Sequence[Any], sizes: Mapping[str, int]) -> list[StepTime]:
        """Work and traffic cover all the trips of a loop."""
        steps = [step for step in self.plan.steps if isinstance(step, Launch | HostStep)]
        seconds: dict[Step, list[float]] = {step: [] for step in steps}
        with open_device().turn():
            run = self._loaded()
            run.call(inputs, sizes, [None] * len(self.plan.outputs), seconds)
            return [step_time(s, sum(seconds[s]), run.value_of).repeated(len(seconds[s])) for s in steps]

    def _loaded(self) -> GpuContext:
        if self._context is None:
            device = open_device()
            if device.driver.arch != self._binary.arch and not is_interpreted():
                raise UnsupportedError(
                    f"the model was compiled for {self._binary.arch}, "
                    f"but {device.driver.name} is {device.driver.arch}"
                )
            self._context = GpuContext(device, self._binary, self._weights, self._donated)
        return self._context
