"""Reading a tensor between its elements: what resizing, grid sampling and region pooling share."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Value
from graphkiln.ir.size import Size
from graphkiln.ir.types import FLOAT32, FLOAT64, INT64, DType, extremes, is_float
from graphkiln.ops import Builder, Gather
from graphkiln.ops.builder import Operand
from graphkiln.ops.reductions import Combiner
from graphkiln.ops.views import replaced

Filter: TypeAlias = Callable[[Builder, Value], Value]
"""The weight of an element, given its distance from the point that is sampled."""


def triangle(b: Builder, distance: Value) -> Value:
    return b.max(b.sub(1, distance), 0)


def cubic(b: Builder, distance: Value, a: float = -0.75) -> Value:
    """Keys' cubic convolution, in factors that are exactly zero at whole distances."""
    near = b.sub(b.mul(b.sub(b.mul(distance, a + 2), 1), distance), 1)
    beyond = b.min(b.sub(distance, 2), 0)
    far = b.mul(b.mul(beyond, beyond), a)
    return b.mul(b.sub(distance, 1), b.select(b.le(distance, 1), near, far))


def within(b: Builder, x: Value, low: Operand, high: Operand) -> Value:
    return b.map("and", b.le(low, x), b.le(x, high))


def nearest_index(b: Builder, positions: Value, length: Size) -> Value:
    """Whole floats as indices into an axis. Those beyond it, and NaN, go to one of its ends."""
    return b.max(b.cast(b.clamp(positions, 0, length - 1), INT64), 0)


def as_float(b: Builder, x: Value) -> Value:
    """`x` in a float type of at least 32 bits that holds its values."""
    return b.cast(x, FLOAT32 if x.dtype.itemsize < 4 or x.dtype == FLOAT32 else FLOAT64)


def saturated(b: Builder, x: Value, dtype: DType) -> Value:
    """Undo `as_float`. Cubic weights overshoot, which must not wrap an integer around."""
    return b.cast(x if is_float(dtype) else b.clamp(x, *extremes(dtype)), dtype)


@immutable
class Taps:
    """The elements along one axis that contribute to each sample. The first axis of both lists them."""

    positions: Value
    weights: Value

    @classmethod
    def around(
        cls, b: Builder, points: Value, weight_at: Filter, reach: Size, stretch: Value | None = None
    ) -> "Taps":
        """The `reach` elements on either side of each point. `stretch` widens the filter."""
        steps = b.cast(b.sub(b.iota(2 * reach, 0, points.rank + 1), reach - 1), points.dtype)
        positions = b.add(b.map("floor", points), steps)
        distance = b.map("abs", b.sub(positions, points))
        return cls(positions, weight_at(b, b.div(distance, stretch) if stretch else distance))

    @classmethod
    def at(cls, b: Builder, positions: Value) -> "Taps":
        """Just the element at each of these whole positions."""
        positions = b.unsqueeze(positions, 0)
        return cls(positions, b.full(positions.shape, 1, positions.dtype))

    def where(self, b: Builder, counted: Value) -> "Taps":
        return Taps(self.positions, b.select(counted, self.weights, 0))

    def inside(self, b: Builder, length: Size) -> "Taps":
        """Count whatever lies beyond the axis as zero. Without this, the elements at its ends repeat."""
        return self.where(b, within(b, self.positions, 0, length - 1))


def weigh(b: Builder, values: Value, weights: Value) -> Value:
    """An element without weight contributes nothing, even if it is infinite."""
    return b.select(b.eq(weights, 0), 0, b.mul(values, weights))


def sample(
    b: Builder, images: Value, taps: Sequence[Taps], batch: Value | None = None, combine: Combiner = "add"
) -> Value:
    """Sample `[N, C, *image]`, with taps for each spatial axis that broadcast to `[T, N, 1, *points]`.

    The result is `[N, C, *points]`. `batch` says which image each row of the taps is to read instead.
    """
    rank = len(taps)

    def on_own_axis(x: Value, axis: int) -> Value:
        return b.reshape(x, (*replaced([1] * rank, axis, x.shape[0]), *x.shape[1:]))

    weights = b.scalar(1, images.dtype)
    indices = [] if batch is None else [batch]
    for axis, (along, length) in enumerate(zip(taps, images.shape[2:])):
        weights = b.mul(weights, on_own_axis(b.cast(along.weights, images.dtype), axis))
        indices.append(on_own_axis(nearest_index(b, along.positions, length), axis))
    shape = replaced(b.broadcast_shape(*(index.shape for index in indices)), rank + 1, images.shape[1])
    gather = Gather((rank if batch is None else None, rank + 1, *[None] * rank))
    values = b.emit(gather, images, *(b.broadcast(index, shape) for index in indices))
    return b.squeeze(b.reduce(combine, weigh(b, values, weights), range(rank)), *range(rank))
