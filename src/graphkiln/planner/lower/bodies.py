"""Writes the scalar body of one kernel, by following values back until they reach memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphkiln import ops
from graphkiln.ir.module import Instruction, Origin, Value
from graphkiln.ir.size import Shape, Size, Symbol, index_symbol, never_negative
from graphkiln.ir.types import BOOL, INT64
from graphkiln.ops.indexing import Axes
from graphkiln.ops.views import Index, flatten
from graphkiln.planner.ir.expressions import (
    Apply,
    Checked,
    Inside,
    Load,
    Mask,
    Reduction,
    ScalarExpr,
    Store,
    literal,
    position,
    select,
)
from graphkiln.planner.ir.indices import reduction_index
from graphkiln.planner.ir.kernels import Kernel
from graphkiln.planner.ir.plan import Buffer, BufferView, Launch

IndirectIndices = tuple[tuple[Symbol, ScalarExpr], ...]


def narrowed(mask: Mask, *sizes: Size) -> Mask:
    """The mask that also needs these sizes not to be negative."""
    return tuple(dict.fromkeys((*mask, *(size for size in sizes if not never_negative(size)))))


def within(index: Index, shape: Shape) -> Mask:
    return narrowed((), *index, *(size - 1 - at for at, size in zip(index, shape)))


class BodyWriter:
    def __init__(
        self, location_of: Callable[[Value, Index], BufferView | None], *owners: Instruction
    ) -> None:
        """`location_of` says where a value is to be loaded from at an index. With None, it is computed."""
        self._location_of = location_of
        self._nodes: dict[tuple[Value, Index, Mask], ScalarExpr] = {}
        self._origins: dict[Origin, None] = {}
        self._checks: dict[Instruction, int] = {}
        self.slots: list[Buffer] = []
        for instruction in owners:
            self._credit(instruction)

    def launch(self, kernel: Kernel) -> Launch:
        origins = sorted(self._origins, key=lambda origin: origin.position)
        return Launch(kernel, tuple(self.slots), tuple(origins), tuple(self._checks))

    def fork(self) -> BodyWriter:
        """A writer for a second kernel, which may use the bodies that have been written so far."""
        other = BodyWriter(self._location_of)
        other._origins, other._checks, other.slots = dict(self._origins), dict(self._checks), list(self.slots)
        return other

    def slot(self, buffer: Buffer) -> int:
        if buffer not in self.slots:
            self.slots.append(buffer)
        return self.slots.index(buffer)

    def store(
        self,
        location: BufferView,
        index: Index,
        value: ScalarExpr,
        mask: Mask = (),
        indirect: IndirectIndices = (),
    ) -> Store:
        return Store(
            location.buffer.dtype, self.slot(location.buffer), location.offset(index), value, mask, indirect
        )

    def define(self, value: Value, index: Index, mask: Mask, node: ScalarExpr) -> None:
        """Say what `read` is to give for this element."""
        self._nodes[value, index, mask] = node

    def read(self, value: Value, index: Index, mask: Mask = ()) -> ScalarExpr:
        """The element of `value` at `index`. Outside the mask the index may be invalid: junk results."""
        key = value, index, mask
        if key not in self._nodes:
            if (number := ops.scalar_of(value)) is not None:
                self._nodes[key] = literal(number, value.dtype)
            elif self._location_of(value, index) is not None:
                self._nodes[key] = self.load(value, index, mask)
            else:
                self._nodes[key] = self._compute(value, index, mask)
        return self._nodes[key]

    def load(self, value: Value, index: Index, mask: Mask = (), indirect: IndirectIndices = ()) -> Load:
        """Read a value that is in memory, or is a view of one that is."""
        buffer, offset = self.locate(value, index)
        return Load(value.dtype, self.slot(buffer), offset, mask, indirect)

    def locate(self, value: Value, index: Index) -> tuple[Buffer, Size]:
        while (location := self._location_of(value, index)) is None:
            view = value.op
            assert isinstance(view, ops.View), f"{value} should have been stored"
            value, index = value.args[0], view.source_index(index, value.args[0].shape)
        return location.buffer, location.offset(index)

    def indirect_index(
        self, instruction: Instruction, axes: Axes, indices: Sequence[Value], index: Index, mask: Mask = ()
    ) -> tuple[Index, IndirectIndices]:
        """The position in the data that a gather or scatter reaches at `index`."""
        check = self._checks.setdefault(instruction, len(self._checks))
        remaining = iter(indices)
        found: list[Size] = []
        indirect = []
        for axis, (source, length) in enumerate(zip(axes, instruction.args[0].shape)):
            if source is None:
                symbol = index_symbol(f"p{check}.{axis}", length)
                indirect.append(
                    (symbol, Checked(INT64, self.read(next(remaining), index, mask), length, mask, check))
                )
                found.append(symbol)
                continue
            if not never_negative(length - indices[0].shape[source]):
                symbol = index_symbol(f"p{check}.{axis}", length)
                indirect.append((symbol, Checked(INT64, position(index[source]), length, mask, check)))
                found.append(symbol)
            else:
                found.append(index[source])
        return tuple(found), tuple(indirect)

    def checked(self, instruction: Instruction, index: ScalarExpr, length: Size) -> ScalarExpr:
        """A position that comes from data. The instruction gets the blame if it is out of range."""
        return Checked(INT64, index, length, (), self._checks.setdefault(instruction, len(self._checks)))

    def _credit(self, instruction: Instruction) -> None:
        self._origins.update(dict.fromkeys(instruction.origins))

    def _compute(self, value: Value, index: Index, mask: Mask) -> ScalarExpr:
        if value.args and not isinstance(value.op, ops.View):  # Views and leaves do no work.
            self._credit(value.instruction)
        args, dtype = value.args, value.dtype
        match value.op:
            case ops.View() as view:
                return self.read(args[0], view.source_index(index, args[0].shape), mask)
            case ops.Map(function):
                return Apply(dtype, function, tuple([self.read(arg, index, mask) for arg in args]))
            case ops.Cast():
                return Apply(dtype, "cast", (self.read(args[0], index, mask),))
            case ops.Bitcast():
                return Apply(dtype, "bitcast", (self.read(args[0], index, mask),))
            case ops.Iota():
                return position(index[0])
            case ops.Sizes(elements, shape):
                return self._size_at(elements, flatten(index, shape), value)
            case ops.Pad(before):
                source = tuple(at - ahead for at, ahead in zip(index, before))
                inside = within(source, args[0].shape)
                element, fill = self.read(args[0], source, narrowed(mask, *inside)), self.read(args[1], ())
                is_zero_outside = isinstance(element, Load) and fill is literal(0, dtype)
                return (
                    element if not inside or is_zero_outside else select(Inside(BOOL, inside), element, fill)
                )
            case ops.Gather(axes):
                source, indirect = self.indirect_index(value.instruction, axes, args[1:], index, mask)
                # A bad index becomes 0, and in an empty tensor not even that may be read.
                return self.load(
                    args[0], source, narrowed(mask, *(s.extent - 1 for s, _ in indirect)), indirect
                )
            case ops.Reduce(combine) as reduce:
                source, loops = reduction_index(reduce, args[0].shape, index)
                element = self.read(args[0], source, mask)
                return Reduction(dtype, combine, loops, element) if loops else element
        raise AssertionError(f"{value} should have been stored")

    def _size_at(self, elements: tuple[Size, ...], flat: Size, value: Value) -> ScalarExpr:
        if isinstance(flat, int) and 0 <= flat < len(elements):
            node = position(elements[flat])
        else:
            node = literal(0, INT64)
            for number, element in enumerate(elements):
                node = select(Inside(BOOL, (flat - number,)), position(element), node)
        return node if value.dtype == INT64 else Apply(value.dtype, "cast", (node,))
