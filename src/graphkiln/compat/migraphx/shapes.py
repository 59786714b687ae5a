"""MIGraphX's description of a tensor: an element type, with lengths and strides or with ranges."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from graphkiln.compat.migraphx.errors import InputError, UnsupportedError
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.types import DType, dtype_name

_TYPES: dict[str, DType] = {
    f"{name}_type": np.dtype(dtype)
    for name, dtype in {
        "bool": np.bool_,
        "half": np.float16,
        "float": np.float32,
        "double": np.float64,
        **{name: name for name in ("uint8", "int8", "uint16", "int16", "int32", "int64", "uint32", "uint64")},
        "fp8e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
        "fp8e4m3fn": ml_dtypes.float8_e4m3fn,
        "fp8e5m2": ml_dtypes.float8_e5m2,
        "bf16": ml_dtypes.bfloat16,
        "fp8e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    }.items()
}
"""In the order of MIGraphX's numbers for them."""
FP8_TYPES = [dtype for name, dtype in _TYPES.items() if name.startswith("fp8")]
_NAMES = {dtype: name for name, dtype in _TYPES.items()}

type_t = IntEnum("type_t", list(_TYPES), start=0)  # type: ignore[misc]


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
Ranges: TypeAlias = dict[str, dynamic_dimension]
"""By the names of the sizes that are open."""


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
        permutation: Sequence[int] | None = None,
    ) -> None:
        """`permutation` lists the axes as they lie in memory, the slowest first."""
        name = next((each.name for each in type_t if each == type), str(type).removesuffix("_t"))
        self._name = f"{name.removesuffix('_type')}_type"
        if self._name not in _TYPES:
            raise InputError(f"the type {type!r} is not known; choose from {list(_TYPES)}")
        self._dtype = _TYPES[self._name]
        self._ranges = [dynamic_dimension(**each) if isinstance(each, dict) else each for each in dyn_dims]
        if len(lens) == 0:
            lens, strides = [1], [0]
        self._lens = [int(length) for length in lens]
        order = list(range(len(lens)) if permutation is None else permutation)
        if sorted(order) != list(range(len(lens))):
            raise InputError(f"{order} is not a permutation of the axes of {self._lens}")
        usual = [math.prod(self._lens[a] for a in order[order.index(axis) + 1 :]) for axis in sorted(order)]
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


def shape_of(spec: TensorSpec, ranges: Ranges) -> shape:
    if spec.containers:
        raise UnsupportedError(f"MIGraphX's API cannot describe {spec}; use gk.compile")
    sizes = [
        dynamic_dimension(size, size) if isinstance(size, int) else ranges.get(str(size), UNBOUNDED)
        for size in spec.shape or ()
    ]
    if all(each.is_fixed() for each in sizes):
        return shape(type_name(spec.dtype), [each.min for each in sizes])
    return shape(type_name(spec.dtype), dyn_dims=sizes)
