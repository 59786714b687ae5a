"""Rewrites an ONNX model a node at a time, in its sub-graphs too."""

from __future__ import annotations

import hashlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import onnx
from onnx import helper, numpy_helper

from graphkiln.frontends.onnx import Source
from graphkiln.frontends.onnx.order import in_order, names_read
from graphkiln.frontends.onnx.registry import canonical_domain
from graphkiln.frontends.onnx.requirements import ASSERTION
from graphkiln.ir.types import Array

Loader: TypeAlias = Callable[[], Array]


def standard_op(node: onnx.NodeProto) -> str:
    """The node's operator, or nothing if it is of another domain."""
    return "" if canonical_domain(node.domain) else node.op_type


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [a.g for a in node.attribute if a.HasField("g")]


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and then all that it holds at any depth."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def rename_reads(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """A sub-graph may have a value of its own by one of these names."""
    for info in graph.output:
        info.name = names.get(info.name, info.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        for inner in subgraphs(node):
            own = {info.name for info in inner.input} | {tensor.name for tensor in inner.initializer}
            own.update(name for each in inner.node for name in each.output)
            rename_reads(inner, {old: new for old, new in names.items() if old not in own})


def with_outputs(source: Source, names: Sequence[str]) -> Source:
    proto = onnx.ModelProto()
    proto.CopyFrom(source.proto)
    del proto.graph.output[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return replace(source, proto=proto)


class Draft:
    """A copy of a model, to which constants can be added under names that it does not use yet."""

    def __init__(self, source: Source) -> None:
        self.source = replace(source, proto=onnx.ModelProto())
        self.source.proto.CopyFrom(source.proto)
        self.graph = self.source.proto.graph
        if source.proto.ir_version < onnx.IR_VERSION_2019_1_22:  # Until then, constants had to be inputs.
            self.source.proto.ir_version = onnx.IR_VERSION_2019_1_22
            _delete(self.graph.input, {tensor.name for tensor in self.graph.initializer})
        self._constants: dict[object, str] = {}
        self._names: set[str] = set()
        for graph in all_graphs(self.graph):
            self._names.update(info.name for info in (*graph.input, *graph.value_info))
            self._names.update(tensor.name for tensor in graph.initializer)
            self._names.update(name for node in graph.node for name in (node.name, *node.input, *node.output))

    def fresh_name(self, stem: str) -> str:
        name, number = stem, 0
        while name in self._names:
            name = f"{stem}_{(number := number + 1)}"
        self._names.add(name)
        return name

    def constant(self, array: Array, stem: str) -> str:
        """Equal arrays are stored once, so layers that shared their weights still do.

        Zeros are told apart by name: ONNX Runtime cannot make weights unsigned if they share a zero point.
        """
        key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest() if array.any() else stem
        if key not in self._constants:
            self._constants[key] = self.fresh_name(stem)
            self.graph.initializer.append(numpy_helper.from_array(array, self._constants[key]))
        return self._constants[key]

    def import_domain(self, domain: str) -> None:
        imports = self.source.proto.opset_import
        if domain and all(entry.domain != domain for entry in imports):
            imports.append(helper.make_opsetid(domain, 1))

    def drop_unused(self) -> None:
        for graph in reversed(list(all_graphs(self.graph))):
            needed = {output.name for output in graph.output}
            for position, node in reversed(list(enumerate(graph.node))):
                if needed.isdisjoint(node.output) and not str(node.name).startswith(ASSERTION):
                    del graph.node[position]
                else:
                    needed |= names_read(node)
            unused = {tensor.name for tensor in graph.initializer} - needed
            _delete(graph.initializer, unused)
            _delete(graph.value_info, {info.name for info in graph.value_info} - needed)
            if graph is self.graph:  # A sub-graph's inputs are matched by position.
                _delete(graph.input, unused)


def _delete(entries: Any, names: set[str]) -> None:
    for position in reversed(range(len(entries))):
        if entries[position].name in names:
            del entries[position]


class DraftGraph:
    """One graph of a draft: the constants that it can see, and the nodes that are to replace its own."""

    def __init__(self, draft: Draft, graph: onnx.GraphProto, outer: DraftGraph | None = None) -> None:
        self.draft, self.outer = draft, outer
        self._graph = graph
        self.old_nodes = in_order(graph.node)
        self._nodes: list[onnx.NodeProto] = []
        self._shared: dict[object, Sequence[str]] = {}
        self._loaders: ChainMap[str, Loader | None] = outer._loaders.new_child() if outer else ChainMap()
        self._loaders.update({info.name: None for info in graph.input})
        self._loaders.update({t.name: partial(draft.source.array, t) for t in graph.initializer})
        for node in self.old_nodes:
            self._loaders.update(dict.fromkeys(node.output, self._loader_for(node)))

    def _loader_for(self, node: onnx.NodeProto) -> Loader | None:
        """Exporters put an Identity before a weight that repeats, and a Transpose before one that is tied."""
        first = self._loaders.get(node.input[0]) if node.input else None
        match standard_op(node):
            case "Constant" if (tensor := attribute(node, "value")) is not None:
                return partial(self.draft.source.array, tensor)
            case "Identity":
                return first
            case "Transpose" if first is not None:
                return lambda: first().transpose(attribute(node, "perm"))
        return None

    def array(self, name: str) -> Array | None:
        """What a value holds, if it is a constant."""
        loader = self._loaders.get(name)
        return loader() if loader else None

    def keep(self, node: onnx.NodeProto) -> None:
        self._nodes.append(node)

    def add(self, op_type: str, *inputs: str, domain: str = "", **attributes: Any) -> str:
        return self._add(op_type, inputs, 1, domain, attributes)[0]

    def add_once(self, op_type: str, *inputs: str, outputs: int = 1, **attributes: int) -> Sequence[str]:
        """Add a node that serves all who ask for the same, and return its outputs."""
        if (key := (op_type, inputs, *attributes.items())) not in self._shared:
            self._shared[key] = self._add(op_type, inputs, outputs, "", attributes)
        return self._shared[key]

    def add_like(self, node: onnx.NodeProto, *inputs: str) -> str:
        """Add a copy of a node with one output, and give it other first inputs."""
        output = self.add(node.op_type, *inputs, *node.input[len(inputs) :])
        self._nodes[-1].attribute.extend(node.attribute)
        return output

    def _add(
        self, op_type: str, inputs: Sequence[str], count: int, domain: str, attributes: dict[str, Any]
    ) -> Sequence[str]:
        outputs = [self.draft.fresh_name(f"{inputs[0].partition(':')[0]}:{op_type}") for _ in range(count)]
        self.draft.import_domain(domain)
        self.keep(helper.make_node(op_type, inputs, outputs, domain=domain or None, **attributes))
        return outputs

    def stand_in_for(self, node: onnx.NodeProto) -> None:
        """Give the last new node the name and the output of an old one."""
        self._nodes[-1].name, self._nodes[-1].output[0] = node.name, node.output[0]

    def commit(self) -> None:
        count = len(self._graph.node)
        self._graph.node.extend(self._nodes)
        del self._graph.node[:count]
