"""Walks a graph, and has each node's operator record its primitives."""

from __future__ import annotations

import copy
import itertools
from collections import ChainMap, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from functools import cache, cached_property, partial

import onnx

from graphkiln.errors import Error, InputError, ModelError, UnsupportedError
from graphkiln.frontends.onnx.channel_blocks import channel_block
from graphkiln.frontends.onnx.forks import Nodes, record_fork
from graphkiln.frontends.onnx.functions import LocalFunctions, function_schema, standard_body
from graphkiln.frontends.onnx.operators import find_operator
from graphkiln.frontends.onnx.order import in_order, names_read
from graphkiln.frontends.onnx.questions import Answers, Fork, Questions
from graphkiln.frontends.onnx.registry import Node, Subgraph, canonical_domain
from graphkiln.frontends.onnx.requirements import ASSERTION, require_true
from graphkiln.frontends.onnx.signature import read_spec
from graphkiln.frontends.onnx.source import Source
from graphkiln.frontends.onnx.support import (
    UnknownOperator,
    check_nesting,
    count_nodes,
    meaningful_attributes,
    node_name,
    opsets_of,
)
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Origin, Value
from graphkiln.ir.shape_env import ShapeRefusal, SizeConflict
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.types import UINT64, Array
from graphkiln.ops import Builder

TRIP_STRIDE = 0x9E3779B97F4A7C15
"""An odd number with well mixed bits, which keeps the entropy of one run's trips apart from the next's."""
MAX_RECORDINGS = 100
"""Of each node, on average. A loop may record its body several times, and so may each loop within it."""

Attributes = Mapping[str, tuple[onnx.AttributeProto, "GraphScope"]]
"""Each attribute with the scope in which it was written, since a graph may read values from there."""


@immutable
class GraphScope:
    opsets: Mapping[str, int]
    values: ChainMap[str, Value | Array | None] = field(default_factory=ChainMap)
    """An initializer stays an array, as any sub-module may need it. A function's omitted input is None."""
    attributes: Attributes = field(default_factory=dict)
    """Those of the function being inlined."""
    origin: Origin | None = None
    """Within a body that comes from ONNX and not from the file, the node that the user knows."""

    def find(self, b: Builder, name: str) -> Value | None:
        found = self.values[name] if name else None
        return found if found is None or isinstance(found, Value) else b.constant(found)

    def attributes_of(self, node: onnx.NodeProto) -> Attributes:
        """The node's attributes, with references to those of the enclosing function followed."""
        found = {
            a.name: self.attributes.get(a.ref_attr_name) if a.ref_attr_name else (a, self)
            for a in meaningful_attributes(node)
        }
        return {name: (_renamed(given[0], name), given[1]) for name, given in found.items() if given}


def _renamed(attribute: onnx.AttributeProto, name: str) -> onnx.AttributeProto:
    if attribute.name != name:
        attribute = copy.copy(attribute)
        attribute.name = name
    return attribute


class GraphImporter:
    def __init__(self, source: Source, entropy: Callable[[], Value]) -> None:
        self._source = source
        self._entropy = entropy
        self._functions = LocalFunctions(source.proto)
        self._channel_block = cache(partial(channel_block, source))
        self._positions = itertools.count()
        self._level = 0

    @cached_property
    def _node_count(self) -> int:
        return count_nodes(self._source.proto)

    def record(self, b: Builder, inputs: Mapping[str, Value]) -> list[Value]:
        model = self._source.proto
        return self._record_graph(model.graph, GraphScope(opsets_of(model.opset_import)), b, inputs)

    def _record_graph(
        self, graph: onnx.GraphProto, outer: GraphScope, b: Builder, inputs: Mapping[str, Value]
    ) -> list[Value]:
        values = outer.values.new_child()
        values |= {tensor.name: self._source.array(tensor) for tensor in graph.initializer}
        values |= {
            sparse.values.name: self._source.dense_array(sparse) for sparse in graph.sparse_initializer
        }
        values |= inputs
        names = [output.name for output in graph.output]
        outputs = self._record_nodes(graph.node, names, replace(outer, values=values), b)
        if None in outputs:
            raise ModelError(f"the output {names[outputs.index(None)]!r} has no value")
        return list(filter(None, outputs))

    def _subgraph(self, scope: GraphScope, graph: onnx.GraphProto) -> Subgraph:
        def record(b: Builder, inputs: Sequence[Value]) -> list[Value]:
            names = [info.name for info in graph.input]
            defaulted = {tensor.name for tensor in graph.initializer}
            if len(inputs) > len(names) or not defaulted.issuperset(names[len(inputs) :]):
                raise ModelError(f"the graph {graph.name!r} has {len(names)} inputs, but gets {len(inputs)}")
            return self._record_graph(graph, scope, b, dict(zip(names, inputs)))

        def declared(infos: Sequence[onnx.ValueInfoProto]) -> tuple[TensorSpec, ...]:
            return tuple(read_spec(info.name, info.type) for info in infos)

        return Subgraph(record, declared(graph.input), declared(graph.output))

    def _record_nodes(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: GraphScope, b: Builder
    ) -> list[Value | None]:
        defined = {"", *(name for node in nodes for name in node.output)}
        for name in sorted(set(outputs).union(*map(names_read, nodes)) - defined, key=str):
            if name not in scope.values:
                raise ModelError(f"nothing defines the value {name!r}")
        check_nesting(self._level)
        self._level += 1
        try:
            return self._record_in_order(scope, 0, b, in_order(nodes), outputs, ())
        finally:
            self._level -= 1

    def _record_in_order(
        self,
        scope: GraphScope,
        forks: int,
        b: Builder,
        nodes: Nodes,
        outputs: Sequence[str],
        answers: Answers,
    ) -> list[Value | None]:
        """`forks` counts those that the nodes lie within. The answers are for the first node."""

        def side(b: Builder, nodes: Nodes, names: Sequence[str], answers: Answers) -> list[Value]:
            inner = replace(scope, values=scope.values.new_child())
            return list(filter(None, self._record_in_order(inner, forks + 1, b, nodes, names, answers)))

        left = deque(nodes)
        while left:
            try:
                self._record_node(left[0], scope, b, answers)
                left.popleft()
                answers = ()
            except Fork as fork:
                values, rest, answers = record_fork(b, fork, list(left), outputs, side, forks)
                scope.values.update(values)
                left = deque(rest)
        return [scope.find(b, name) for name in outputs]

    def _record_node(self, node: onnx.NodeProto, scope: GraphScope, b: Builder, answers: Answers) -> None:
        origin = Origin(next(self._positions), node.op_type, node_name(node))
        if origin.position > 2000 and origin.position > MAX_RECORDINGS * self._node_count:
            raise UnsupportedError("loops or functions are nested so that importing them would take too long")
        enclosing, b.context.origins = b.context.origins, (scope.origin or origin,)
        b.context.consulted_feeds = False
        try:
            results = self._apply(node, origin, scope, b, answers)
            if str(origin.name).startswith(ASSERTION) and results and results[0]:
                require_true(b, results[0])
            for position, name in enumerate(node.output):
                result = results[position] if position < len(results) else None
                if name and result is None:
                    raise UnsupportedError(f"output {position} is not supported")
                scope.values[name] = result and b.lightened(result)
        except MemoryError:
            raise ModelError(f"{origin}: it takes more memory than there is") from None
        except Error as error:
            kind = type(error)
            if isinstance(error, SizeConflict) and b.shape_env.example:
                kind = InputError if b.shape_env.value_guards else ShapeRefusal
            elif isinstance(error, ModelError) and b.context.consulted_feeds:
                kind = InputError
            raise kind(str(error) if scope.origin else f"{origin}: {error}") from None
        finally:
            b.context.origins = enclosing

    def _apply(
        self, node: onnx.NodeProto, origin: Origin, scope: GraphScope, b: Builder, answers: Answers
    ) -> Sequence[Value | None]:
        inputs = [scope.find(b, name) for name in node.input]
        attributes = scope.attributes_of(node)
        opset = scope.opsets.get(canonical_domain(node.domain), 1)
        if (function := self._functions.find(node)) is not None:
            return self._inline(function, inputs, attributes, scope, b)
        if (found := find_operator(node, scope.opsets)) is not None:
            values = {
                name: found.read(attribute, self._source, partial(self._subgraph, home))
                for name, (attribute, home) in attributes.items()
            }
            current = Node(
                opset=opset,
                outputs=tuple(node.output),
                position=origin.position,
                entropy=partial(self._entropy_within, b),
                channel_block=self._channel_block,
                questions=Questions(b, origin, answers),
            )
            return found.call(b, inputs, values, current)
        if (schema := function_schema(node, scope.opsets)) is None:
            raise UnknownOperator(f"the operator {node.op_type!r} is not supported")
        resolved = onnx.NodeProto(
            input=[name if value else "" for name, value in zip(node.input, inputs)],
            output=node.output,
            attribute=[attribute for attribute, _ in attributes.values()],
        )
        body = standard_body(schema, resolved, inputs, opset)
        return self._inline(body, inputs, attributes, replace(scope, origin=scope.origin or origin), b)

    def _inline(
        self,
        function: onnx.FunctionProto,
        inputs: Sequence[Value | None],
        attributes: Attributes,
        caller: GraphScope,
        b: Builder,
    ) -> list[Value | None]:
        values = dict(itertools.zip_longest(function.input, inputs[: len(function.input)]))
        scope = GraphScope(
            {**caller.opsets, **opsets_of(function.opset_import)}, ChainMap(values), {}, caller.origin
        )
        defaults = {default.name: (default, scope) for default in function.attribute_proto}
        return self._record_nodes(
            function.node, function.output, replace(scope, attributes={**defaults, **attributes}), b
        )

    def _entropy_within(self, b: Builder) -> Value:
        """The model's entropy, with the trips of the enclosing loops mixed into its second word."""
        entropy = self._entropy()
        for counter in (recorder.varying[0] for recorder in b.lineage() if recorder.varying):
            trip = b.cast(b.size_vector([0, counter + 1]), UINT64)
            entropy = b.add(b.mul(entropy, b.constant([1, TRIP_STRIDE], UINT64)), trip)
        return entropy
