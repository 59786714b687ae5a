"""What one call needs to itself: registers and memory. It also answers the player whenever that stops."""

import ctypes
import time
from collections.abc import Mapping, Sequence

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.size import Shape, Symbol, evaluate
from graphkiln.ir.types import Array
from graphkiln.ops.control import range_complaint
from graphkiln.ops.indexing import index_complaint
from graphkiln.ops.interpreter import execute
from graphkiln.planner.plan import Buffer, HostStep, Launch, ReadSizes, Require, Reserve, Tensor
from graphkiln.targets.cpu.image import Image
from graphkiln.targets.cpu.memory import SCRATCH_BYTES, address_of, aligned_bytes, copy_from
from graphkiln.targets.cpu.tape import FAULT_REGISTERS, INSTRUCTION_WORDS, Fixed
from graphkiln.targets.cpu.threads import Player


class Run:
    """It is kept for a later call, which then finds its memory ready."""

    def __init__(self, image: Image, weights: Array, player: Player) -> None:
        self._plan, self._tape, self._play = image.plan, image.tape, player.play
        self._weights, self._offsets = weights, image.offsets
        self.registers = (ctypes.c_int64 * len(self._tape.initial))(*self._tape.initial)
        self.registers[Fixed.POOL] = player.pool.address
        for buffer, register in self._tape.addresses.items():
            if buffer in self._offsets:
                self.registers[register] = address_of(weights) + self._offsets[buffer]
        self.sizes: Mapping[str, int] | None = None
        self.arena_bytes = 0
        self.arrays: dict[Buffer, Array] = {}
        """This call's inputs and outputs, and the results of its host steps."""
        self._memory: dict[int, Array] = {}
        self._provide(Fixed.SCRATCH, SCRATCH_BYTES)

    def value_of(self, symbol: Symbol) -> int:
        assert self.sizes is not None
        return (
            self.sizes[symbol.name]
            if symbol.kind == "input"
            else self.registers[self._tape.symbols[symbol.name]]
        )

    def shape_of(self, shape: Shape) -> tuple[int, ...]:
        return tuple(evaluate(size, self.value_of) for size in shape)

    def bind(self, sizes: Mapping[str, int]) -> None:
        self.sizes = sizes
        self._set_symbols(sizes)

    def _set_symbols(self, sizes: Mapping[str, int]) -> None:
        for name, value in sizes.items():
            if name in self._tape.symbols:
                self.registers[self._tape.symbols[name]] = value

    def play(self) -> None:
        for buffer, register in self._tape.arrays.items():
            self.registers[register] = id(self.arrays[buffer])
        position = 0
        while True:
            position = self._play(self.registers, position)
            if position < 0:
                position = ~position
            elif (reason := self._tape.reasons.get(position)) == "end":
                return
            elif reason == "arena":
                self._grow_arena()
                position = 0
            else:
                self._answer(reason)
                position += INSTRUCTION_WORDS

    def fetch(self, tensor: Tensor) -> Array:
        """The array that a buffer is, or else a copy of what it holds."""
        buffer, type_ = tensor
        shape, array = self.shape_of(type_.shape), self.arrays.get(buffer, buffer.contents)
        if buffer in self._offsets:
            return np.ndarray(shape, buffer.dtype, self._weights, self._offsets[buffer])
        if array is None:
            return copy_from(self.registers[self._tape.addresses[buffer]], shape, buffer.dtype)
        return array.reshape(shape)

    def _provide(self, register: int, count: int) -> Array:
        self._memory[register] = memory = aligned_bytes(count)
        self.registers[register] = address_of(memory)
        return memory

    def _grow_arena(self) -> None:
        needed = self.registers[self._tape.arena_top] - self.registers[Fixed.ARENA]
        self.registers[Fixed.ARENA_END] = address_of(self._provide(Fixed.ARENA, needed)) + needed
        self.arena_bytes = needed

    def _answer(self, step: object) -> None:
        match step:
            case Reserve(buffer=buffer, count=count):
                block = self._tape.blocks[self._plan.blocks[buffer]]
                old = self._memory.get(block.address, aligned_bytes(0))
                capacity = max(evaluate(count, self.value_of) * buffer.dtype.itemsize, 2 * old.size)
                self._provide(block.address, capacity)[: old.size] = old
                self.registers[block.capacity] = capacity
            case HostStep():
                started = time.perf_counter_ns()
                self._host_step(step)
                self.registers[self._tape.timers[step]] += time.perf_counter_ns() - started
            case Launch(checks=checks):
                check, index, length = (self.registers[n] for n in FAULT_REGISTERS)
                self.registers[FAULT_REGISTERS[0]] = 0
                raise InputError(checks[check - 1].blame(index_complaint(index, length)))
            case ReadSizes(symbols=symbols, instruction=instruction):
                symbol = next(s for s in symbols if not s.low <= self.value_of(s) <= s.high)
                raise InputError(instruction.blame(range_complaint(self.value_of(symbol), symbol)))
            case Require(condition=condition, complaint=complaint):
                raise InputError(condition.explain(complaint, self.value_of))
            case _:
                raise InputError("with these feeds, a size is too large for 64 bits")

    def _host_step(self, step: HostStep) -> None:
        assert self.sizes is not None
        sizes = {name: self.registers[register] for name, register in self._tape.symbols.items()}
        sizes |= self.sizes
        results: Sequence[Array] = execute(step.instruction, [self.fetch(arg) for arg in step.args], sizes)
        self._set_symbols(sizes)
        for buffer, result in zip(step.results, results):
            self.arrays[buffer] = np.require(result, requirements=["C", "A"])
            self.registers[self._tape.addresses[buffer]] = address_of(self.arrays[buffer])
