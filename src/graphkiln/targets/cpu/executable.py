"""An image that has been loaded into this process."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.ir.module import Origin
from graphkiln.ir.printer import describe
from graphkiln.ir.size import evaluate
from graphkiln.ir.types import INT64, Array
from graphkiln.planner.plan import HostStep, Launch, Tensor
from graphkiln.targets.cpu.image import Image
from graphkiln.targets.cpu.jit import Library
from graphkiln.targets.cpu.memory import address_of, allocate
from graphkiln.targets.cpu.run import Run
from graphkiln.targets.cpu.tape import Fixed
from graphkiln.targets.cpu.threads import MOST_THREADS, shared_player


@dataclass(frozen=True)
class StepTime:
    """One kernel or host step of a run. Within a loop, `seconds` covers all trips and the rest the last."""

    kind: str
    detail: str
    seconds: float
    flops: int
    bytes: int
    origins: tuple[Origin, ...]


class CpuExecutable:
    def __init__(self, image: Image, weights: Array, threads: int, donated: Collection[int]) -> None:
        """`donated` numbers the outputs that may be an input, overwritten."""
        self.plan = plan = image.plan
        self.native_steps = sum(isinstance(step, Launch) for step in plan.steps)
        self.host_steps = sum(isinstance(step, HostStep) for step in plan.steps)
        self.arena_bytes = 0

        self._image, self._tape, self._weights = image, image.tape, weights
        self._library, self._words = Library(image.kernels), np.array(image.tape.words, INT64)
        self._player, self._threads = shared_player(image.player), min(threads, MOST_THREADS)
        self._outputs = [(n, *tensor) for n, tensor in enumerate(plan.outputs) if tensor[0].kind == "output"]
        self._handed_over = {plan.outputs[n][0] for n in donated} | {b for _, b, _ in self._outputs}
        self._idle: list[tuple[Run, list[tuple[int, ...]]]] = []

    def run(
        self, inputs: Sequence[Array], sizes: Mapping[str, int], into: Sequence[Array | None]
    ) -> list[Array]:
        run, shapes = self._take(sizes)
        try:
            self._play(run, shapes, inputs, into)
            return [self._result(run, tensor) for tensor in self.plan.outputs]
        finally:
            run.arrays = {}
            self._idle.append((run, shapes))

    def _take(self, sizes: Mapping[str, int]) -> tuple[Run, list[tuple[int, ...]]]:
        """A run that no other caller has, and the shapes of the outputs that are known before it starts."""
        try:
            run, shapes = self._idle.pop()
        except IndexError:
            run, shapes = self._new_run(), []
        if run.sizes is not sizes:
            run.bind(sizes)
            shapes = [run.shape_of(type_.shape) for _, _, type_ in self._outputs]
        return run, shapes

    def _new_run(self) -> Run:
        run = Run(self._image, self._weights, self._player)
        for register, address in zip(self._tape.kernels, self._library.addresses):
            run.registers[register] = address
        run.registers[Fixed.TAPE], run.registers[Fixed.THREADS] = address_of(self._words), self._threads
        return run

    def _play(
        self,
        run: Run,
        shapes: Sequence[tuple[int, ...]],
        inputs: Sequence[Array],
        into: Sequence[Array | None],
    ) -> None:
        run.arrays = dict(zip(self.plan.inputs, inputs))
        for (number, buffer, _), shape in zip(self._outputs, shapes):
            array = into[number]
            if array is None or array.shape != shape or array.dtype != buffer.dtype:
                array = allocate(shape, buffer.dtype)
            run.arrays[buffer] = array
        self._player.ensure_threads(self._threads)
        run.play()
        self.arena_bytes = max(self.arena_bytes, run.arena_bytes)

    def _result(self, run: Run, tensor: Tensor) -> Array:
        buffer = tensor[0]
        if buffer in self._handed_over and buffer in run.arrays:
            return run.arrays[buffer]
        array = run.fetch(tensor)
        return array if array.flags.owndata else array.copy()

    def profile(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[StepTime]:
        """Run once, and say how long each step took."""
        run, shapes = self._take(sizes)
        for register in self._tape.timers.values():
            run.registers[register] = 0
        self._play(run, shapes, inputs, [None] * len(self.plan.outputs))
        times = [_step_time(run, step, run.registers[n] / 1e9) for step, n in self._tape.timers.items()]
        run.arrays = {}
        self._idle.append((run, shapes))
        return times


def _step_time(run: Run, step: Launch | HostStep, seconds: float) -> StepTime:
    if isinstance(step, HostStep):
        size = sum(max(evaluate(buffer.bytes, run.value_of), 0) for buffer in step.buffers)
        return StepTime("host", describe(step.instruction.op), seconds, 0, size, step.instruction.origins)
    kernel, size = step.kernel, max(evaluate(step.traffic, run.value_of), 0)
    extents = " x ".join(map(str, run.shape_of(tuple(loop.extent for loop in kernel.loops))))
    return StepTime(kernel.kind, extents, seconds, evaluate(kernel.flops, run.value_of), size, step.origins)
