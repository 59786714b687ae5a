"""Finds how many channels make a block in a model that has `com.microsoft.nchwc` operators.

ONNX Runtime takes the number from the processor, and does not write it down. But it rounds every count of
channels up to whole blocks, so the shapes in a graph often suit only one number.
"""

import os
import warnings
from collections.abc import Iterator

import onnx

from graphkiln.errors import UnsupportedError
from graphkiln.frontends.onnx.order import in_order
from graphkiln.frontends.onnx.source import Source
from graphkiln.system import topology

NCHWC = "com.microsoft.nchwc"
BLOCKS = 8, 16
VARIABLE = "GRAPHKILN_NCHWC_BLOCK"

_KEEP_CHANNELS = {"Add", "Gelu", "HardSigmoid", "Mul", "QuickGelu", "Relu", "Sigmoid", "Sum", "Tanh"}
"""Other operators that ONNX Runtime applies to blocked tensors, and whose result has as many channels."""


def channel_block(source: Source) -> int:
    """The only number that suits the graph, or else the user's, or else this processor's."""
    suiting = [block for block in BLOCKS if all(_Trial(source, block).checks(source.proto.graph))]
    if len(suiting) == 1:
        return suiting[0]
    if setting := os.environ.get(VARIABLE):
        if setting not in map(str, BLOCKS):
            raise UnsupportedError(f"{VARIABLE} must be 8 or 16, not {setting!r}")
        return int(setting)
    doubt = "the model does not show whether ONNX Runtime saved it with blocks of 8 or of 16 channels"
    remedy = f"set {VARIABLE} to 16 if the processor that saved it has AVX-512, and else to 8"
    if not topology.host_triple().startswith("x86_64"):
        raise UnsupportedError(f"{doubt}: {remedy}")
    block = 16 if "avx512f" in topology.host_features() else 8
    if suiting and _has_convolution(source.proto.graph):
        warnings.warn(
            f"{doubt}. It is read with {block}, as ONNX Runtime would read it here. "
            f"If it comes from another machine, {remedy}",
            stacklevel=2,
        )
    return block


def _has_convolution(graph: onnx.GraphProto) -> bool:
    return any(
        (node.domain, node.op_type) == (NCHWC, "Conv")
        or any(_has_convolution(a.g) for a in node.attribute if a.HasField("g"))
        for node in graph.node
    )


class _Trial:
    """Follows the channels through one graph, as they would be with one size of block."""

    def __init__(self, source: Source, block: int) -> None:
        self._source, self._block = source, block
        self._constants: dict[str, onnx.TensorProto] = {}
        self._shapes: dict[str, list[int]] = {}
        """As declared, with 0 for a size that is not."""
        self._blocked: dict[str, int] = {}
        """The channels of each blocked value, with its padding. 0 if they are not known."""

    def checks(self, graph: onnx.GraphProto) -> Iterator[bool]:
        """All are true if ONNX Runtime can have written the graph with this block."""
        self._constants |= {tensor.name: tensor for tensor in graph.initializer}
        for info in (*graph.value_info, *graph.input):
            self._shapes[info.name] = [max(dim.dim_value, 0) for dim in info.type.tensor_type.shape.dim]
        for node in in_order(graph.node):
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    inner = _Trial(self._source, self._block)
                    inner._constants |= self._constants
                    yield from inner.checks(attribute.g)
            if node.input and node.output:
                yield from self._blocked_node(node) if node.domain == NCHWC else self._other_node(node)

    def _declared_channels(self, name: str, axis: int) -> int:
        shape = self._shapes.get(name, [])
        return shape[axis] if len(shape) == 4 else 0

    def _padded(self, channels: int) -> int:
        return channels + -channels % self._block

    def _blocked_node(self, node: onnx.NodeProto) -> Iterator[bool]:
        numbers, x, result = {a.name: a.i for a in node.attribute}, node.input[0], node.output[0]
        axis = 3 if numbers.get("channels_last") else 1
        channels = self._blocked.get(x) or self._declared_channels(x, 1)
        if node.op_type == "ReorderInput":
            self._blocked[result] = self._padded(self._declared_channels(x, axis))
        elif node.op_type == "ReorderOutput":
            kept = numbers.get("channels", 0)
            yield channels in (0, self._padded(kept))
            self._shapes[result] = [kept if position == axis else 0 for position in range(4)]
        elif node.op_type != "Conv":
            yield channels % self._block == 0
            self._blocked[result] = channels
        else:
            weights = self._constants.get(node.input[1]) if node.input[1:] else None
            maps, depth = weights.dims[:2] if weights and len(weights.dims) == 4 else (0, 0)
            group = numbers.get("group", 1)
            self._blocked[result] = maps
            yield maps % self._block == 0
            if depth and group >= 1:
                yield channels in (0, depth * group)
                if group == 1 and depth < self._block:  # Such a convolution reads the image as it is.
                    yield x not in self._blocked
                elif (depth, maps) != (1, group):
                    yield depth % self._block == 0 and maps // group % self._block == 0
                    yield x in self._blocked or depth >= max(BLOCKS)

    def _other_node(self, node: onnx.NodeProto) -> Iterator[bool]:
        counts = [self._blocked[name] for name in node.input if name in self._blocked]
        if not counts:
            return
        channels = counts[0] if node.op_type in _KEEP_CHANNELS and len(set(counts)) == 1 else 0
        if node.op_type == "Reshape" and node.input[1:] and (shape := self._constants.get(node.input[1])):
            match self._source.array(shape).tolist():
                case [0, _, 0, 0, block]:  # For a sum whose operands may broadcast.
                    yield block == self._block
        self._blocked[node.output[0]] = channels
