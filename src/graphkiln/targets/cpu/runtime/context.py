"""An execution context: the registers and memory of one call. It also answers the VM at each exit."""

import ctypes
import math
import time
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import starmap
from typing import NamedTuple

import numpy as np

from graphkiln.errors import Error, InputError
from graphkiln.ir.module import Op
from graphkiln.ir.size import Shape, Symbol, evaluate
from graphkiln.ir.types import Array, BoxType, DType
from graphkiln.ops.interpreter import apply, execute, specialize
from graphkiln.planner.ir.plan import Buffer, HostStep, Launch, ReadSizes, Require, Reserve, Tensor
from graphkiln.system.memory import UNCHECKED_BYTES, require_memory
from graphkiln.targets.cpu.runtime.binary import CpuBinary
from graphkiln.targets.cpu.runtime.bytecode import FAULT_REGISTERS, INSTRUCTION_WORDS, SCRATCH_BYTES, Reserved
from graphkiln.targets.cpu.runtime.workers import VirtualMachine
from graphkiln.targets.execution import (
    check_sizes,
    for_kernels,
    grown_capacity,
    handed_over,
    overflow_error,
    owned,
)
from graphkiln.targets.memory import address_of, aligned_bytes, allocate, copy_from, view_at


class _Routine(NamedTuple):
    """A small host step that has run before, with the sizes that it will have again."""

    op: Op
    operands: list[Callable[[], Array]]


class CpuContext:
    """It is kept for a later call, which then finds its memory ready. One that raised must not be."""

    def __init__(
        self, binary: CpuBinary, weights: Array, vm: VirtualMachine, donated: Collection[int]
    ) -> None:
        self._plan, self._bytecode, self._interpret = binary.plan, binary.bytecode, vm.interpret
        self._target = binary.target
        self._weights, self._offsets = weights, binary.offsets
        self.registers = (ctypes.c_int64 * len(self._bytecode.initial))(*self._bytecode.initial)
        self.registers[Reserved.POOL] = vm.pool.address
        for buffer, register in self._bytecode.addresses.items():
            if buffer in self._offsets:
                self.registers[register] = address_of(weights) + self._offsets[buffer]
        self.arena_bytes = 0
        self.held_bytes = 0
        self.last_needed = 0.0
        """When a call last used a good part of what it holds."""
        self._grown_bytes = 0
        self._memory: dict[int, Array] = {}
        self._provide(Reserved.SCRATCH, SCRATCH_BYTES)

        outputs = [buffer for buffer, _ in self._plan.outputs]
        self._handed_over = handed_over(self._plan, donated)
        positions = {
            buffer: n for n, buffer in enumerate(self._bytecode.arrays) if buffer in self._handed_over
        }
        self._returned = [positions[b] for b in outputs] if positions.keys() >= set(outputs) else None
        """Where the outputs are among a call's arrays, if they all are."""
        self._sizes: Mapping[str, int] | None = None
        self._to_allocate: list[tuple[int, tuple[int, ...], DType]] = []
        """The number, shape and type of each output whose shape is known before the run starts."""
        self._output_bytes = 0
        self._arrays: dict[Buffer, Array] = {}
        """This call's inputs and outputs, and the results of its host steps."""
        self._routines: dict[HostStep, _Routine] = {}

    def call(
        self, inputs: Sequence[Array], sizes: Mapping[str, int], into: Sequence[Array | None]
    ) -> list[Array]:
        """For a small model this is most of the time, so the usual case calls as little as it can."""
        if sizes is not self._sizes:
            self._bind(sizes)
        if self._output_bytes > UNCHECKED_BYTES:
            self._require_outputs(into)
        results, registers = [], self.registers
        for number, shape, dtype in self._to_allocate:
            array = into[number]
            if array is None or array.shape != shape or array.dtype != dtype:
                array = allocate(shape, dtype)
            results.append(array)
        arrays = [*inputs, *results]
        for register, array in zip(self._bytecode.arrays.values(), arrays):
            registers[register] = id(array)
        position = self._interpret(registers, 0)
        if self._bytecode.exits.get(position) == "end":
            if len(results) == len(into):
                return results
            if self._returned is not None:
                return list(map(arrays.__getitem__, self._returned))
        self._arrays.update(zip(self._bytecode.arrays, arrays))
        self._finish(position)
        results = [self._result(tensor) for tensor in self._plan.outputs]
        self._arrays.clear()
        return results

    def take_demand(self) -> int:
        """The bytes that the last call is known to have used: its arena, and the blocks that it enlarged."""
        grown, self._grown_bytes = self._grown_bytes, 0
        return int(self.registers[self._bytecode.arena_top] - self.registers[Reserved.ARENA]) + grown

    def value_of(self, symbol: Symbol) -> int:
        assert self._sizes is not None
        return (
            self._sizes[symbol.name]
            if symbol.kind == "input"
            else self.registers[self._bytecode.symbols[symbol.name]]
        )

    def shape_of(self, shape: Shape) -> tuple[int, ...]:
        return tuple(evaluate(size, self.value_of) for size in shape)

    def _bind(self, sizes: Mapping[str, int]) -> None:
        self._set_symbols(sizes)
        self._to_allocate = [
            (number, tuple(evaluate(size, lambda s: sizes[s.name]) for size in type_.shape), buffer.dtype)
            for number, (buffer, type_) in enumerate(self._plan.outputs)
            if buffer.kind == "output"
        ]
        self._output_bytes = sum(math.prod(shape) * dtype.itemsize for _, shape, dtype in self._to_allocate)
        self._sizes = sizes
        self._routines.clear()

    def _require_outputs(self, into: Sequence[Array | None]) -> None:
        require_memory(sum(math.prod(s) * t.itemsize for n, s, t in self._to_allocate if into[n] is None))

    def _set_symbols(self, sizes: Mapping[str, int]) -> None:
        for name, value in sizes.items():
            if name in self._bytecode.symbols:
                self.registers[self._bytecode.symbols[name]] = value

    def _finish(self, position: int) -> None:
        """Answer the VM, which has just returned this position, until it comes to the end."""
        exits = self._bytecode.exits
        while (exit_ := exits.get(position)) != "end":
            if isinstance(exit_, HostStep):
                started = time.perf_counter_ns()
                self._host_step(exit_)
                self.registers[self._bytecode.timers[exit_]] += time.perf_counter_ns() - started
                position += INSTRUCTION_WORDS
                if isinstance(following := exits.get(position), HostStep) or following == "end":
                    continue  # The VM would only stop again.
            elif position < 0:
                position = ~position
            elif exit_ == "arena":
                position = self._grow_arena(position)
            else:
                self._answer(exit_)
                position += INSTRUCTION_WORDS
            position = self._interpret(self.registers, position)

    def _result(self, tensor: Tensor) -> Array:
        buffer = tensor[0]
        array = self._arrays.get(buffer)
        if array is not None and (buffer in self._handed_over or isinstance(tensor[1], BoxType)):
            return array
        return owned(self._fetch(buffer, self.shape_of(tensor[1].shape)))

    def _fetch(self, buffer: Buffer, shape: tuple[int, ...]) -> Array:
        """The array that a buffer is, or else a copy of what it holds."""
        array = self._arrays.get(buffer, buffer.contents)
        if buffer in self._offsets:
            return np.ndarray(shape, buffer.dtype, self._weights, self._offsets[buffer])
        if array is None:
            return copy_from(self.registers[self._bytecode.addresses[buffer]], shape, buffer.dtype)
        return array.reshape(shape)

    def _provide(self, register: int, count: int) -> Array:
        self._memory.pop(register, None)
        if count > UNCHECKED_BYTES:
            require_memory(count + self._output_bytes)  # The outputs may be untouched yet, and so look free.
        self._memory[register] = memory = aligned_bytes(count)
        self.registers[register] = address_of(memory)
        self.held_bytes = sum(each.size for each in self._memory.values())
        return memory

    def _grow_arena(self, position: int) -> int:
        """Returns where to go on."""
        needed = self.registers[self._bytecode.arena_top] - self.registers[Reserved.ARENA]
        self.registers[Reserved.ARENA_END] = address_of(self._provide(Reserved.ARENA, needed)) + needed
        self.arena_bytes = needed
        self._routines.clear()
        return 0

    def _reserve(self, buffer: Buffer, count: int) -> None:
        block = self._bytecode.blocks[self._plan.blocks[buffer]]
        old = self._memory.get(block.address, aligned_bytes(0))
        self.registers[block.capacity] = capacity = grown_capacity(old.size, count)
        self._grown_bytes += capacity
        self._provide(block.address, capacity)[: old.size] = old

    def _answer(self, step: object) -> None:
        match step:
            case Reserve(buffer=buffer, count=count):
                self._reserve(buffer, evaluate(count, self.value_of) * buffer.dtype.itemsize)
            case Launch():
                raise InputError(step.complaint(*(self.registers[n] for n in FAULT_REGISTERS)))
            case ReadSizes() | Require():
                check_sizes(step, self.value_of)
                raise AssertionError(f"the VM stopped at {step}, which holds")
            case _:
                raise overflow_error()

    def _host_step(self, step: HostStep) -> None:
        """For a row or two, working out the sizes would take several times as long as the step itself."""
        if routine := self._routines.get(step):
            try:
                results = apply(routine.op, [fetch() for fetch in routine.operands])
            except Error as error:
                raise type(error)(step.instruction.blame(error)) from None
        else:
            results = self._host_step_with_new_sizes(step)
        for buffer, result in zip(step.results, results):
            self._arrays[buffer] = result = for_kernels(result)
            self.registers[self._bytecode.addresses[buffer]] = address_of(result)

    def _host_step_with_new_sizes(self, step: HostStep) -> Sequence[Array]:
        assert self._sizes is not None
        sizes = {name: self.registers[register] for name, register in self._bytecode.symbols.items()}
        sizes |= self._sizes
        operands = [(buffer, self.shape_of(type_.shape)) for buffer, type_ in step.args]
        results = execute(step.instruction, [*starmap(self._fetch, operands)], sizes)
        self._set_symbols(sizes)
        if step.has_fixed_sizes and sum(x.nbytes for x in results) <= UNCHECKED_BYTES:
            op = specialize(step.instruction, sizes)
            self._routines[step] = _Routine(op, [self._fetcher(op, *operand) for operand in operands])
        return results

    def _fetcher(self, op: Op, buffer: Buffer, shape: tuple[int, ...]) -> Callable[[], Array]:
        """The quickest way to an operand in later calls. An op that only looks at it needs no copy."""
        arrays = self._arrays
        if buffer.kind == "input" and arrays[buffer].shape == shape:
            return partial(arrays.__getitem__, buffer)
        if buffer.kind == "arena" and op.only_looks:
            return view_at(self.registers[self._bytecode.addresses[buffer]], shape, buffer.dtype).view
        return partial(CpuContext._fetch, weakref.proxy(self), buffer, shape)  # A cycle would hold the arena.
