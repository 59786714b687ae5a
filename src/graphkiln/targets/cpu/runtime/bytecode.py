"""The form in which a plan is run.

Bytecode is an array of int64 words: a header, instructions, and the tables that those refer to. It holds no
address, and is all that the native runtime knows of a model. An instruction is an opcode and three operands,
which name registers unless the table says otherwise. Registers hold sizes, addresses and constants alike.

| opcode                   | meaning                                                                     |
|--------------------------|-----------------------------------------------------------------------------|
| ADD, MUL, DIV, MIN, MAX  | `a = b <opcode> c`. It stops if the result overflows                          |
| LOAD                     | `a` = the int64 at the address `b + c`                                      |
| LOAD_BYTE                | the same for one byte                                                       |
| JUMP_IF                  | go to the word number `a` if `b <= c`                                       |
| STOP_IF                  | stop if `b < c`. For an error, the word number `a` starts its message       |
| GROW                     | make the block `a` hold `b` bytes, with what it held                        |
| REPLACE                  | if the block `a` is smaller than `b` bytes, replace it and go to word `c`   |
| LAUNCH                   | run a kernel, and add the nanoseconds that it took to `a`. The words from   |
|                          | number `b` name its address, units and work, and then its operands. Those   |
|                          | from number `c` name the address and the size of the weights that come      |
|                          | next, and then give the word number of the message for each of its checks   |

To stop is to return to the caller with the number of the instruction's first word. The VM also returns, with
the complement of the next one's number, when it has run for a while, so that Python can see Ctrl-C. A long
launch is done in time slices for that reason, and is its own next instruction until the last.

A message is a count of parts, each of two words: the byte offset and the length of some text, or else a
register whose value is to be shown, and -1.
"""

from collections.abc import Mapping
from dataclasses import replace
from enum import IntEnum
from typing import Literal, Self, TypeAlias

from graphkiln.ir.immutable import immutable
from graphkiln.ir.types import Array
from graphkiln.planner.ir.plan import Buffer, HostStep, Launch, Reserve

INSTRUCTION_WORDS = 4

KERNEL_BYTES = BAND_BYTES = 1 << 20
SCRATCH_BYTES = KERNEL_BYTES + BAND_BYTES
"""Each thread has this much to itself: for one kernel, and for what passes between those of a band."""

FAULT_REGISTERS = range(3)
"""The first kernel that meets a bad index leaves here its check's number plus 1, the index and the length."""

TENSOR_DATA, TENSOR_SHAPE = 0, 2
"""The words of a tensor's descriptor that point to its elements and its sizes, as in a NumPy array."""


class Opcode(IntEnum):
    ADD, MUL, DIV, MIN, MAX, LOAD, LOAD_BYTE, JUMP_IF, STOP_IF, GROW, REPLACE, LAUNCH = range(12)


class Field(IntEnum):
    """The words of the header."""

    REGISTERS, INITIAL = 0, 1
    """How many registers there are, and the word from which their first values are listed."""
    BLOCKS = 2
    """How many lie side by side from the register `Reserved.SCRATCH` on."""
    KERNELS, FIRST_KERNEL = 3, 4
    WEIGHTS, WEIGHT_REGISTERS = 5, 6
    """How many registers start as an offset among the weights, and the word from which they are listed."""
    SHAPES, END = 7, 8
    """The instructions that stop once the outputs' shapes are known, and once the outputs are."""
    OVERFLOW, NO_MEMORY = 9, 10
    """The messages for those."""
    MESSAGE_BYTES = 11
    """Enough for any."""
    START = 12
    """The first instruction."""


class Block(IntEnum):
    """The registers of a piece of memory that can grow."""

    ADDRESS, CAPACITY, ALLOCATION, SIZE = range(4)


class Reserved(IntEnum):
    """The registers that mean the same in all bytecode."""

    BYTECODE, POOL, THREADS = range(len(FAULT_REGISTERS), len(FAULT_REGISTERS) + 3)
    UNITS_DONE = THREADS + 1
    """How far a long launch has come."""
    ONLY_SHAPES = UNITS_DONE + 1
    TRUSTED, WANTED, APPROVED = range(ONLY_SHAPES + 1, ONLY_SHAPES + 4)
    """In bytes. The VM stops before it takes more than is trusted, unless that has just been approved."""
    HELD = APPROVED + 1
    """The bytes of all blocks that the VM has grown."""
    TOOL = HELD + 1
    """For a tool that puts code of its own in place of the kernels."""
    SCRATCH = TOOL + 1
    ARENA = SCRATCH + Block.SIZE


Exit: TypeAlias = Launch | HostStep | Reserve | Literal["arena", "end"]


@immutable
class Bytecode:
    words: Array
    exits: dict[int, Exit]
    """Why the VM stops at each word. At any other, or at a launch, it is for an error."""

    # The rest says which register holds what.
    symbols: dict[str, int]
    addresses: dict[Buffer, int]
    tensors: dict[Buffer, int]
    """For each call's own buffers, the register that is given the address of a descriptor."""
    shapes: list[range]
    """Of the outputs. A size that comes from data is -1 until the end."""
    blocks: dict[int, int]
    timers: dict[Launch | HostStep, int]
    arena_bytes: int

    @property
    def kernels(self) -> range:
        first = int(self.words[Field.FIRST_KERNEL])
        return range(first, first + int(self.words[Field.KERNELS]))

    def with_weights_at(self, offsets: Mapping[Buffer, int]) -> Self:
        words = self.words.copy()
        for buffer in offsets.keys() & self.addresses.keys():
            words[words[Field.INITIAL] + self.addresses[buffer]] = offsets[buffer]
        return replace(self, words=words)
