"""Primitives that combine or order the elements along axes."""

from typing import Any, Literal

import numpy as np

from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Op
from graphkiln.ir.size import Size
from graphkiln.ir.types import FLOAT64, INT64, Array, DType, TensorType, extremes, is_float, is_integer, show
from graphkiln.ops.elementwise import FUNCTIONS
from graphkiln.ops.rules import expect, integers
from graphkiln.ops.views import replaced

Combiner = Literal["add", "mul", "min", "max", "logaddexp"]


def identity_of(combine: Combiner, dtype: DType) -> float:
    lowest, highest = extremes(dtype)
    return {"add": 0, "mul": 1, "min": highest, "max": lowest, "logaddexp": lowest}[combine]


@immutable
class Reduce(Op):
    """Combine the elements along `axes`, which are sorted. They stay in the result, with length 1."""

    combine: Combiner
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        expect(all(0 <= axis < x.rank for axis in self.axes), f"{x} lacks one of the axes {show(self.axes)}")
        expect(FUNCTIONS[self.combine][0](x.dtype), f"'{self.combine}' is not defined for {x}")
        return x.with_shape([1 if axis in self.axes else size for axis, size in enumerate(x.shape)])

    def evaluate(self, x: Array) -> Array:
        working = FLOAT64 if is_float(x.dtype) and self.combine != "mul" else x.dtype
        if is_integer(x.dtype) and x.dtype.isbuiltin != 1:
            working = INT64
        result = FUNCTIONS[self.combine][1].reduce(  # type: ignore[attr-defined]
            x, self.axes, working, keepdims=True, initial=identity_of(self.combine, x.dtype)
        )
        return np.asarray(result).astype(x.dtype)


@immutable
class Cumulative(Op):
    """Each element combined with all those before it along `axis`."""

    combine: Combiner
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        Reduce(self.combine, (self.axis,)).infer(x)
        return x

    def evaluate(self, x: Array) -> Array:
        function: Any = FUNCTIONS[self.combine][1]
        return np.asarray(function.accumulate(x, self.axis, x.dtype))


@immutable
class ArgSort(Op):
    """The positions along `axis` in sorted order. Ties keep their order, and NaN is largest."""

    axis: int
    descending: bool = False
    count: Size | None = None
    """Only so many of the first are kept. The axis must have them."""

    def infer(self, x: TensorType) -> TensorType:
        Reduce("max", (self.axis,)).infer(x)
        return TensorType(INT64, x.shape if self.count is None else replaced(x.shape, self.axis, self.count))

    def evaluate(self, x: Array) -> Array:
        order = self._order(x)
        return order if self.count is None else order.take(np.arange(*integers([self.count])), self.axis)

    def _order(self, x: Array) -> Array:
        if x.dtype.isbuiltin != 1:
            x = x.astype(FLOAT64)
        if not self.descending:
            return np.argsort(x, self.axis, stable=True)
        backwards = np.argsort(np.flip(x, self.axis), self.axis, stable=True)
        return np.asarray(x.shape[self.axis] - 1 - np.flip(backwards, self.axis))
