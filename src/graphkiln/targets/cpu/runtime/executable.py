"""An image that has been loaded into this process."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np

from graphkiln.ir.types import INT64, Array
from graphkiln.planner.ir.plan import HostStep, Launch
from graphkiln.targets.cpu.llvm.object_code import Library
from graphkiln.targets.cpu.runtime.binary import Image
from graphkiln.targets.cpu.runtime.bytecode import Fixed
from graphkiln.targets.cpu.runtime.context import Run
from graphkiln.targets.cpu.runtime.workers import MOST_THREADS, shared_player
from graphkiln.targets.cpu.tools.guard_pages import GuardedRun
from graphkiln.targets.memory import address_of
from graphkiln.targets.steps import StepTime, step_time

AnyRun = TypeVar("AnyRun", bound=Run)


class CpuExecutable:
    def __init__(self, image: Image, weights: Array, threads: int, donated: Collection[int]) -> None:
        """`donated` numbers the outputs that may be an input, overwritten."""
        self.plan = plan = image.plan
        self.native_steps = sum(isinstance(step, Launch) for step in plan.steps)
        self.host_steps = sum(isinstance(step, HostStep) for step in plan.steps)

        self._image, self._weights, self._donated = image, weights, donated
        self._library, self._words = Library(image.kernels), np.array(image.tape.words, INT64)
        self._player, self._threads = shared_player(image.player), min(threads, MOST_THREADS)
        self._idle: list[Run] = []
        self.arena_bytes = 0

    def run(
        self, inputs: Sequence[Array], sizes: Mapping[str, int], into: Sequence[Array | None]
    ) -> list[Array]:
        run = self._take()
        results = run.call(inputs, sizes, into)
        self._idle.append(run)  # One that was stopped midway is dropped, whatever state it is in.
        if run.arena_bytes > self.arena_bytes:
            self.arena_bytes = run.arena_bytes
        return results

    def profile(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[StepTime]:
        """Run once, and say how long each step took."""
        run, timers = self._take(), self._image.tape.timers
        for register in timers.values():
            run.registers[register] = 0
        run.call(inputs, sizes, [None] * len(self.plan.outputs))
        times = [step_time(step, run.registers[timer] / 1e9, run.value_of) for step, timer in timers.items()]
        self._idle.append(run)
        self.arena_bytes = max(self.arena_bytes, run.arena_bytes)
        return times

    def _take(self) -> Run:
        """A run that no other caller has."""
        if self._player.pool.threads < self._threads:  # After a fork, this is so again.
            self._player.add_threads(self._threads)
        try:
            return self._idle.pop()
        except IndexError:
            return self.new_run(GuardedRun if os.environ.get("GRAPHKILN_GUARD") else Run)

    def new_run(self, kind: type[AnyRun]) -> AnyRun:
        run = kind(self._image, self._weights, self._player, self._donated)
        for register, address in zip(self._image.tape.kernels, self._library.addresses):
            run.registers[register] = address
        run.registers[Fixed.TAPE], run.registers[Fixed.THREADS] = address_of(self._words), self._threads
        return run
