"""Primitives that read or write at positions that come from data.

Both take one integer operand for each indexed axis, and all of those have one shape. `axes` has an entry
for each axis of the data: None takes the position from the next index operand, and a number takes it
from that axis of the index operands' own coordinates. A negative position counts from the end, and one
that is out of range is an `InputError`.
"""

from typing import Literal

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Op
from graphkiln.ir.types import INT64, Array, TensorType
from graphkiln.ops.elementwise import FUNCTIONS
from graphkiln.ops.rules import compact, expect, expect_same_dtype, expect_same_shape

Axes = tuple[int | None, ...]


def index_complaint(index: object, length: object) -> str:
    return f"the index {index} is out of range for an axis of length {length}"


def _expect_indices(axes: Axes, data: TensorType, indices: tuple[TensorType, ...]) -> None:
    expect(len(axes) == data.rank and axes.count(None) == len(indices) > 0, f"the indices do not suit {data}")
    expect(all(index.dtype == INT64 for index in indices), f"indices must be int64, but are {indices[0]}")
    expect_same_shape(*indices)


def _coordinates(axes: Axes, data: Array, indices: tuple[Array, ...]) -> tuple[Array, ...]:
    shape, remaining = indices[0].shape, iter(indices)
    grid = np.indices(shape, sparse=True)
    found = []
    for axis, length in zip(axes, data.shape):
        positions = compact(next(remaining)) if axis is None else grid[axis]
        outside = (positions < -length) | (positions >= length)
        if outside.any() and 0 not in shape:
            raise InputError(index_complaint(int(positions[outside][0]), length))
        found.append(np.broadcast_to(positions, shape))
    return tuple(found)


@immutable
class Gather(Op):
    """The result has the shape of the index operands."""

    axes: Axes

    def infer(self, data: TensorType, *indices: TensorType) -> TensorType:
        _expect_indices(self.axes, data, indices)
        return data.with_shape(indices[0].shape)

    def evaluate(self, data: Array, *indices: Array) -> Array:
        return np.asarray(data[_coordinates(self.axes, data, indices)], data.dtype)


@immutable
class Scatter(Op):
    """The data, with each update written at its position or combined with what is there.

    The updates have the shape of the index operands, and are applied in row-major order. Only on a GPU, and
    without `combine`, any one of those that collide may win.
    """

    axes: Axes
    combine: Literal["add", "mul", "min", "max"] | None = None

    def infer(self, data: TensorType, updates: TensorType, *indices: TensorType) -> TensorType:
        _expect_indices(self.axes, data, indices)
        expect_same_dtype(data, updates)
        expect_same_shape(updates, indices[0])
        if self.combine:
            expect(FUNCTIONS[self.combine][0](data.dtype), f"'{self.combine}' is not defined for {data}")
        return data

    def evaluate(self, data: Array, updates: Array, *indices: Array) -> Array:
        out = data.copy()
        where = tuple(positions.ravel() for positions in _coordinates(self.axes, data, indices))
        if self.combine is None:
            out[where] = updates.ravel()
        else:
            FUNCTIONS[self.combine][1].at(out, where, updates.ravel())  # type: ignore[attr-defined]
        return out
