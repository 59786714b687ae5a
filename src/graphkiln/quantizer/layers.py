"""Finds the nodes whose weights can be quantised."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx

from graphkiln.ir.types import FLOAT32, Array
from graphkiln.quantizer.editing import DraftGraph, attribute, standard_op

LEAST_TABLE = 1024, 32
"""A Gather from fewer rows, or from shorter ones, is not worth it and may be no embedding at all."""


@dataclass(frozen=True)
class Layer:
    node: onnx.NodeProto
    weights: Array
    axis: int
    """The axis of the weights that has a scale at each position: the output channels, or a table's rows."""
    channel_bias: Array | None = None
    """What is added to each output channel, if the layer has a place for a bias and it is a plain vector."""

    @property
    def is_gemm(self) -> bool:
        return self.node.op_type in ("MatMul", "Gemm")

    @property
    def input_axis(self) -> int | None:
        """Where the activations have their channels. A Gemm that transposes them is too rare to count."""
        return None if attribute(self.node, "transA") else -1 if self.is_gemm else 1

    def by_input(self, numbers: Array) -> Array:
        """A number for each input channel of a Conv or a product, or one for all, laid out as the weights."""
        groups, shape = attribute(self.node, "group", 1), self.weights.shape
        outputs, inputs = shape[self.axis], shape[1 - self.axis]
        rows = np.broadcast_to(numbers, groups * inputs).reshape(groups, inputs).repeat(outputs // groups, 0)
        return np.moveaxis(rows.reshape(outputs, inputs, *[1] * len(shape[2:])), 0, self.axis)

    def reading(self, factors: Array) -> Self:
        """The layer that gives the same result, from input channels that are divided by these factors."""
        return replace(self, weights=self.weights * self.by_input(factors))

    def writing(self, factors: Array) -> Self:
        """The Conv whose output channels are divided by these factors."""
        assert self.channel_bias is not None
        return replace(self, weights=(self.weights.T / factors).T, channel_bias=self.channel_bias / factors)


def bias_of(node: onnx.NodeProto) -> str:
    return node.input[2] if node.input[2:] else ""


def as_layer(scope: DraftGraph, node: onnx.NodeProto) -> Layer | None:
    op_type = standard_op(node)
    if op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul", "Gather"):
        return None
    weights = scope.array(node.input[0 if op_type == "Gather" else 1])
    if weights is None or weights.dtype != FLOAT32 or not weights.size or not np.isfinite(weights).all():
        return None
    match op_type, weights.shape:
        case "Conv", _:
            return Layer(node, weights, 0, _channel_bias(scope, node, len(weights)))
        case ("ConvTranspose", _) | ("MatMul", (_, _)):
            return Layer(node, weights, 1)
        case "Gemm", _:
            axis = 0 if attribute(node, "transB") else 1
            return Layer(node, weights, axis, _channel_bias(scope, node, weights.shape[axis]))
        case "Gather", (rows, length) if rows >= LEAST_TABLE[0] and length >= LEAST_TABLE[1]:
            return Layer(node, weights, 0) if attribute(node, "axis", 0) == 0 else None
    return None


def _channel_bias(scope: DraftGraph, node: onnx.NodeProto, channels: int) -> Array | None:
    if attribute(node, "transA") or any(attribute(node, name, 1) != 1 for name in ("alpha", "beta")):
        return None
    bias = scope.array(bias_of(node)) if bias_of(node) else np.zeros(channels, FLOAT32)
    return bias if bias is not None and bias.shape == (channels,) and np.isfinite(bias).all() else None
