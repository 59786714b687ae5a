"""Evens out the channels of activations, which must share one scale, without changing what a model computes.

A channel is divided by a positive factor, and the layers that read it multiply it back within their weights.
The division commutes with Relu, pools and sums, so the convolutions that write the channel can often do it.
"""

from collections.abc import Collection, Iterable

import numpy as np

from graphkiln.frontends.onnx.order import names_read
from graphkiln.ir.types import FLOAT32, Array
from graphkiln.quantizer.calibration import Statistics
from graphkiln.quantizer.editing import DraftGraph, standard_op
from graphkiln.quantizer.layers import Layer

COMMUTING = "Relu", "LeakyRelu", "Identity", "Add", "MaxPool", "AveragePool", "GlobalAveragePool"
QUIETEST = 1 / 32
"""No channel counts as less than this share of the loudest: it may only be quiet on the calibration data."""


def find_families(scope: DraftGraph, layers: Iterable[Layer]) -> list[set[str]]:
    """Sets of tensors whose channels can be scaled together, as only these layers read and write them."""
    convolutions = {
        layer.node.output[0]: layer.weights
        for layer in layers
        if not layer.is_gemm and layer.channel_bias is not None
    }
    families = {name: {name} for name in convolutions}
    fixed = {output.name for output in scope.draft.graph.output}
    for node in scope.old_nodes:
        if standard_op(node) in COMMUTING and len(node.output) == 1 and families.keys() >= set(node.input):
            joined = set(node.output).union(*(families[name] for name in node.input))
            families |= dict.fromkeys(joined, joined)
        elif convolutions.keys().isdisjoint(node.output):
            fixed |= names_read(node)

    def never_broadcasts(family: set[str]) -> bool:
        writers = (convolutions[name] for name in family & convolutions.keys())
        return len({(len(weights), weights.ndim) for weights in writers}) == 1

    distinct = {id(family): family for family in families.values()}.values()
    return [family for family in distinct if family.isdisjoint(fixed) and never_broadcasts(family)]


def factors_for(family: Collection[Statistics]) -> Array:
    """What would make all channels equally loud, in so far as the examples agree on that."""
    peaks = np.max([each.reaches() for each in family], (0, 1))
    shares = np.maximum(peaks / (peaks.max() or 1), QUIETEST)
    return np.asarray(shares ** min(each.agreement() for each in family), FLOAT32)
