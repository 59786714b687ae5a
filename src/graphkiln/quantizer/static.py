"""Static int8 in QDQ form: a node that is to run on integers reads its operands through DequantizeLinear."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import onnx

from graphkiln.frontends.onnx.support import node_name
from graphkiln.ir.types import FLOAT32, INT32, UINT8, Array
from graphkiln.quantizer.calibration import Samples, calibrate
from graphkiln.quantizer.editing import DraftGraph, standard_op
from graphkiln.quantizer.equalize import factors_for, find_families
from graphkiln.quantizer.layers import Layer, as_layer
from graphkiln.quantizer.rounding import Range, filters_to_int8

LAYERS = "Conv", "Gemm", "MatMul"
SELECTING = "MaxPool", "Flatten", "Reshape"
"""Their results are some of their operand's values, so the result's range can serve both."""
LINKS = *SELECTING, "Add", "Concat", "AveragePool", "GlobalAveragePool", "ReduceMean"
"""Between layers these read 8 bits too, so that no tensor on the way has to be stored in float."""
EPILOGUES = "Relu", "Clip", "LeakyRelu", "HardSwish", "BatchNormalization", "Identity"
"""An engine applies these before it quantises the result of the node that they follow."""

MAX_BIAS = 2**30
"""Half of int32 is left for the products."""


def _activations(node: onnx.NodeProto) -> Sequence[str]:
    return node.input if node.op_type in ("Add", "Concat") else node.input[:1]


def _between_layers(nodes: Sequence[onnx.NodeProto], layers: Collection[str]) -> set[str]:
    """The values on the way from a convolution, through links and epilogues, to another layer."""
    downstream = {node.output[0] for node in nodes if node.op_type == "Conv" and node.output[0] in layers}
    for node in nodes:
        is_passage = standard_op(node) in LINKS + EPILOGUES and len(node.output) == 1
        if is_passage and downstream.issuperset(_activations(node)):
            downstream.add(node.output[0])
    between: set[str] = set()
    for node in reversed(nodes):
        if any(name in layers or name in between for name in node.output):
            between |= downstream.intersection(_activations(node))
    return between


class StaticInt8:
    """The nodes of a main graph that are to run on integers, and how to round what they read."""

    def __init__(self, scope: DraftGraph, exclude: Collection[str], samples: Samples) -> None:
        nodes = [node for node in scope.old_nodes if node_name(node) not in exclude]
        found = (as_layer(scope, node) for node in nodes if standard_op(node) in LAYERS)
        layers = {layer.node.output[0]: layer for layer in found if layer}
        between = _between_layers(nodes, layers)
        links = [node for node in nodes if standard_op(node) in LINKS and node.output[0] in between]
        self._outputs = {*layers, *(node.output[0] for node in links)}
        reads = Counter(name for node in nodes if self.covers(node) for name in _activations(node))
        summands = (name for node in links if node.op_type == "Add" for name in node.input)
        self._unrounded = {name for name in summands if name in layers and reads[name] == 1}
        """An engine adds a residual to a layer's sums before it stores them, so these need no codes."""

        families = [family for family in find_families(scope, layers.values()) if family & reads.keys()]
        self._written_evenly = set[str]().union(*families)
        axes: dict[str, int | None] = dict.fromkeys(self._written_evenly, 1)
        for layer in layers.values():
            if axes.setdefault(layer.node.input[0], layer.input_axis) != layer.input_axis:
                axes[layer.node.input[0]] = None
        self._statistics = calibrate(scope.draft.source, {name: axes.get(name) for name in reads}, samples)

        # What is in float anyway can be evened out by a Mul of its own.
        floats = reads.keys() - between - self._written_evenly
        families += [{name} for name in floats if axes[name] is not None]
        self._factors: dict[str, Array] = {}
        for family in families:
            factors = factors_for([self._statistics[name] for name in family if name in reads])
            self._factors |= dict.fromkeys(family, factors)

        self._ranges = {
            name: Range.reaching(*(statistics.reaches() / self._factors.get(name, 1)).max(1))
            for name, statistics in self._statistics.items()
        }
        for node in reversed(links):
            if node.op_type in SELECTING and reads[node.input[0]] == 1 and node.output[0] in reads:
                self._ranges[node.input[0]] = self._ranges[node.output[0]]

    def covers(self, node: onnx.NodeProto) -> bool:
        return not self._outputs.isdisjoint(node.output)

    def link(self, scope: DraftGraph, node: onnx.NodeProto) -> str:
        operands = (
            x if x in self._unrounded else _rounded(scope, x, self._ranges[x]) for x in _activations(node)
        )
        return scope.add_like(node, *operands)

    def layer(self, scope: DraftGraph, layer: Layer, among_floats: bool = False) -> str:
        """With `among_floats`, it reads and writes the float model's tensors, of which none is evened out."""
        written_evenly = () if among_floats else self._written_evenly
        (x, name, *_), (y,) = layer.node.input, layer.node.output
        range_, means = self._ranges[x], self._statistics[x].means()
        if x in self._factors:
            factors = self._factors[x]
            layer, means = layer.reading(factors), means / factors
            if x not in written_evenly:
                inverses = (1 / factors).reshape(-1, *[1] * (layer.weights.ndim - 2))
                (x,) = scope.add_once("Mul", x, scope.draft.constant(inverses, f"{x}:factors"))
        if y in written_evenly:
            layer = layer.writing(self._factors[y])

        bias, filters = layer.channel_bias, np.moveaxis(layer.weights, layer.axis, 0)
        # A channel whose weights are nearly zero needs a coarser scale, or its bias would overflow.
        least_scales = 0.0 if bias is None else abs(bias) / range_.scale / MAX_BIAS
        codes, scales = (np.moveaxis(part, 0, layer.axis) for part in filters_to_int8(filters, least_scales))
        operands = [_rounded(scope, x, range_), _dequantized(scope, codes, scales.ravel(), layer.axis, name)]
        if bias is not None:  # It makes up for what the rounding of the weights loses on average.
            lost = (layer.weights - codes * scales) * layer.by_input(means)
            bias = bias + np.moveaxis(lost, layer.axis, 0).reshape(len(bias), -1).sum(1)
            bias_scales = np.float32(range_.scale) * scales.ravel()
            bias_codes = np.rint(bias / bias_scales).astype(INT32)
            operands.append(_dequantized(scope, bias_codes, bias_scales, 0, f"{name}:bias"))
        return scope.add_like(layer.node, *operands)


def _rounded(scope: DraftGraph, name: str, range_: Range) -> str:
    scale = scope.draft.constant(np.array(range_.scale, FLOAT32), f"{name}:scale")
    zero_point = scope.draft.constant(np.array(range_.zero_point, UINT8), f"{name}:zero_point")
    (codes,) = scope.add_once("QuantizeLinear", name, scale, zero_point)
    return scope.add_once("DequantizeLinear", codes, scale, zero_point)[0]


def _dequantized(scope: DraftGraph, codes: Array, scales: Array, axis: int, name: str) -> str:
    parts = {codes.dtype.name: codes, "scale": scales, "zero_point": np.zeros(scales.shape, codes.dtype)}
    inputs = (scope.draft.constant(array, f"{name}:{part}") for part, array in parts.items())
    return scope.add("DequantizeLinear", *inputs, axis=axis)
