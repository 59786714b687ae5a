"""Operators that a function body defines: the model's own, and those of ONNX that have no importer."""

from collections.abc import Mapping, Sequence

import onnx
from onnx import helper

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import canonical_domain
from graphkiln.ir.module import Value


class LocalFunctions:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {(canonical_domain(f.domain), f.name, f.overload): f for f in model.functions}

    def find(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._functions.get((canonical_domain(node.domain), node.op_type, node.overload))


def function_schema(node: onnx.NodeProto, opsets: Mapping[str, int]) -> onnx.defs.OpSchema | None:
    """The node's schema, if it comes with a body."""
    domain = canonical_domain(node.domain)
    if not onnx.defs.has(str(node.op_type), opsets.get(domain, 1), str(domain)):
        return None
    schema = onnx.defs.get_schema(node.op_type, opsets.get(domain, 1), domain)
    return schema if body_opsets(schema) else None


def standard_body(
    schema: onnx.defs.OpSchema, node: onnx.NodeProto, inputs: Sequence[Value | None], opset: int
) -> onnx.FunctionProto:
    """The schema's body for this node and these inputs, with the defaults of its attributes."""
    versions = body_opsets(schema)
    version = max((version for version in versions if version <= opset), default=min(versions))
    if schema.has_function:  # type: ignore[attr-defined]
        encoded = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        types = [_type_proto(value).SerializeToString() for value in inputs]
        build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
        try:
            encoded = build(version, node.SerializeToString(), types)
        except onnx.shape_inference.InferenceError as error:
            raise ModelError(str(error)) from None
    if not encoded:
        raise ModelError("ONNX does not define the operator for these inputs and attributes")
    body = onnx.FunctionProto.FromString(encoded)
    body.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    return body


def body_opsets(schema: onnx.defs.OpSchema) -> list[int]:
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]  # type: ignore[attr-defined]


def _type_proto(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)
