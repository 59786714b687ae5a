"""Element types and tensor types."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from graphkiln.ir.size import Shape, Size, product

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
STRING: DType = np.dtype(object)


def is_float(dtype: DType) -> bool:
    return dtype.type.__name__.startswith(("float", "bfloat"))


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu" or dtype.type.__name__.startswith(("int", "uint"))


def is_signed(dtype: DType) -> bool:
    return is_integer(dtype) and ml_dtypes.iinfo(dtype).min < 0


def extremes(dtype: DType) -> tuple[float, float]:
    """The values below and above all others of a type."""
    if is_integer(dtype):
        info = ml_dtypes.iinfo(dtype)
        return int(info.min), int(info.max)
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)


def dtype_name(dtype: DType) -> str:
    return "string" if dtype == STRING else dtype.name


def show(shape: Sequence[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        return product(self.shape)

    def with_shape(self, shape: Sequence[Size]) -> TensorType:
        return TensorType(self.dtype, tuple(shape))

    def __repr__(self) -> str:
        return dtype_name(self.dtype) + show(self.shape)
