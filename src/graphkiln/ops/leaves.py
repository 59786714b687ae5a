"""Primitives with no operands."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from graphkiln.ir.immutable import immutable, unique
from graphkiln.ir.module import Op, Value
from graphkiln.ir.size import Shape, Size
from graphkiln.ir.types import INT64, STRING, UINT64, Array, DType, TensorType
from graphkiln.ops.rules import compact, integers
from graphkiln.ops.views import View

SMALL = 64
"""Tensors of up to this many elements are compared by content, and may hold symbolic sizes."""


@unique
class Constant(Op):
    """An array. It may be any NumPy view: transposed, broadcast, or mapped from a file."""

    array: Array

    def infer(self) -> TensorType:
        return TensorType(self.array.dtype, self.array.shape)

    def evaluate(self) -> Array:
        return self.array

    @cached_property
    def _identity(self) -> object:
        distinct = compact(self.array)
        if distinct.size > SMALL or distinct.dtype == STRING:
            return id(self.array)
        return distinct.dtype, self.array.shape, distinct.shape, distinct.tobytes()

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._identity == other._identity


@immutable
class Sizes(Op):
    """A small tensor of integers or booleans whose elements, in row-major order, are size expressions."""

    elements: tuple[Size, ...]
    shape: Shape
    dtype: DType

    def infer(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def evaluate(self) -> Array:
        wrapped = [element % 2**64 for element in self.elements]  # As arithmetic on tensors leaves them.
        return np.array(wrapped, UINT64).astype(INT64).astype(self.dtype).reshape(integers(self.shape))


@immutable
class Iota(Op):
    """The integers from 0 up to `length`."""

    length: Size

    def infer(self) -> TensorType:
        return TensorType(INT64, (self.length,))

    def evaluate(self) -> Array:
        return np.arange(*integers([self.length]), dtype=INT64)


def constant_of(value: Value | None) -> Array | None:
    return value.op.array if value is not None and isinstance(value.op, Constant) else None


def beneath_views(value: Value, most: float = math.inf) -> Value:
    while isinstance(value.op, View) and most > 0:
        value, most = value.args[0], most - 1
    return value


def scalar_of(value: Value) -> Any:
    """The number that every element of `value` equals, or None if there is no such constant."""
    array = constant_of(beneath_views(value, 32))  # Or a long chain of views would take quadratic time.
    if array is not None and (distinct := compact(array)).size == 1:
        return distinct.item()
    return None
