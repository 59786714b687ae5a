"""Matrix multiplications and convolutions."""

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Op
from graphkiln.ir.size import Shape
from graphkiln.ir.types import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT32,
    UINT64,
    Array,
    DType,
    TensorType,
    dtype_name,
)
from graphkiln.ops.rules import expect, integers
from graphkiln.ops.views import Pad, Windows

_NARROW_SUMS = {
    ("uint8", "int8"): INT32,
    ("int8", "int8"): INT32,
    ("int16", "int16"): INT32,
    ("bfloat16", "bfloat16"): FLOAT32,
    ("float16", "float16"): FLOAT32,
    ("float32", "float16"): FLOAT32,
}
"""Only passes emit these. For a CPU the rhs is integers or a constant, and K fills whole 32-bit words."""


def sum_type(lhs: DType, rhs: DType) -> DType:
    is_wide = lhs == rhs and lhs in (FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64)
    dtype = lhs if is_wide else _NARROW_SUMS.get((lhs.name, rhs.name))
    if dtype is None:
        raise ModelError(f"{dtype_name(lhs)} cannot be multiplied by {dtype_name(rhs)} in a product")
    return dtype


@immutable
class MatMul(Op):
    """`[*batch, M, K]` times `[*batch, K, N]`."""

    def infer(self, lhs: TensorType, rhs: TensorType) -> TensorType:
        fits = lhs.rank == rhs.rank >= 2 and (*lhs.shape[:-2], lhs.shape[-1]) == rhs.shape[:-1]
        expect(fits, f"{lhs} cannot be multiplied by {rhs}")
        return TensorType(sum_type(lhs.dtype, rhs.dtype), (*lhs.shape[:-1], rhs.shape[-1]))

    def evaluate(self, lhs: Array, rhs: Array) -> Array:
        dtype = sum_type(lhs.dtype, rhs.dtype)
        return np.asarray(lhs.astype(dtype, copy=False) @ rhs.astype(dtype, copy=False))


@immutable
class Conv(Op):
    """Correlate `[N, C, *image]` with `[M, C / groups, *window]`, giving `[N, M, *positions]`.

    The first window starts `before` ahead of the image, and whatever lies outside the image is zero.
    """

    positions: Shape
    before: Shape
    strides: Shape
    dilations: Shape
    groups: int = 1
    tile: int = 1
    """How many outputs along each axis Winograd's method computes together. Floats round otherwise."""

    def infer(self, x: TensorType, weights: TensorType) -> TensorType:
        expect(x.rank == weights.rank == len(self.positions) + 2, f"{x} cannot be convolved with {weights}")
        return TensorType(sum_type(x.dtype, weights.dtype), (x.shape[0], weights.shape[0], *self.positions))

    def padding(self, x: Shape, window: Shape) -> Pad:
        """The padding after which every window lies inside the image."""
        parts = zip(self.positions, self.strides, window, self.dilations)
        image = tuple(
            (count - 1) * stride + (taps - 1) * dilation + 1 for count, stride, taps, dilation in parts
        )
        return Pad((0, 0, *self.before), x[:2] + image)

    def windows(self, window: Shape) -> Windows:
        return Windows(self.positions, window, self.strides, self.dilations)

    def evaluate(self, x: Array, weights: Array) -> Array:
        dtype = sum_type(x.dtype, weights.dtype)
        x, weights = x.astype(dtype, copy=False), weights.astype(dtype, copy=False)
        maps, channels, *window = weights.shape
        out = np.zeros((len(x), maps, *integers(self.positions)), x.dtype)
        if out.size == 0 or weights.size == 0:
            return out
        padded = self.padding(x.shape, tuple(window)).evaluate(x, np.zeros((), x.dtype))
        patches = self.windows(tuple(window)).evaluate(padded)
        flat = out.reshape(len(x), self.groups, maps // self.groups, -1)
        for tap in np.ndindex(*window):
            matrix = weights[(..., *tap)].reshape(self.groups, -1, channels)
            pixels = patches[(..., *tap)].reshape(len(x), self.groups, channels, -1)
            flat += np.ascontiguousarray(matrix) @ np.ascontiguousarray(pixels)
        return out
