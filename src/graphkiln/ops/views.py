"""Primitives that move data and compute nothing."""

from collections.abc import Sequence
from types import EllipsisType

import numpy as np

from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Op
from graphkiln.ir.size import Shape, Size, floor_div, product, total
from graphkiln.ir.types import Array, TensorType, show
from graphkiln.ops.rules import expect, expect_same_dtype, expect_same_shape, integers

Index = tuple[Size, ...]


@immutable
class View(Op):
    """A primitive each of whose elements is one element of its only operand."""

    def source_index(self, index: Index, source: Shape) -> Index:
        """Where in the operand, whose shape is `source`, the element at `index` is."""
        raise NotImplementedError


@immutable
class Transpose(View):
    perm: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        fits = sorted(self.perm) == list(range(x.rank))
        expect(fits, f"{show(self.perm)} is not a permutation of the axes of {x}")
        return x.with_shape([x.shape[axis] for axis in self.perm])

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.perm)

    def source_index(self, index: Index, source: Shape) -> Index:
        return tuple(index[self.perm.index(axis)] for axis in range(len(source)))


@immutable
class Reshape(View):
    """Whoever emits this has made sure that the element counts are equal."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(self.shape)

    def evaluate(self, x: Array) -> Array:
        return x.reshape(integers(self.shape))

    def source_index(self, index: Index, source: Shape) -> Index:
        found: list[Size] = []
        for old, new in reshape_groups(source, self.shape):
            found += unflatten(flatten(index[new], self.shape[new]), source[old])
        return tuple(found)


@immutable
class Broadcast(View):
    """Repeat the axes of length 1. The rank stays the same."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        fits = x.rank == len(self.shape) and all(old in (1, new) for old, new in zip(x.shape, self.shape))
        expect(fits, f"{x} cannot be broadcast to {show(self.shape)}")
        return x.with_shape(self.shape)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, integers(self.shape))

    def source_index(self, index: Index, source: Shape) -> Index:
        return tuple(0 if size == 1 else position for position, size in zip(index, source))


@immutable
class Slice(View):
    """Element `i` is the operand's `start + i * step`, which must exist. A step may be 0 or negative."""

    starts: Shape
    steps: Shape
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        expect(x.rank == len(self.shape), f"a slice of {x} cannot have the shape {show(self.shape)}")
        return x.with_shape(self.shape)

    def evaluate(self, x: Array) -> Array:
        shape = integers(self.shape)
        if 0 in shape:
            return np.empty(shape, x.dtype)
        starts, steps = integers(self.starts), integers(self.steps)
        cuts = (
            slice(start, None, step) if step else slice(start, start + 1)
            for start, step in zip(starts, steps)
        )
        stepped = x[(*cuts, ...)]
        lengths: tuple[slice | EllipsisType, ...] = (*map(slice, shape), ...)
        return np.broadcast_to(stepped[lengths], shape)

    def source_index(self, index: Index, source: Shape) -> Index:
        return tuple(start + position * step for position, start, step in zip(index, self.starts, self.steps))


@immutable
class Windows(View):
    """Slide a window over the last axes: `[..., *image]` becomes `[..., *positions, *window]`.

    Every window must lie within the operand.
    """

    positions: Shape
    window: Shape
    strides: Shape
    dilations: Shape

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(x.shape[: x.rank - len(self.window)] + self.positions + self.window)

    def evaluate(self, x: Array) -> Array:
        kept = x.ndim - len(self.window)
        steps = [
            s * k for ks in (self.strides, self.dilations) for s, k in zip(x.strides[kept:], integers(ks))
        ]
        shape = x.shape[:kept] + integers(self.positions + self.window)
        # `as_strided` goes through the array interface, which loses the types that ml_dtypes adds.
        raw = x if x.dtype.isbuiltin == 1 else x.view(f"u{x.itemsize}")
        return np.lib.stride_tricks.as_strided(raw, shape, (*x.strides[:kept], *steps), writeable=False).view(
            x.dtype
        )

    def source_index(self, index: Index, source: Shape) -> Index:
        kept = len(source) - len(self.window)
        parts = zip(index[kept:], self.strides, index[len(source) :], self.dilations)
        return index[:kept] + tuple(at * stride + tap * dilation for at, stride, tap, dilation in parts)


@immutable
class Pad(Op):
    """Element `i` is the operand's `i - before` where that exists, and else the scalar `fill`."""

    before: Shape
    shape: Shape

    def infer(self, x: TensorType, fill: TensorType) -> TensorType:
        expect_same_dtype(x, fill)
        expect(fill.rank == 0 and x.rank == len(self.shape), f"{x} cannot be padded with {fill}")
        return x.with_shape(self.shape)

    def evaluate(self, x: Array, fill: Array) -> Array:
        out = np.full(integers(self.shape), fill, x.dtype)
        source, target = [], []
        for before, old, new in zip(integers(self.before), x.shape, out.shape):
            start = max(before, 0)
            length = max(min(before + old, new) - start, 0)
            source.append(slice(start - before, start - before + length))
            target.append(slice(start, start + length))
        out[tuple(target)] = x[tuple(source)]
        return out


@immutable
class Concat(Op):
    axis: int

    def infer(self, *parts: TensorType) -> TensorType:
        expect_same_dtype(*parts)
        expect_same_shape(*(part.with_shape(replaced(part.shape, self.axis, 1)) for part in parts))
        length = total(part.shape[self.axis] for part in parts)
        return parts[0].with_shape(replaced(parts[0].shape, self.axis, length))

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


def replaced(shape: Sequence[Size], axis: int, *sizes: Size) -> Shape:
    """`shape` with the size at `axis` replaced by any number of others."""
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def flatten(index: Index, shape: Shape) -> Size:
    flat: Size = 0
    for position, size in zip(index, shape):
        flat = flat * size + position
    return flat


def unflatten(flat: Size, shape: Shape) -> Index:
    quotients = [floor_div(flat, product(shape[axis + 1 :])) for axis in range(len(shape))]
    outer: list[Size] = [0, *quotients]
    return tuple(quotient - above * size for quotient, above, size in zip(quotients, outer, shape))


def reshape_groups(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Cut two shapes into the shortest runs of axes that hold equally many elements."""
    groups = []
    i = j = 0
    while i < len(old) or j < len(new):
        ends = ((a, b) for a in range(i, len(old) + 1) for b in range(j, len(new) + 1) if (a, b) != (i, j))
        matches = ((a, b) for a, b in ends if product(old[i:a]) == product(new[j:b]))
        a, b = next(matches, (len(old), len(new)))
        groups.append((slice(i, a), slice(j, b)))
        i, j = a, b
    return groups
