"""What a model declares about its inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral

import onnx

from graphkiln.errors import InputError, ModelError, UnsupportedError
from graphkiln.importer.source import dtype_of
from graphkiln.ir.types import DType, dtype_name, show


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a model.

    A size is an integer, the name of a size that varies, or None if it varies and has no name. The whole
    shape is None if even the rank is open. The element type is None for an output that declares none.
    """

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        shape = (
            "[...]" if self.shape is None else show(["?" if size is None else size for size in self.shape])
        )
        return f"{self.name}: {'?' if self.dtype is None else dtype_name(self.dtype)}{shape}"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    defaulted: tuple[TensorSpec, ...]
    """Inputs that have an initializer, which is a constant until a caller feeds them."""
    outputs: tuple[TensorSpec, ...]

    @classmethod
    def read(cls, graph: onnx.GraphProto, dims: Mapping[str, int]) -> Signature:
        """`dims` fixes named sizes."""
        named = {dim.dim_param for info in graph.input for dim in info.type.tensor_type.shape.dim} - {""}
        for name, size in dims.items():
            if name not in named:
                raise InputError(f"no input has a size named {name!r}; the names are {sorted(named)}")
            if not isinstance(size, Integral) or size < 0:
                raise InputError(f"the size {name!r} must be a whole number, not {size!r}")
        initialized = {tensor.name for tensor in graph.initializer}
        initialized |= {sparse.values.name for sparse in graph.sparse_initializer}
        inputs = [_spec(info, dims) for info in graph.input]
        for spec in inputs:
            if spec.dtype is None:
                raise ModelError(f"the input {spec.name!r} has no element type")
        return cls(
            tuple(spec for spec in inputs if spec.name not in initialized),
            tuple(spec for spec in inputs if spec.name in initialized),
            tuple(_spec(info, dims) for info in graph.output),
        )


def _spec(info: onnx.ValueInfoProto, dims: Mapping[str, int]) -> TensorSpec:
    if (kind := info.type.WhichOneof("value")) not in ("tensor_type", None):
        raise UnsupportedError(f"{info.name!r} is of the kind '{kind}', but only tensors are supported")
    tensor = info.type.tensor_type
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else int(dims[dim.dim_param])
        if dim.dim_param in dims
        else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
    return TensorSpec(info.name, dtype, shape if tensor.HasField("shape") else None)
