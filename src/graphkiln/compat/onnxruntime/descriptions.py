"""A model's inputs, outputs and metadata, as ONNX Runtime spells them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.types import DType, dtype_name

if TYPE_CHECKING:
    import onnx

_SPELLINGS = {
    "float32": "float",
    "float64": "double",
    "float4_e2m1fn": "float4e2m1",
    "float8_e8m0fnu": "float8e8m0",
}


def tensor_type(dtype: DType | None) -> str:
    name = "undefined" if dtype is None else dtype_name(dtype)
    return f"tensor({_SPELLINGS.get(name, name.replace('_', ''))})"


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, spec: TensorSpec, key_types: Mapping[str, str]) -> NodeArg:
        """As in ONNX Runtime, an unknown rank looks like that of a scalar."""
        type_ = tensor_type(spec.dtype)
        for container in reversed(spec.containers):
            key = f"{key_types[spec.name]}," if container == "map" else ""
            type_ = f"{container.replace('sequence', 'seq')}({key}{type_})"
        is_tensor = spec.containers in ((), ("optional",))
        return cls(spec.name, type_, list(spec.shape or ()) if is_tensor else [])


def key_types(graph: onnx.GraphProto) -> dict[str, str]:
    """Those of the inputs and outputs that are maps, or sequences of them."""
    import onnx

    return {
        info.name: onnx.TensorProto.DataType.Name(
            info.type.map_type.key_type or info.type.sequence_type.elem_type.map_type.key_type
        ).lower()
        for info in (*graph.input, *graph.output)
    }


def merged(declared: TensorSpec, inferred: TensorSpec, symbols: Collection[object]) -> TensorSpec:
    """An output as the file spells it, but with the integers that are known, and inputs' symbols in gaps."""
    if inferred.shape is None:
        return replace(inferred, shape=declared.shape)
    known = [size if isinstance(size, int) or size in symbols else None for size in inferred.shape]
    if declared.shape is None:
        return replace(inferred, shape=tuple(known))
    if len(declared.shape) != len(known):
        return replace(inferred, shape=declared.shape)
    pairs = zip(declared.shape, known)
    return replace(inferred, shape=tuple(b if a is None or isinstance(b, int) else a for a, b in pairs))


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @classmethod
    def of(cls, proto: onnx.ModelProto) -> ModelMetadata:
        return cls(
            proto.producer_name,
            proto.graph.name,
            proto.domain,
            proto.doc_string,
            proto.graph.doc_string,
            proto.model_version if proto.HasField("model_version") else 2**63 - 1,
            {entry.key: entry.value for entry in proto.metadata_props},
        )
