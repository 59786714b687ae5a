"""Primitives on boxes, which hold sequences and optionals. They run as host steps.

A tensor is copied on its way into a box, since its own memory will be used again.
"""

from dataclasses import field

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Op
from graphkiln.ir.size import Size, Symbol, ceil_div
from graphkiln.ir.types import BOOL, INT64, MAX_AXES, Array, BoxType, TensorType, box, shape_problem, show
from graphkiln.ops.rules import integers


def _items(boxed: Array) -> list[Array]:
    items: list[Array] | None = boxed.item()
    if items is None:
        raise InputError("the optional is empty")
    return items


def position_complaint(position: object, length: object) -> str:
    return f"the position {position} is out of range for a sequence of length {length}"


def _position(given: Array, length: int, beyond: int = 0) -> int:
    """Count a negative position from the end. It may lie `beyond` the last item."""
    if not -length <= (position := int(given)) < length + beyond:
        raise InputError(position_complaint(position, length))
    return position + length if position < 0 else position


@immutable
class BoxOp(Op):
    """An op that is told the type of its result, since only the importer knows what a box may hold."""

    type: TensorType = field(repr=False)

    def infer(self, *args: TensorType) -> TensorType:
        return self.type


@immutable
class NoValue(BoxOp):
    """An empty optional."""

    def evaluate(self) -> Array:
        return box(None)


@immutable
class Collect(BoxOp):
    def evaluate(self, *items: Array) -> Array:
        return box([item.copy() for item in items])


@immutable
class Chunks(BoxOp):
    """Cut an axis into pieces of `length`, of which the last may be shorter. None takes the axis away."""

    axis: int
    length: Size | None

    def count(self, x: TensorType) -> Size:
        return ceil_div(x.shape[self.axis], self.length or 1)

    def evaluate(self, x: Array) -> Array:
        if self.length is None:
            return box([piece[0, ...].copy() for piece in np.moveaxis(x, self.axis, 0)[:, None]])
        starts = range(0, x.shape[self.axis], *integers([self.length]))
        return box(np.split(x.copy(), starts, self.axis)[1:] if starts else [])


@immutable
class Insert(BoxOp):
    """A sequence with one more tensor: at a position, or else at the end."""

    def evaluate(self, sequence: Array, item: Array, position: Array | None = None) -> Array:
        items = _items(sequence)
        at = len(items) if position is None else _position(position, len(items), beyond=1)
        return box([*items[:at], item.copy(), *items[at:]])


@immutable
class Erase(BoxOp):
    def evaluate(self, sequence: Array, position: Array) -> Array:
        items = _items(sequence)
        at = _position(position, len(items))
        return box(items[:at] + items[at + 1 :])


@immutable
class Present(BoxOp):
    """The sequence in an optional."""

    def evaluate(self, optional: Array) -> Array:
        return box(_items(optional))


@immutable
class IsPresent(Op):
    def infer(self, optional: BoxType) -> TensorType:
        return TensorType(BOOL, ())

    def evaluate(self, optional: Array) -> Array:
        return np.array(optional.item() is not None)


@immutable
class Length(Op):
    def infer(self, sequence: BoxType) -> TensorType:
        return TensorType(INT64, ())

    def evaluate(self, sequence: Array) -> Array:
        return np.array(len(_items(sequence)), INT64)


@immutable
class Ranks(Op):
    """For each rank, whether a tensor in the box has it. Given a position, only that tensor counts."""

    def infer(self, boxed: BoxType, *position: TensorType) -> TensorType:
        return TensorType(BOOL, (MAX_AXES + 1,))

    def evaluate(self, boxed: Array, position: Array | None = None) -> Array:
        items = boxed.item() or []
        if position is not None:
            items = [items[_position(position, len(items))]]
        found = np.zeros(MAX_AXES + 1, BOOL)
        for item in items:
            if problem := shape_problem(item.shape):
                raise InputError(problem)
            found[item.ndim] = True
        return found


@immutable
class Unboxing(BoxOp):
    """An op that makes a tensor from a box, and binds `symbols` to those of its sizes that were not known."""

    symbols: tuple[Symbol, ...] = field(repr=False)

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.symbols


@immutable
class ItemAt(Unboxing):
    def evaluate(self, sequence: Array, position: Array) -> Array:
        items = _items(sequence)
        return items[_position(position, len(items))]


@immutable
class Join(Unboxing):
    """Concatenate the tensors of a sequence along an axis, which may be a new one."""

    axis: int
    new_axis: bool

    def evaluate(self, sequence: Array) -> Array:
        items = _items(sequence)
        try:
            return (np.stack if self.new_axis else np.concatenate)(items, self.axis)
        except ValueError:
            shapes = ", ".join(dict.fromkeys(show(item.shape) for item in items))
            problem = f"tensors of the shapes {shapes}" if items else "an empty sequence"
            raise InputError(f"{problem} cannot be joined along axis {self.axis}") from None
