"""Watches one run closely: what each thread did and when, and where each buffer lay.

The VM and the pool know nothing of this. A traced run has the address of a timing wrapper in place of each
kernel's, so other runs pay nothing for it.
"""

import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphkiln.ir.immutable import immutable
from graphkiln.ir.size import evaluate
from graphkiln.ir.types import INT64, Array
from graphkiln.planner.ir.plan import Buffer, HostStep, Launch
from graphkiln.targets.cpu.llvm.function import Function
from graphkiln.targets.cpu.llvm.object_code import compile_functions
from graphkiln.targets.cpu.llvm.values import I64, PTR
from graphkiln.targets.cpu.runtime.bytecode import Block, Reserved
from graphkiln.targets.cpu.runtime.context import CpuContext
from graphkiln.targets.cpu.runtime.executable import CpuExecutable
from graphkiln.targets.cpu.runtime.loader import Library
from graphkiln.targets.cpu.runtime.os_calls import now, thread_id
from graphkiln.targets.cpu.target import CpuTarget
from graphkiln.targets.memory import address_of

MAX_SPANS = 200_000
KERNEL_WORD = -3
"""Where a launch names the register of its kernel, counting from its operands."""


class Span(NamedTuple):
    """One thread's time in one step. A thread may take several shares of the same launch."""

    start: int
    """In nanoseconds since the call began."""
    end: int
    thread: int
    """The caller is 0."""
    step: int
    units: int


@immutable
class Trace:
    steps: list[Launch | HostStep]
    trips: list[int]
    """How often each step ran."""
    spans: list[Span]
    is_complete: bool
    """Whether there was room for all the spans. The earliest are kept."""
    nanoseconds: int
    arena_ranges: dict[Buffer, range]
    """The bytes of the arena that each buffer took. Growable blocks count as lying above the arena."""


def trace_call(executable: CpuExecutable, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Trace:
    """The executable must have run before, so that its threads are there."""
    return executable.new_context(_TracedContext).trace(inputs, sizes)


def _timing_wrapper(target: CpuTarget) -> Function:
    """Stands in for any kernel. The tool's register leads to three words, and the usual registers."""
    fn = Function("stopwatch", [PTR, PTR, I64, I64, PTR])
    registers, operands = (parameter.pointing_at(I64) for parameter in fn.parameters[:2])
    begin, end = fn.parameters[2:4]
    filled, log, trips, usual = (registers[Reserved.TOOL].pointing_at(I64) + n for n in range(4))
    start = now(fn, target)
    fn.run(usual[operands[KERNEL_WORD]].bitcast(PTR), *fn.parameters)
    word = (operands.address.bitcast(I64) - registers[Reserved.BYTECODE]) // 8 + KERNEL_WORD
    span = start, now(fn, target), thread_id(fn, target), word, end - begin
    with fn.when(begin.eq(0)):
        trips.value.pointing_at(I64)[word] += 1
    row = filled.atomic_add(1)
    with fn.when(row < MAX_SPANS):
        for column, field in enumerate(span):
            log.value.pointing_at(I64)[row * len(span) + column] = field
    return fn


class _TracedContext(CpuContext):
    _on_host: list[tuple[int, int, HostStep]]

    def trace(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Trace:
        bytecode, target = self._bytecode, self._loaded.binary.target
        wrapper = Library(compile_functions([_timing_wrapper(target)], target))
        log, launches = np.empty((MAX_SPANS, len(Span._fields)), INT64), np.empty(len(bytecode.words), INT64)
        table = np.array([0, address_of(log), address_of(launches), *self.registers], INT64)
        self.registers[Reserved.TOOL] = address_of(table)
        for register in bytecode.kernels:
            self.registers[register] = wrapper.addresses[0]
        for _ in range(2):  # The first call touches the memory and wakes the threads.
            launches[:], table[0], self._on_host = 0, 0, []
            origin = time.perf_counter_ns()
            self.call(inputs, sizes, [None] * len(self._plan.outputs))
            duration = time.perf_counter_ns() - origin

        numbers = {step: number for number, step in enumerate(bytecode.timers)}
        words = {
            int(bytecode.words[at + 2]): numbers[step]
            for at, step in bytecode.exits.items()
            if isinstance(step, Launch)
        }
        trips = Counter(numbers[step] for *_, step in self._on_host)
        trips.update({number: int(launches[word]) for word, number in words.items()})
        rows = log[: table[0]].tolist()
        numbered = {threading.get_ident(): 0}
        spans = [
            Span(start - origin, end - origin, numbered.setdefault(thread, len(numbered)), words[word], units)
            for start, end, thread, word, units in rows
        ]
        spans += [Span(start - origin, end - origin, 0, numbers[s], 1) for start, end, s in self._on_host]
        return Trace(
            list(numbers),
            [trips[number] for number in numbers.values()],
            sorted(spans)[:MAX_SPANS],
            int(table[0]) + len(self._on_host) <= MAX_SPANS,
            duration,
            self._arena_ranges(),
        )

    def _host_step(self, step: HostStep) -> None:
        start = time.perf_counter_ns()
        super()._host_step(step)
        self._on_host.append((start, time.perf_counter_ns(), step))

    def _arena_ranges(self) -> dict[Buffer, range]:
        bytecode, registers = self._bytecode, self.registers
        starts = {b: registers[bytecode.addresses[b]] - registers[Reserved.ARENA] for b in self._plan.arena}
        sizes = {b: max(evaluate(b.bytes, self.value_of), 0) for b in (*starts, *self._plan.blocks)}
        top = self.arena_bytes
        for number, block in bytecode.blocks.items():
            for buffer in (b for b, used in self._plan.blocks.items() if used == number):
                starts[buffer], sizes[buffer] = top, min(sizes[buffer], registers[block + Block.CAPACITY])
            top += registers[block + Block.CAPACITY]
        return {buffer: range(start, start + sizes[buffer]) for buffer, start in starts.items()}
