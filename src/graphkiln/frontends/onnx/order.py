"""Which nodes of a graph depend on which."""

import heapq
from collections.abc import Sequence

import onnx

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.support import node_name


def names_read(node: onnx.NodeProto) -> set[str]:
    """The names that a node reads, with those that its sub-graphs take from outside."""
    names = set(node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        inner = {output.name for output in graph.output}.union(*map(names_read, graph.node))
        defined = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
        defined |= {sparse.values.name for sparse in graph.sparse_initializer}
        names |= inner - defined.union(*(inner_node.output for inner_node in graph.node))
    return names - {""}


def in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The nodes with every producer before its consumers, and otherwise as the file has them."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, position) != position:
                raise ModelError(f"two nodes define the value {name!r}")
    awaited = [{producers[name] for name in names_read(node) if name in producers} for node in nodes]
    consumers: list[list[int]] = [[] for _ in nodes]
    for position, needs in enumerate(awaited):
        for producer in needs:
            consumers[producer].append(position)
    ready = [position for position, needs in enumerate(awaited) if not needs]
    order = []
    while ready:
        position = heapq.heappop(ready)
        order.append(nodes[position])
        for consumer in consumers[position]:
            awaited[consumer].remove(position)
            if not awaited[consumer]:
                heapq.heappush(ready, consumer)
    if len(order) < len(nodes):
        stuck = next(node for node, needs in zip(nodes, awaited) if needs)
        raise ModelError(f"{stuck.op_type} {node_name(stuck)!r} depends on a cycle in the graph")
    return order
