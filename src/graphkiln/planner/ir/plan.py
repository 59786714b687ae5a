"""A plan: a flat list of steps over buffers. It says nothing about any instruction set.

A warm start runs a plan without looking into its kernels, and so without importing them or the ops.
"""

from __future__ import annotations

from dataclasses import field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, TypeAlias

from graphkiln.ir.condition import Condition
from graphkiln.ir.deferred import deferring
from graphkiln.ir.immutable import immutable, mutable
from graphkiln.ir.module import Instruction, Origin, symbols_in
from graphkiln.ir.size import Shape, Size, Symbol, minimum, total
from graphkiln.ir.types import Array, DType, TensorType
from graphkiln.planner.ir.packing import Unpacked

if TYPE_CHECKING:
    from graphkiln.planner.ir.kernels import Kernel

BufferKind: TypeAlias = Literal["input", "output", "constant", "packed", "arena", "growable", "band", "host"]


@mutable
class Buffer:
    """Memory for `count` elements.

    | kind     | who provides it                                                                  |
    |----------|----------------------------------------------------------------------------------|
    | input    | the caller                                                                       |
    | output   | the runtime, anew for each call                                                  |
    | constant | `contents`, used where it lies                                                   |
    | packed   | the target, which fills it once from `unpacked`                                  |
    | arena    | the arena, at an offset that is computed when a call starts                      |
    | growable | a block that `Reserve` enlarges, since the size is not known when a call starts  |
    | band     | each thread, from its scratch memory, while a `Bands` kernel runs                |
    | host     | the host step that computes it                                                   |
    """

    kind: BufferKind
    dtype: DType
    count: Size
    contents: Array | None = None
    unpacked: Unpacked | None = None

    @property
    def bytes(self) -> Size:
        return self.count * self.dtype.itemsize


@immutable
class BufferView:
    """Where a tensor's elements are. Strides count elements."""

    buffer: Buffer
    strides: Shape
    start: Size = 0

    def offset(self, index: Shape) -> Size:
        return self.start + total(position * stride for position, stride in zip(index, self.strides))

    def from_corner(self, corner: Shape) -> BufferView:
        """The view of the part of the tensor that starts at this index."""
        return BufferView(self.buffer, self.strides, self.offset(corner))


Tensor: TypeAlias = tuple[Buffer, TensorType]
"""A buffer that holds one tensor in row-major order, or a constant."""


@mutable
class Step:
    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return ()


@deferring("kernel", "checks")
@mutable
class Launch(Step):
    kernel: Kernel
    slots: tuple[Buffer, ...]
    origins: tuple[Origin, ...]
    checks: tuple[Instruction, ...]
    """The instruction to blame for each fault that the kernel can report."""

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.slots

    @property
    def written(self) -> set[Buffer]:
        return {self.slots[store.slot] for store in self.kernel.stores}

    def complaint(self, check: int, index: object, length: object) -> str:
        """For the three words of a fault, as a kernel reports them. It counts its checks from 1."""
        from graphkiln.ops.indexing import index_complaint

        return self.checks[check - 1].blame(index_complaint(index, length))

    @property
    def traffic(self) -> Size:
        """About how many bytes it reads and writes. It may touch little of a buffer, such as an embedding."""
        from graphkiln.planner.ir.expressions import Load, Store, walk
        from graphkiln.planner.ir.kernels import Gemm, volume

        touched: dict[int, Size] = {}
        for node in walk(*self.kernel.roots):
            if isinstance(node, Load | Store):
                count = volume(*(symbol for symbol in node.symbols if symbol.kind == "index"))
                touched[node.slot] = touched.get(node.slot, 0) + count
        if isinstance(gemm := self.kernel, Gemm) and gemm.packing:  # `rhs` leads only to the start.
            for rhs in gemm.right_sides:
                touched.pop(rhs.slot, None)
                if gemm.chooses_matrix:
                    matrix = gemm.packing.matrix_elements(volume(*gemm.k), gemm.n.extent)
                    touched[rhs.slot] = volume(*gemm.batch) * matrix
        return total(
            minimum(buffer.count, touched.get(slot, buffer.count)) * buffer.dtype.itemsize
            for slot, buffer in enumerate(self.slots)
        )


@mutable
class HostStep(Step):
    """Runs one instruction through its NumPy meaning."""

    instruction: Instruction
    args: tuple[Tensor, ...]
    results: tuple[Buffer, ...]

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (*(buffer for buffer, _ in self.args), *self.results)

    @cached_property
    def has_fixed_sizes(self) -> bool:
        """Whether they all follow from the shapes of the inputs."""
        op, types = self.instruction.op, [type_ for _, type_ in self.args]
        types += [result.type for result in self.instruction.results]
        return not op.modules and all(symbol.kind == "input" for symbol in symbols_in((op, *types)))


@mutable
class ReadSizes(Step):
    """Binds symbols to the int64 elements of a buffer. The steps that follow are a new stage."""

    source: Buffer
    symbols: tuple[Symbol, ...]
    instruction: Instruction

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (self.source,)


@mutable
class Assign(Step):
    """Binds symbols to sizes, all at once."""

    sizes: dict[Symbol, Size]


@mutable
class Require(Step):
    condition: Condition
    complaint: str


@mutable
class Reserve(Step):
    """Makes a growable buffer large enough for `count` elements. What it holds is kept."""

    buffer: Buffer
    count: Size

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (self.buffer,)


@mutable
class Label(Step):
    pass


@mutable
class Jump(Step):
    """Goes to a label, unless the boolean in a buffer is true or a condition holds."""

    target: Label
    unless: Buffer | Condition | None = None

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (self.unless,) if isinstance(self.unless, Buffer) else ()


@mutable
class Plan:
    inputs: list[Buffer]
    outputs: list[Tensor]
    steps: list[Step]
    arena: dict[Buffer, list[Buffer]] = field(default_factory=dict)
    """For each buffer in the arena, those that must end before it starts. They come earlier in this table."""
    blocks: dict[Buffer, int] = field(default_factory=dict)
    """The block that each growable buffer uses."""

    @property
    def kernels(self) -> list[Kernel]:
        """Each distinct one, in the order of their first launches."""
        return list(dict.fromkeys(step.kernel for step in self.steps if isinstance(step, Launch)))

    @property
    def buffers(self) -> list[Buffer]:
        """Those of the steps, in the order of their uses, and then those of the outputs. They may repeat."""
        return [*(each for step in self.steps for each in step.buffers), *(each for each, _ in self.outputs)]

    def detach(self) -> None:
        """Through its operands, one instruction would keep most of the module and its constants alive."""
        for step in self.steps:
            if isinstance(step, Launch):
                step.checks = tuple(instruction.detached() for instruction in step.checks)
            elif isinstance(step, HostStep | ReadSizes):
                step.instruction = step.instruction.detached()
