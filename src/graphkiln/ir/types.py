"""Element types and tensor types."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from graphkiln.errors import ModelError
from graphkiln.ir.immutable import immutable
from graphkiln.ir.size import MAX_AXIS_LENGTH, Shape, Size, product, symbols_of

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
STRING: DType = np.dtype(object)

MAX_AXES = 32
"""Parts of NumPy take no more."""


def is_float(dtype: DType) -> bool:
    return dtype.type.__name__.startswith(("float", "bfloat"))


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu" or dtype.type.__name__.startswith(("int", "uint"))


def is_signed(dtype: DType) -> bool:
    return is_integer(dtype) and not dtype.name.startswith("u")


def extremes(dtype: DType) -> tuple[float, float]:
    """The values below and above all others of a type."""
    if is_integer(dtype):
        bits = int(dtype.name.removeprefix("u").removeprefix("int"))
        return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if is_signed(dtype) else (0, 2**bits - 1)
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)


@cache
def dtype_name(dtype: DType) -> str:
    return "string" if dtype == STRING else dtype.name


def show(shape: Sequence[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def shape_problem(shape: Sequence[Size]) -> str | None:
    """Why no tensor can have this shape, whatever its symbols stand for.

    Within these limits, no count of bytes and no stride overflows 64 bits. An empty tensor has strides too.
    """
    if len(shape) > MAX_AXES:
        return f"a tensor would have {len(shape)} axes, but the limit is {MAX_AXES}"
    least = 1
    for size in shape:
        least *= max(size if isinstance(size, int) else size.low, 1)
    return f"the shape {show(shape)} is too large for any memory" if least > MAX_AXIS_LENGTH else None


@immutable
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


Container: TypeAlias = Literal["optional", "sequence", "map"]
PartialShape: TypeAlias = tuple[Size | None, ...]
"""A shape in which None stands for a size that is not known."""


@immutable
class BoxType(TensorType):
    """A sequence, an optional or a map: a scalar that holds one Python object, for host steps to work on.

    The object is a list of tensors or of maps, or else a dict. An optional tensor is a list of one, and an
    empty optional is None. Nothing changes the object once it is in its box.
    """

    dtype: DType = STRING
    shape: Shape = ()
    containers: tuple[Container, ...] = ("sequence",)
    """From the outside in."""
    element: DType = FLOAT32
    partial_shapes: tuple[PartialShape, ...] = ()
    """For each rank that the tensors inside may have, what all of that rank have in common."""

    def holding(self, *items: TensorType) -> BoxType:
        """This type, with room for these tensors too."""
        found = self
        for item in items:
            alone = replace(self, element=item.dtype, partial_shapes=())
            found = found.joined(alone.admitting(item.shape))
        return found

    def admitting(self, *shapes: Sequence[Size | None]) -> BoxType:
        by_rank = {len(partial_shape): partial_shape for partial_shape in self.partial_shapes}
        for shape in shapes:
            # A box may outlive the symbols that a loop or a branch binds.
            lasting = [
                None if n is None or any(s.kind == "data" for s in symbols_of(n)) else n for n in shape
            ]
            others = by_rank.get(len(shape), lasting)
            by_rank[len(shape)] = tuple(n if n == other else None for n, other in zip(lasting, others))
        return replace(self, partial_shapes=tuple(by_rank[rank] for rank in sorted(by_rank)))

    def joined(self, other: BoxType) -> BoxType:
        """The type of a box that has either type. One that is certainly empty suits any element type."""
        elements = {type_.element for type_ in (self, other) if type_.partial_shapes} or {self.element}
        if len(elements) > 1 or self.containers[-1] != other.containers[-1]:
            raise ModelError(f"{self} and {other} do not go together")
        widest = max(self.containers, other.containers, key=len)
        return replace(self, containers=widest, element=elements.pop()).admitting(*other.partial_shapes)

    def __repr__(self) -> str:
        shapes = " or ".join(
            show(["?" if n is None else n for n in partial_shape]) for partial_shape in self.partial_shapes
        )
        return " of ".join([*self.containers, dtype_name(self.element) + shapes])


def box(contents: object) -> Array:
    boxed = np.empty((), STRING)
    boxed[()] = contents
    return boxed
