"""Keeps track of where values are, and makes the kernels that put a value into memory."""

from collections.abc import Callable

import numpy as np

from graphkiln import ops
from graphkiln.ir.module import Instruction, Value, parameter
from graphkiln.ir.size import Shape, Size, symbols_of
from graphkiln.ir.types import FLOAT32, DType, TensorType
from graphkiln.ops.rules import compact
from graphkiln.ops.views import Index
from graphkiln.planner.ir.expressions import Reduction, walk
from graphkiln.planner.ir.indices import loop_index, loops_in
from graphkiln.planner.ir.overflow import is_composable
from graphkiln.planner.ir.packing import Machine
from graphkiln.planner.ir.plan import Buffer, BufferView, HostStep, Reserve, Step, Tensor
from graphkiln.planner.layout import crosses_rows, order_of, strides_for
from graphkiln.planner.lower.bodies import BodyWriter
from graphkiln.planner.lower.loops import make_loop_nest, preferred_order


def known_at_start(size: Size) -> bool:
    return all(symbol.kind == "input" for symbol in symbols_of(size))


def temporary(dtype: DType, count: Size) -> Buffer:
    return Buffer("arena" if known_at_start(count) else "growable", dtype, count)


def _fills_buffer(location: BufferView, value: Value) -> bool:
    """The first part of a concatenation is in row-major order too, but shares its buffer."""
    is_alone = location.buffer.kind == "host" or location.buffer.count == value.type.count
    return is_alone and location == BufferView(location.buffer, strides_for(value.shape))


class PlanBuilder:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.steps: list[Step] = []
        self.locations: dict[Value, BufferView] = {}
        self.destinations: dict[Value, Buffer] = {}
        """Buffers in which values are awaited, in row-major order."""
        self.shares: dict[Value, tuple[Value, Shape]] = {}
        """For the parts of a concatenation, the whole and the index at which the part starts."""
        self.wholes: dict[Value, BufferView] = {}
        """The concatenations that some part has already been made in."""
        self.relayouts: dict[tuple[Value, Shape], Value] = {}
        self.rounded: dict[tuple[Value, int], Buffer] = {}
        """By the size of a block, values as int8. This and `relayouts` cover only the module in hand."""
        self.packed: dict[object, Buffer] = {}

    def location_of(self, value: Value) -> BufferView | None:
        if value not in self.locations and isinstance(value.op, ops.Constant):
            array = np.require(compact(value.op.array), requirements="A")
            strides = (
                0 if n == 1 else stride // array.itemsize for n, stride in zip(array.shape, array.strides)
            )
            self.locations[value] = BufferView(
                Buffer("constant", value.dtype, array.size, array), tuple(strides)
            )
        return self.locations.get(value)

    def writer(self, *owners: Instruction) -> BodyWriter:
        return BodyWriter(self._location_to_read, *owners)

    def _location_to_read(self, value: Value, index: Index) -> BufferView | None:
        """Fusion does not foresee the indices at which anchors read, so a view may have to be stored now."""
        location = self.location_of(value)
        if location is None and not is_composable(value, index):
            return self.locations[self.relayout(value, strides_for(value.shape))]
        return location

    def reserve(self, buffer: Buffer, count: Size) -> Buffer:
        """Call this just before the first step that writes to a buffer."""
        if buffer.kind == "growable":
            self.steps.append(Reserve(buffer, count))
        return buffer

    def scratch(self, type_: TensorType, strides: Shape) -> BufferView:
        return BufferView(self.reserve(temporary(type_.dtype, type_.count), type_.count), strides)

    def allocate(self, value: Value, strides: Shape, insisting: bool = False) -> BufferView:
        """A buffer view for `value`, with these strides unless it is awaited somewhere.

        A kernel insists if it would have to store a lane at a time. Its result is then transposed afterwards.
        """
        may_transpose = insisting and self.machine.transposes_tiles and value.dtype == FLOAT32
        if value in self.destinations and not (may_transpose and crosses_rows(value.shape, strides)):
            return BufferView(
                self.reserve(self.destinations[value], value.type.count), strides_for(value.shape)
            )
        if value in self.shares:
            whole, corner = self.shares[value]
            order = order_of(strides)
            if whole not in self.wholes:
                self.wholes[whole] = self.allocate(whole, strides_for(whole.shape, order))
            if self.wholes[whole].strides == strides_for(whole.shape, order):
                return self.wholes[whole].from_corner(corner)
        return self.scratch(value.type, strides)

    def write(self, value: Value, where: BufferView | Callable[[Shape], BufferView]) -> BufferView:
        """Compute or copy `value` to a location, or to the one that a function gives for the best strides."""
        writer, index = self.writer(), loop_index(value.shape)
        element = writer.read(value, index)
        location = (
            where
            if isinstance(where, BufferView)
            else where(strides_for(value.shape, preferred_order(element, index)))
        )
        if value.type.count != 0:
            launch = writer.launch(make_loop_nest(writer.store(location, index, element), loops_in(*index)))
            launch.origins = launch.origins or value.instruction.origins  # A plain copy computes no node.
            self.steps.append(launch)
        return location

    def compute(self, value: Value, strides: Shape | None) -> BufferView:
        """Give a value its place, with the best strides unless some are wanted, and write it there."""
        nodes = walk(self.writer().read(value, loop_index(value.shape))) if value in self.destinations else ()
        insisting = strides is None and any(isinstance(node, Reduction) for node in nodes)
        return self.write(value, lambda best: self.allocate(value, strides or best, insisting))

    def copy(self, value: Value, strides: Shape) -> BufferView:
        return self.write(value, self.scratch(value.type, strides))

    def relayout(self, value: Value, strides: Shape) -> Value:
        """A copy of `value` in another layout, for a kernel that cannot read it as it is."""
        key = value, strides
        if key not in self.relayouts:
            copy = self.relayouts[key] = parameter("copy", value.type)
            self.locations[copy] = self.copy(value, strides)
        return self.relayouts[key]

    def copy_into(self, value: Value, buffer: Buffer) -> None:
        if buffer.kind == "host":  # Only a host step can provide it.
            move = Instruction(ops.Reshape(value.shape), [value], [value.type], value.instruction.origins)
            self.steps.append(HostStep(move, (self.row_major(value),), (buffer,)))
            return
        self.write(value, BufferView(self.reserve(buffer, value.type.count), strides_for(value.shape)))

    def row_major(self, value: Value) -> Tensor:
        """A buffer that holds just this value, in order. It is a copy only if it has to be."""
        if isinstance(value.op, ops.Constant):
            return Buffer(
                "constant", value.dtype, value.type.count, np.require(value.op.array, requirements=["C", "A"])
            ), value.type
        source = value.args[0] if isinstance(value.op, ops.Reshape) and value not in self.locations else value
        location = self.location_of(source)
        if location is None or not _fills_buffer(location, source):
            location = self.copy(value, strides_for(value.shape))
        return location.buffer, value.type
