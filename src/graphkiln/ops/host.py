"""Primitives that are too rare to deserve a kernel. Every target runs their NumPy meaning."""

import io
from decimal import Decimal
from typing import Literal

import numpy as np

from graphkiln.errors import InputError, needs_extra
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Op
from graphkiln.ir.size import Symbol
from graphkiln.ir.types import FLOAT32, FLOAT64, INT64, STRING, UINT8, Array, DType, TensorType, is_float
from graphkiln.ops.rules import expect


@immutable
class Determinant(Op):
    """`[*batch, N, N]` becomes `[*batch]`."""

    def infer(self, x: TensorType) -> TensorType:
        square = x.rank >= 2 and x.shape[-1] == x.shape[-2]
        expect(square and is_float(x.dtype), f"{x} is not a stack of square matrices of floats")
        return x.with_shape(x.shape[:-2])

    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.linalg.det(x.astype(FLOAT64))).astype(x.dtype)


@immutable
class Inverse(Op):
    """Of each matrix in a stack. A singular one gives NaN throughout."""

    def infer(self, x: TensorType) -> TensorType:
        Determinant().infer(x)
        return x

    def evaluate(self, x: Array) -> Array:
        wide = x.astype(FLOAT64)
        wide[np.linalg.slogdet(wide).sign == 0] = np.nan
        return np.linalg.inv(wide).astype(x.dtype)


@immutable
class DistinctRows(Op):
    """Groups the equal rows of a matrix, and numbers the `count` groups in ascending order.

    The results are each group's first row, each row's group, and each group's size. NaN equals NaN here.
    """

    count: Symbol

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        expect(x.rank == 2, f"{x} is not a matrix")
        return tuple(TensorType(INT64, (size,)) for size in (self.count, x.shape[0], self.count))

    def evaluate(self, x: Array) -> tuple[Array, ...]:
        x = x.astype(FLOAT64) if is_float(x.dtype) else x
        if x.shape[1] == 1:
            _, groups, sizes = np.unique(x[:, 0], return_inverse=True, return_counts=True)
        else:  # NumPy compares whole rows only for plain numbers, so each element is replaced by its rank.
            ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
            _, groups, sizes = np.unique(ranks, return_inverse=True, return_counts=True, axis=0)
        firsts = np.full(len(sizes), len(x))
        # For these, `unique` would need a stable sort.
        np.minimum.at(firsts, groups.ravel(), np.arange(len(x)))
        return firsts, groups.ravel(), sizes

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.count,)


@immutable
class Format(Op):
    """Numbers as text. Floats get eight significant digits."""

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(STRING, x.shape)

    def evaluate(self, x: Array) -> Array:
        if is_float(x.dtype):
            texts = [f"{float(item):.8g}".replace("nan", "NaN").replace("inf", "INF") for item in x.flat]
        else:
            texts = [str(int(item)) for item in x.flat]
        return np.array(texts, STRING).reshape(x.shape)


@immutable
class Parse(Op):
    """Text as float64, int64 or uint64. An integer drops any fraction."""

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        expect(x.dtype == STRING, f"{x} is not text")
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        return np.array([self._number(text) for text in x.flat], self.dtype).reshape(x.shape)

    def _number(self, text: str) -> float:
        try:
            if self.dtype == FLOAT64:
                return float(text)
            if np.iinfo(self.dtype).min <= Decimal(text) <= np.iinfo(self.dtype).max:
                return int(Decimal(text))
        except (ValueError, ArithmeticError):
            pass
        raise InputError(f"the text {text!r} is not a number that fits in {self.dtype.name}")


@immutable
class Fourier(Op):
    """The fast Fourier transform of `[*batch, N, 2]`, whose last axis holds real and imaginary parts."""

    inverse: bool

    def infer(self, x: TensorType) -> TensorType:
        fits = x.rank >= 2 and x.shape[-1] == 2 and x.dtype in (FLOAT32, FLOAT64)
        expect(fits, f"{x} does not hold complex signals")
        return x

    def evaluate(self, x: Array) -> Array:
        signals = np.ascontiguousarray(x).view(f"c{2 * x.itemsize}")
        return (np.fft.ifft if self.inverse else np.fft.fft)(signals, axis=-2).view(x.dtype)


@immutable
class DecodeImage(Op):
    """The bytes of an image file as `[height, width, channels]`. What cannot be decoded has no pixels."""

    height: Symbol
    width: Symbol
    channels: Literal[1, 3]

    def infer(self, x: TensorType) -> TensorType:
        expect(x.dtype == UINT8 and x.rank == 1, f"{x} is not a vector of bytes")
        return x.with_shape((self.height, self.width, self.channels))

    def evaluate(self, x: Array) -> Array:
        with needs_extra("images", "decoding an image"):
            from PIL import Image
        formats = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
        try:
            with Image.open(io.BytesIO(x.tobytes()), formats=formats) as image:
                return np.atleast_3d(np.array(image.convert("L" if self.channels == 1 else "RGB")))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            return np.zeros((0, 0, self.channels), UINT8)

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.height, self.width
