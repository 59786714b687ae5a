"""The native loop that plays a tape, so that Python has no part in a run.

A tape is a list of int64 words. An instruction is a verb and three operands, which name registers unless the
table says otherwise. Registers hold sizes, addresses and constants alike.

| verb                     | meaning                                                                     |
|--------------------------|-----------------------------------------------------------------------------|
| ADD, MUL, DIV, MIN, MAX  | `a = b <verb> c`. It stops if the result overflows                          |
| LOAD                     | `a` = the int64 at the address `b + c`                                      |
| LOAD_BYTE                | the same for one byte                                                       |
| JUMP_IF                  | go to the word number `a` if `b <= c`                                       |
| STOP_IF                  | stop if `b < c`                                                             |
| LAUNCH                   | run a kernel, and add the nanoseconds that it took to `a`. The words from   |
|                          | number `b` name its address, units and work, and then its operands          |

To stop is to return to Python with the number of the instruction's first word. The player also returns, with
the complement of the next one's number, when it has run for a while, so that Python can see Ctrl-C.
"""

import ctypes
from enum import IntEnum
from functools import cache

from graphkiln.targets.cpu import pool
from graphkiln.targets.cpu.arithmetic import apply, floor_quotient
from graphkiln.targets.cpu.frame import FAULT_REGISTERS
from graphkiln.targets.cpu.function import Function
from graphkiln.targets.cpu.isa import ISAS
from graphkiln.targets.cpu.jit import Library
from graphkiln.targets.cpu.registers import I64, PTR, U8, Type

INSTRUCTION_WORDS = 4
SLICE_NANOSECONDS = 100_000_000


class Verb(IntEnum):
    ADD, MUL, DIV, MIN, MAX, LOAD, LOAD_BYTE, JUMP_IF, STOP_IF, LAUNCH = range(10)


class Fixed(IntEnum):
    """The registers that mean the same on every tape."""

    TAPE, POOL, THREADS, SCRATCH, ARENA, ARENA_END = range(len(FAULT_REGISTERS), len(FAULT_REGISTERS) + 6)


def _play() -> Function:
    fn = Function("play", [PTR, I64], I64)
    registers, position = fn.parameters[0].pointing_at(I64), fn.variable(fn.parameters[1])
    tape = registers[Fixed.TAPE].pointing_at(I64)
    started = pool.now(fn)
    clock = fn.variable(started)
    with fn.repeat():
        here = position.value
        verb, a, b, c = (tape[here + n] for n in range(INSTRUCTION_WORDS))
        position.value = here + INSTRUCTION_WORDS
        for case in fn.switch(verb, list(Verb)):
            if case == Verb.LAUNCH:
                kernel, units, work = (registers[tape[b + n]] for n in range(3))
                with fn.when(units > 0):
                    threads = registers[Fixed.POOL].pointing_at(I64), registers[Fixed.THREADS]
                    scratch = registers[Fixed.SCRATCH].bits_as(PTR)
                    pool.launch(
                        *threads, kernel.bits_as(PTR), registers, tape + (b + 3), units, work, scratch
                    )
                before, clock.value = clock.value, pool.now(fn)
                registers[a] += clock.value - before
                with fn.when(registers[FAULT_REGISTERS[0]].ne(0)):
                    fn.finish(here)
                continue
            left, right = registers[b], registers[c]
            match case:
                case Verb.ADD | Verb.MUL:
                    exact = apply(case.name.lower(), *(x.to(Type("int", 128)) for x in (left, right)))
                    with fn.when(exact.to(I64).to(exact.type).ne(exact)):
                        fn.finish(here)
                    registers[a] = exact.to(I64)
                case Verb.DIV:
                    registers[a] = floor_quotient(left, right)
                case Verb.MIN | Verb.MAX:
                    registers[a] = apply(case.name.lower(), left, right)
                case Verb.LOAD | Verb.LOAD_BYTE:
                    registers[a] = (left + right).pointing_at(I64 if case == Verb.LOAD else U8).load().to(I64)
                case Verb.JUMP_IF:
                    position.value = (left <= right).select(a, position.value)
                    clock.value = pool.now(fn)
                case Verb.STOP_IF:
                    with fn.when(left < right):
                        fn.finish(here)
        with fn.when(clock.value - started > SLICE_NANOSECONDS):
            fn.finish(~position.value)
    return fn


class Player:
    def __init__(self) -> None:
        play = _play()
        self._library = Library([play, pool.worker()], ISAS[-1])
        self.play = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(self._library[play])
        """Takes the address of the registers and the word to start at. It releases the GIL."""
        self.pool = pool.Pool()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # Workers run this code until the very end.

    def ensure_threads(self, threads: int) -> None:
        if threads > self.pool.threads:
            self.pool.grow(threads, self._library[pool.worker()])


@cache
def player() -> Player:
    return Player()
