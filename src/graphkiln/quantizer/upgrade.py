"""Brings a model to a form in which it can be quantised."""

from dataclasses import replace

import onnx
import onnx.inliner
from onnx import helper, shape_inference, version_converter

from graphkiln.errors import UnsupportedError
from graphkiln.frontends.onnx import Source
from graphkiln.frontends.onnx.support import opsets_of
from graphkiln.quantizer.editing import standard_op, with_outputs
from graphkiln.runtime.program import Program


def upgraded(source: Source, opset: int) -> Source:
    """The model without functions, and in this opset at least."""
    try:
        if source.proto.functions:
            source = replace(source, proto=onnx.inliner.inline_local_functions(source.proto))
        if opsets_of(source.proto.opset_import).get("", opset) < opset:
            source = replace(source, proto=version_converter.convert_version(_with_ranks(source), opset))
    except (RuntimeError, version_converter.ConvertError, shape_inference.InferenceError) as error:
        raise UnsupportedError(f"cannot bring the model to opset {opset}; export it again: {error}") from None
    return source


def _with_ranks(source: Source) -> onnx.ModelProto:
    """The converter wraps a Softmax of unknown rank in reshapes, which would hide attention from engines."""
    graph = source.proto.graph
    declared = {info.name for info in (*graph.input, *graph.output, *graph.value_info)}
    names = {node.input[0] for node in graph.node if standard_op(node) == "Softmax"} - declared
    probe = with_outputs(source, sorted(names))
    ranked = [
        helper.make_tensor_value_info(
            spec.name, helper.np_dtype_to_tensor_dtype(spec.dtype), [None] * len(spec.shape)
        )
        for spec in Program(probe.serialized()).outputs
        if spec.dtype is not None and spec.shape is not None
    ]
    probe.proto.graph.value_info.extend(ranked)
    del probe.proto.graph.output[:]
    probe.proto.graph.output.extend(graph.output)
    return probe.proto
