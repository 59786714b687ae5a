"""Reads what a model declares about its inputs and outputs."""

from collections import Counter
from collections.abc import Mapping
from numbers import Integral

import onnx

from graphkiln.errors import InputError, ModelError, UnsupportedError
from graphkiln.frontends.onnx.source import dtype_of
from graphkiln.ir.signature import Signature, TensorSpec
from graphkiln.ir.types import Container

_NESTINGS = {("optional",), ("sequence",), ("map",), ("optional", "sequence"), ("sequence", "map")}


def read_signature(graph: onnx.GraphProto, dims: Mapping[str, int]) -> Signature:
    """`dims` fixes named sizes."""
    named = {str(dim.dim_param) for info in graph.input for dim in info.type.tensor_type.shape.dim} - {""}
    for name, size in dims.items():
        if name not in named:
            raise InputError(f"no input has a size named {name!r}; the names are {sorted(named)}")
        if not isinstance(size, Integral) or size < 0:
            raise InputError(f"the size {name!r} must be a whole number, not {size!r}")
    initialized = {tensor.name for tensor in graph.initializer}
    initialized |= {sparse.values.name for sparse in graph.sparse_initializer}
    inputs = [read_spec(info.name, info.type, dims) for info in graph.input]
    for name, count in Counter(spec.name for spec in inputs).items():
        if count > 1:
            raise ModelError(f"{count} inputs have the name {name!r}")
    for spec in inputs:
        if spec.dtype is None:
            raise ModelError(f"the input {spec.name!r} has no element type")
    return Signature(
        tuple(spec for spec in inputs if spec.name not in initialized),
        tuple(spec for spec in inputs if spec.name in initialized),
        tuple(read_spec(info.name, info.type, dims) for info in graph.output),
    )


def read_spec(name: str, declared: onnx.TypeProto, dims: Mapping[str, int] | None = None) -> TensorSpec:
    containers, tensor = _unwrap(name, declared)
    shape = tuple(_size(dim, dims or {}) for dim in tensor.shape.dim) if tensor.HasField("shape") else None
    return TensorSpec(name, dtype_of(tensor.elem_type) if tensor.elem_type else None, shape, containers)


def _size(dim: onnx.TensorShapeProto.Dimension, dims: Mapping[str, int]) -> int | str | None:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return int(dims[dim.dim_param]) if dim.dim_param in dims else str(dim.dim_param) or None


def _unwrap(name: str, declared: onnx.TypeProto) -> tuple[tuple[Container, ...], onnx.TypeProto.Tensor]:
    container: Container
    match kind := declared.WhichOneof("value"):
        case "tensor_type" | None:
            return (), declared.tensor_type
        case "optional_type":
            container, inner = "optional", declared.optional_type.elem_type
        case "sequence_type":
            container, inner = "sequence", declared.sequence_type.elem_type
        case "map_type":
            container, inner = "map", declared.map_type.value_type
        case _:
            raise UnsupportedError(f"{name!r} is of the kind '{kind}', which is not supported")
    containers, tensor = _unwrap(name, inner)
    if (containers := (container, *containers)) not in _NESTINGS:
        raise UnsupportedError(f"{name!r} is a {' of '.join(containers)}, which no operator takes")
    return containers, tensor
