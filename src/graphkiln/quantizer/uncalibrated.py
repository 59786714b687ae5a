"""The forms of a layer that need no data. Each adds nodes to a scope, and returns the layer's new output."""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from graphkiln.ir.types import FLOAT32, Array
from graphkiln.quantizer.editing import DraftGraph, attribute
from graphkiln.quantizer.layers import Layer, bias_of
from graphkiln.quantizer.rounding import BLOCK, to_int4, to_int8

INT8_ARITHMETIC = 4
"""The `accuracy_level` that lets MatMulNBits quantise its other operand as it runs."""


def dynamic_int8(scope: DraftGraph, layer: Layer) -> str:
    return _product(scope, layer, _integer_product) if layer.is_gemm else _stored_as_int8(scope, layer)


def int4(scope: DraftGraph, layer: Layer) -> str:
    return _product(scope, layer, _block_product) if layer.is_gemm else _stored_as_int8(scope, layer)


def _product(scope: DraftGraph, layer: Layer, multiply: Callable[[DraftGraph, str, Array, str], str]) -> str:
    """A Gemm is a MatMul with something before and after it."""
    node = layer.node
    left = scope.add("Transpose", node.input[0]) if attribute(node, "transA") else node.input[0]
    right = np.moveaxis(layer.weights, layer.axis, 1) * attribute(node, "alpha", 1.0)
    result = multiply(scope, left, right, node.input[1])
    bias, beta = bias_of(node), attribute(node, "beta", 1.0)
    if not bias or beta == 0:
        return result
    if beta != 1:
        bias = scope.add("Mul", bias, scope.draft.constant(np.array(beta, FLOAT32), "beta"))
    return scope.add("Add", result, bias)


def _integer_product(scope: DraftGraph, left: str, right: Array, name: str) -> str:
    codes, scales = to_int8(right, 1)
    left_codes, left_scale, zero_point = scope.add_once("DynamicQuantizeLinear", left, outputs=3)
    scale = scope.add("Mul", left_scale, scope.draft.constant(scales.ravel(), f"{name}:scale"))
    sums = scope.add("MatMulInteger", left_codes, scope.draft.constant(codes, f"{name}:int8"), zero_point)
    return scope.add("Mul", scope.add("Cast", sums, to=TensorProto.FLOAT), scale)


def _block_product(scope: DraftGraph, left: str, right: Array, name: str) -> str:
    packed, scales = to_int4(np.ascontiguousarray(right.T))
    return scope.add(
        "MatMulNBits",
        left,
        scope.draft.constant(packed, f"{name}:int4"),
        scope.draft.constant(scales, f"{name}:scale"),
        domain="com.microsoft",
        K=right.shape[0],
        N=right.shape[1],
        bits=4,
        block_size=BLOCK,
        accuracy_level=INT8_ARITHMETIC,
    )


def _stored_as_int8(scope: DraftGraph, layer: Layer) -> str:
    """The file shrinks, but the arithmetic stays in float. A table widens only the rows asked for."""

    def widened(codes: str, scales: str) -> str:
        return scope.add("Mul", scope.add("Cast", codes, to=TensorProto.FLOAT), scales)

    node, is_table = layer.node, layer.node.op_type == "Gather"
    name = node.input[0 if is_table else 1]
    codes, scales = to_int8(layer.weights, layer.axis)
    parts = scope.draft.constant(codes, f"{name}:int8"), scope.draft.constant(scales, f"{name}:scale")
    if is_table:
        return widened(*(scope.add_like(node, part) for part in parts))
    return scope.add_like(node, node.input[0], widened(*parts))
