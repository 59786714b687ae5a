"""A module compiled for this processor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.ir.module import Module, Origin
from graphkiln.ir.printer import describe
from graphkiln.ir.size import evaluate
from graphkiln.ir.types import INT64, Array
from graphkiln.planner import make_plan
from graphkiln.planner.plan import HostStep, Launch, Tensor
from graphkiln.targets.cpu.isa import chosen_isa
from graphkiln.targets.cpu.jit import Library
from graphkiln.targets.cpu.kernels import emit
from graphkiln.targets.cpu.memory import address_of, allocate, pack
from graphkiln.targets.cpu.player import Fixed, player
from graphkiln.targets.cpu.pool import MOST_THREADS
from graphkiln.targets.cpu.run import Run
from graphkiln.targets.cpu.tape import Tape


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
    def __init__(
        self,
        module: Module,
        threads: int,
        donations: Mapping[int, int],
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        isa = chosen_isa()
        self.plan = plan = make_plan(module, isa, donations)
        launches = [step for step in plan.steps if isinstance(step, Launch)]
        self.native_steps = len(launches)
        self.host_steps = sum(isinstance(step, HostStep) for step in plan.steps)
        self.arena_bytes = 0

        codes = {kernel: emit(kernel, isa) for kernel in dict.fromkeys(step.kernel for step in launches)}
        self._library = Library([code.function for code in codes.values()], isa, progress)
        self._tape = tape = Tape(plan, codes)
        self._words = np.array(tape.words, INT64)
        self._packed = pack([buffer for buffer in tape.addresses if buffer.kind == "packed"])
        self._player, self._threads = player(), min(threads, MOST_THREADS)
        for kernel, register in tape.kernels.items():
            tape.initial[register] = self._library[codes[kernel].function]
        for buffer, register in tape.addresses.items():
            if buffer.contents is not None:
                tape.initial[register] = address_of(self._packed.get(buffer, buffer.contents))
        tape.initial[Fixed.TAPE] = address_of(self._words)
        tape.initial[Fixed.POOL], tape.initial[Fixed.THREADS] = self._player.pool.address, self._threads

        self._outputs = [(n, *tensor) for n, tensor in enumerate(plan.outputs) if tensor[0].kind == "output"]
        self._handed_over = {plan.outputs[n][0] for n in donations} | {b for _, b, _ in self._outputs}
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
            run, shapes = Run(self.plan, self._tape), []
        if run.sizes is not sizes:
            run.bind(sizes)
            shapes = [run.shape_of(type_.shape) for _, _, type_ in self._outputs]
        return run, shapes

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
    size = sum(max(evaluate(buffer.bytes, run.value_of), 0) for buffer in step.buffers)
    if isinstance(step, HostStep):
        return StepTime("host", describe(step.instruction.op), seconds, 0, size, step.instruction.origins)
    kernel = step.kernel
    extents = " x ".join(map(str, run.shape_of(tuple(loop.extent for loop in kernel.loops))))
    return StepTime(kernel.kind, extents, seconds, evaluate(kernel.flops, run.value_of), size, step.origins)
