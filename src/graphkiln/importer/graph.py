"""Walks a graph, and has each node's operator record its primitives."""

from __future__ import annotations

import heapq
import itertools
from collections import ChainMap
from collections.abc import Callable, Sequence
from functools import partial

import onnx

from graphkiln.errors import Error, InputError, ModelError, UnsupportedError
from graphkiln.importer.registry import Node, canonical_domain, find_operator
from graphkiln.importer.source import Source
from graphkiln.importer.support import node_name, opsets_of
from graphkiln.ir.facts import SizeConflict
from graphkiln.ir.module import Origin, Value
from graphkiln.ir.types import Array
from graphkiln.ops import Builder

Scope = ChainMap[str, "Value | Array"]
"""What each name stands for. An initializer stays an array, as any sub-module may need it as a constant."""


class GraphImporter:
    def __init__(self, source: Source, entropy: Callable[[], Value]) -> None:
        self._source = source
        self._entropy = entropy
        self._opsets = opsets_of(source.proto.opset_import)
        self._positions = itertools.count()

    def record(
        self, graph: onnx.GraphProto, outer: Scope, b: Builder, inputs: dict[str, Value]
    ) -> list[Value]:
        scope = outer.new_child({tensor.name: self._source.array(tensor) for tensor in graph.initializer})
        scope.update(
            {sparse.values.name: self._source.dense_array(sparse) for sparse in graph.sparse_initializer}
        )
        scope.update(inputs)
        for node in _in_order(graph.node):
            self._record_node(node, scope, b)
        return [_look_up(b, scope, output.name) for output in graph.output]

    def _record_subgraph(
        self, graph: onnx.GraphProto, outer: Scope, b: Builder, *inputs: Value
    ) -> list[Value]:
        if len(inputs) != len(graph.input):
            raise ModelError(
                f"the graph {graph.name!r} has {len(graph.input)} inputs, but gets {len(inputs)}"
            )
        return self.record(graph, outer, b, {info.name: value for info, value in zip(graph.input, inputs)})

    def _record_node(self, node: onnx.NodeProto, scope: Scope, b: Builder) -> None:
        found = find_operator(node, self._opsets)
        assert found is not None
        origin = Origin(next(self._positions), node.op_type, node_name(node))
        enclosing, b.context.origins, b.context.consulted_feeds = b.context.origins, (origin,), False
        opset = self._opsets.get(canonical_domain(node.domain), 1)
        try:
            inputs = [_look_up(b, scope, name) if name else None for name in node.input]
            attributes = {
                a.name: found.read(
                    a, self._source, lambda graph: partial(self._record_subgraph, graph, scope)
                )
                for a in node.attribute
            }
            results = found.call(
                b, inputs, attributes, Node(opset, tuple(node.output), origin.position, self._entropy)
            )
            for position, name in enumerate(node.output):
                result = results[position] if position < len(results) else None
                if name and result is None:
                    raise UnsupportedError(f"output {position} is not supported")
                if result is not None:
                    scope[name] = result
        except Error as error:
            feeds_at_fault = b.context.consulted_feeds or (
                isinstance(error, SizeConflict) and b.facts.example
            )
            kind = InputError if feeds_at_fault and isinstance(error, ModelError) else type(error)
            raise kind(f"{origin}: {error}") from None
        finally:
            b.context.origins = enclosing


def _look_up(b: Builder, scope: Scope, name: str) -> Value:
    if name not in scope:
        raise ModelError(f"nothing defines the value {name!r}")
    found = scope[name]
    return found if isinstance(found, Value) else b.constant(found)


def _reads(node: onnx.NodeProto) -> set[str]:
    """The names that a node reads, with those that its sub-graphs take from outside."""
    names = set(node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        inner = {output.name for output in graph.output}.union(*map(_reads, graph.node))
        defined = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
        names |= inner - defined.union(*(inner_node.output for inner_node in graph.node))
    return names - {""}


def _in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The nodes with every producer before its consumers, and otherwise as the file has them."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, position) != position:
                raise ModelError(f"two nodes define the value {name!r}")
    awaited = [{producers[name] for name in _reads(node) if name in producers} for node in nodes]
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
