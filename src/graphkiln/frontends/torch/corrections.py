"""Translations that replace the exporter's own, where those do not mean what PyTorch does."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir
import torch
from onnx_ir.convenience import get_const_tensor
from onnxscript import BOOL, DOUBLE, UINT8
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention
from onnxscript.onnx_types import TensorType
from torch.onnx._internal.exporter._core import torch_dtype_to_onnx_dtype
from torch.utils._pytree import tree_leaves


def _attention(
    query: TensorType,
    key: TensorType,
    value: TensorType,
    attn_mask: TensorType | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> TensorType:
    """A query that sees no key gives zeros. The exporter gives NaN, or the mean of all the values."""
    options = dropout_p, is_causal, scale, enable_gqa
    if attn_mask is None:
        return aten_scaled_dot_product_attention(query, key, value, None, *options)
    zero, hidden = (op.CastLike(op.Constant(value_float=x), query) for x in (0.0, -math.inf))
    bias = (
        op.Where(attn_mask, zero, hidden) if attn_mask.dtype == BOOL.dtype else op.CastLike(attn_mask, query)
    )
    is_seen = op.Cast(op.Not(op.Equal(bias, hidden)), to=UINT8.dtype)
    sees_any = op.Cast(op.ReduceMax(is_seen, [-1]), to=BOOL.dtype)
    return op.Where(sees_any, aten_scaled_dot_product_attention(query, key, value, bias, *options), zero)


def _squeeze(self: TensorType, dim: int) -> TensorType:
    """An axis of another length stays. Tracing has made any length of 1 an integer."""
    x: Any = self
    return op.Squeeze(x, [dim]) if len(x.shape) and x.shape[dim] == 1 else op.Identity(x)


CORRECTIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
    torch.ops.aten.squeeze.dim: _squeeze,
}


def restore_output_types(translated: torch.onnx.ONNXProgram) -> None:
    """The exporter sums halves as floats and casts the result back, but not where that is an output."""
    graph, traced = translated.model.graph, translated.exported_program.graph.output_node().args[0]
    nodes = [x for x in traced if isinstance(x, torch.fx.Node)]
    for position, (value, node) in enumerate(zip(list(graph.outputs), nodes, strict=True)):
        is_cast = node.target == torch.ops.prims.convert_element_type.default
        if is_cast and value.dtype != (dtype := torch_dtype_to_onnx_dtype(node.meta["val"].dtype)):
            output = onnx_ir.val(value.name, dtype, value.shape)
            value.name = f"{value.name} before its cast"
            graph.append(onnx_ir.node("Cast", [value], {"to": dtype}, outputs=[output]))
            graph.outputs[position] = output


def restore_doubles(translated: torch.onnx.ONNXProgram) -> None:
    """The exporter makes a float of a number in the program, and only then casts it to a double."""
    for graph in translated.model.graph, *translated.model.functions.values():
        for cast in (node for node in graph if node.op_type in ("Cast", "CastLike") and "node" in node.meta):
            like = cast.inputs[1].dtype if cast.op_type == "CastLike" else cast.attributes.get_int("to")
            if like != DOUBLE.dtype or (rounded := get_const_tensor(cast.inputs[0])) is None:
                continue
            numbers = tree_leaves((cast.meta["node"].args, cast.meta["node"].kwargs))
            for number in (x for x in numbers if isinstance(x, float)):
                if np.array_equal(rounded.numpy(), torch.tensor(number, dtype=torch.float32).numpy()):
                    exact = onnx_ir.node("Constant", [], {"value": onnx_ir.tensor(np.array(number))})
                    exact.outputs[0].name = f"{cast.outputs[0].name} as it was written"
                    graph.insert_before(cast, exact)
                    cast.replace_input_with(0, exact.outputs[0])
                    break
