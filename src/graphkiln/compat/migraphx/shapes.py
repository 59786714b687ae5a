"""MIGraphX's description of a tensor: an element type, with lengths and strides or with ranges."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import ml_dtypes
import numpy as np

from graphkiln.errors import InputError, UnsupportedError
from graphkiln.ir.types import DType, dtype_name

_TYPES: dict[str, DType] = {
    "bool_type": np.dtype(np.bool_),
    "half_type": np.dtype(np.float16),
    "float_type": np.dtype(np.float32),
    "double_type": np.dtype(np.float64),
    "bf16_type": np.dtype(ml_dtypes.bfloat16),
    **{f"{u}int{bits}_type": np.dtype(f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)},
    **{
        f"fp8{kind}_type": np.dtype(getattr(ml_dtypes, f"float8_{kind}"))
        for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")
    },
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}

type_t = Enum("type_t", list(_TYPES))  # type: ignore[misc]


def type_name(dtype: DType | None) -> str:
    if dtype is None or dtype not in _NAMES:
        found = "values of an unknown type" if dtype is None else dtype_name(dtype)
        raise UnsupportedError(f"MIGraphX's API cannot describe {found}; use gk.compile")
    return _NAMES[dtype]


def _braced(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


@dataclass
class dynamic_dimension:
    min: int = 0
    max: int = 0
    optimals: set[int] = field(default_factory=set)

    def is_fixed(self) -> bool:
        return self.min == self.max

    def __str__(self) -> str:
        return f"[ {self.min}, {self.max}, {_braced(sorted(self.optimals))} ]"


UNBOUNDED = dynamic_dimension(0, sys.maxsize)


class shape:
    """Strides count elements. There is no rank 0: a scalar has one length of 1, with a stride of 0."""

    dynamic_dimension = dynamic_dimension
    type_t = type_t

    def __init__(
        self,
        type: Any = "float",
        lens: Sequence[int] = (1,),
        strides: Sequence[int] | None = None,
        dyn_dims: Sequence[Any] = (),
    ) -> None:
        name = type.name if isinstance(type, type_t) else str(type).removesuffix("_t")
        self._name = f"{name.removesuffix('_type')}_type"
        if self._name not in _TYPES:
            raise InputError(f"the type {type!r} is not known; choose from {list(_TYPES)}")
        self._dtype = _TYPES[self._name]
        self._ranges = [dynamic_dimension(**each) if isinstance(each, dict) else each for each in dyn_dims]
        if len(lens) == 0:
            lens, strides = [1], [0]
        self._lens = [int(length) for length in lens]
        usual = [math.prod(self._lens[axis + 1 :]) for axis in range(len(lens))]
        self._strides = usual if strides is None else [int(stride) for stride in strides]
        if len(self._strides) != len(lens) or min(*self._lens, *self._strides) < 0:
            raise InputError(f"{self} must have a stride for each length, and none that is negative")

    def type(self) -> Enum:
        return type_t[self._name]

    def type_string(self) -> str:
        return self._name

    def type_size(self) -> int:
        return self._dtype.itemsize

    def dynamic(self) -> bool:
        return bool(self._ranges)

    def dyn_dims(self) -> list[Any]:
        return list(self._ranges)

    def ndim(self) -> int:
        return len(self._ranges or self._lens)

    def lens(self) -> list[int]:
        if self._ranges:
            raise InputError(f"the shape {self} is dynamic, so it has no lengths or strides")
        return list(self._lens)

    def strides(self) -> list[int]:
        return [stride for _, stride in zip(self.lens(), self._strides)]

    def elements(self) -> int:
        return math.prod(self.lens())

    def bytes(self) -> int:
        """From the first element to the end of the last."""
        last = sum((length - 1) * stride for length, stride in zip(self.lens(), self._strides))
        return (last + 1) * self.type_size() if self.elements() else 0

    def packed(self) -> bool:
        return not self._ranges and self.bytes() == self.elements() * self.type_size()

    def transposed(self) -> bool:
        moving = [stride for stride in self._strides if stride]
        return moving != sorted(moving, reverse=True)

    def broadcasted(self) -> bool:
        return 0 in self._strides

    def scalar(self) -> bool:
        return not any(self._strides)

    def standard(self) -> bool:
        return self.packed() and not self.transposed()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, shape) and repr(self) == repr(other)

    def __repr__(self) -> str:
        parts = [self._ranges] if self._ranges else [self._lens, self._strides]
        return ", ".join([self._name, *map(_braced, parts)])
