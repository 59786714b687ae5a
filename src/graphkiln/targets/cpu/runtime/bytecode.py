"""The form in which a plan is run.

Bytecode is a list of int64 words. An instruction is an opcode and three operands, which name registers unless
the table says otherwise. Registers hold sizes, addresses and constants alike.

| opcode                   | meaning                                                                     |
|--------------------------|-----------------------------------------------------------------------------|
| ADD, MUL, DIV, MIN, MAX  | `a = b <opcode> c`. It stops if the result overflows                          |
| LOAD                     | `a` = the int64 at the address `b + c`                                      |
| LOAD_BYTE                | the same for one byte                                                       |
| JUMP_IF                  | go to the word number `a` if `b <= c`                                       |
| STOP_IF                  | stop if `b < c`                                                             |
| LAUNCH                   | run a kernel, and add the nanoseconds that it took to `a`. The words from   |
|                          | number `b` name its address, units and work, and then its operands. Those   |
|                          | from number `c` name the address and the size of the weights that come next |

To stop is to return to Python with the number of the instruction's first word. The VM also returns, with
the complement of the next one's number, when it has run for a while, so that Python can see Ctrl-C. A long
launch is done in time slices for that reason, and is its own next instruction until the last.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, TypeAlias

from graphkiln.planner.ir.plan import Buffer, HostStep, Launch, Step

INSTRUCTION_WORDS = 4

KERNEL_BYTES = BAND_BYTES = 1 << 20
SCRATCH_BYTES = KERNEL_BYTES + BAND_BYTES
"""Each thread has this much to itself: for one kernel, and for what passes between those of a band."""

FAULT_REGISTERS = range(3)
"""The first kernel that meets a bad index leaves here its check's number plus 1, the index and the length."""


class Opcode(IntEnum):
    ADD, MUL, DIV, MIN, MAX, LOAD, LOAD_BYTE, JUMP_IF, STOP_IF, LAUNCH = range(10)


class Reserved(IntEnum):
    """The registers that mean the same in all bytecode."""

    BYTECODE, POOL, THREADS, SCRATCH, ARENA, ARENA_END = range(len(FAULT_REGISTERS), len(FAULT_REGISTERS) + 6)
    UNITS_DONE = ARENA_END + 1
    """How far a long launch has come."""


@dataclass(frozen=True)
class GrowableBlock:
    """The registers of a block that growable buffers share."""

    address: int
    capacity: int


Exit: TypeAlias = Step | Literal["arena", "end"]


@dataclass(frozen=True)
class Bytecode:
    words: list[int]
    initial: list[int]
    """What each register holds at first."""
    exits: dict[int, Exit]
    """Why the VM stops at each word. Where none is listed, a size has overflowed."""

    # The rest says which register holds what.
    kernels: list[int]
    symbols: dict[str, int]
    addresses: dict[Buffer, int]
    arrays: dict[Buffer, int]
    """For each call's own buffers, the register that is given the NumPy array itself."""
    blocks: dict[int, GrowableBlock]
    timers: dict[Launch | HostStep, int]
    arena_top: int
