"""The table of operators, and how a node's inputs and attributes reach an operator's function.

The function's signature is the operator's. After the builder come its inputs, in order, and then its
attributes as keyword-only parameters whose annotations say what they must hold. A parameter that was an
attribute in one opset and an input in another is annotated with both. A keyword-only `node: Node` receives
facts about the node itself. Whatever a node has and the function does not take is an error, so no
attribute can be ignored by accident.
"""

from __future__ import annotations

import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import onnx
from onnx import AttributeProto

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.frontends.onnx.questions import Questions
from graphkiln.frontends.onnx.signature import read_spec
from graphkiln.frontends.onnx.source import Source, dtype_of
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Value
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.types import Array, BoxType, DType
from graphkiln.ops import Builder

Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
Strings: TypeAlias = tuple[str, ...]
Function = TypeVar("Function", bound=Callable[..., Any])


Boxable: TypeAlias = Annotated[Value, "a tensor, a sequence, an optional or a map"]
"""An input that is annotated as a plain `Value` takes only tensors."""


@immutable
class Subgraph:
    """A graph attribute. Calling it records the graph's nodes, and returns its outputs."""

    record: Callable[[Builder, Sequence[Value]], Sequence[Value]]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    """Both as the file declares them."""

    def __call__(self, b: Builder, *inputs: Value) -> Sequence[Value]:
        return self.record(b, inputs)


@immutable
class Node:
    opset: int
    outputs: tuple[str, ...]
    position: int
    """A number that no other node of the model has."""
    entropy: Callable[[], Value]
    """Gives uint64[2]: the model's seed, and a number that differs for each run and each trip of a loop."""
    channel_block: Callable[[], int]
    """Gives the number of channels in a block of the layout NCHWc, which is the same throughout a model."""
    questions: Questions
    """Answers what decides a rank, even within a loop or after a random draw."""

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and self.outputs[output] != ""


_READERS: dict[Any, dict[int, Callable[[AttributeProto, Source], Any]]] = {
    int: {AttributeProto.INT: lambda a, _: a.i},
    bool: {AttributeProto.INT: lambda a, _: bool(a.i)},
    float: {AttributeProto.FLOAT: lambda a, _: a.f, AttributeProto.INT: lambda a, _: float(a.i)},
    str: {AttributeProto.STRING: lambda a, _: a.s.decode(errors="replace")},
    Ints: {AttributeProto.INTS: lambda a, _: tuple(a.ints)},
    Floats: {AttributeProto.FLOATS: lambda a, _: tuple(a.floats)},
    Strings: {AttributeProto.STRINGS: lambda a, _: tuple(s.decode(errors="replace") for s in a.strings)},
    DType: {AttributeProto.INT: lambda a, _: dtype_of(a.i)},
    TensorSpec: {AttributeProto.TYPE_PROTO: lambda a, _: read_spec(a.name, a.tp)},
    Array: {
        AttributeProto.TENSOR: lambda a, source: source.array(a.t),
        AttributeProto.SPARSE_TENSOR: lambda a, source: source.dense_array(a.sparse_tensor),
    },
}


def _kinds(p: inspect.Parameter) -> Sequence[Any]:
    is_union = typing.get_origin(p.annotation) in (typing.Union, types.UnionType)
    return typing.get_args(p.annotation) if is_union else [p.annotation]


def _checked(p: inspect.Parameter, value: Value | None) -> Value | None:
    if value is not None and isinstance(value.type, BoxType) and Boxable not in _kinds(p):
        raise ModelError(f"the input {p.name!r} must be a tensor, but is {value.type}")
    return value


@immutable
class Operator:
    function: Callable[..., Value | Sequence[Value | None]]
    since: int
    host: str

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function, eval_str=True).parameters.values())[1:]

    @cached_property
    def _inputs(self) -> list[inspect.Parameter]:
        return [p for p in self._parameters if p.kind is not p.KEYWORD_ONLY]

    @cached_property
    def attributes(self) -> dict[str, list[Any]]:
        """For each attribute that the function takes, the types that it may have."""
        found = {}
        for p in self._parameters:
            if kinds := [kind for kind in _kinds(p) if kind not in (Value, Boxable, Node, types.NoneType)]:
                found[p.name] = kinds
        return found

    @property
    def most_inputs(self) -> int:
        return sys.maxsize if any(p.kind is p.VAR_POSITIONAL for p in self._inputs) else len(self._inputs)

    def read(
        self, attribute: AttributeProto, source: Source, subgraph: Callable[[onnx.GraphProto], Subgraph]
    ) -> Any:
        for kind in self.attributes[attribute.name]:
            if kind is Subgraph and attribute.type == AttributeProto.GRAPH:
                return subgraph(attribute.g)
            choices = typing.get_args(kind) if typing.get_origin(kind) is Literal else ()
            if reader := _READERS.get(type(choices[0]) if choices else kind, {}).get(attribute.type):
                value = reader(attribute, source)
                if choices and value not in choices:
                    raise UnsupportedError(
                        f"{attribute.name!r} is {value!r}, but must be one of {list(choices)}"
                    )
                return value
        found = AttributeProto.AttributeType.Name(attribute.type).lower()
        raise ModelError(f"the attribute {attribute.name!r} cannot be of the type {found}")

    def call(
        self, b: Builder, inputs: Sequence[Value | None], attributes: Mapping[str, Any], node: Node
    ) -> Sequence[Value | None]:
        positional: list[Any] = []
        keywords = {}
        for position, p in enumerate(self._parameters):
            if p.kind is p.VAR_POSITIONAL:
                if types.NoneType not in _kinds(p) and any(value is None for value in inputs[position:]):
                    raise ModelError(f"one of the inputs {p.name!r} is missing")
                positional += [_checked(p, value) for value in inputs[position:]]
                continue
            is_input = p.kind is not p.KEYWORD_ONLY
            given = _checked(p, inputs[position]) if is_input and position < len(inputs) else None
            found = node if p.annotation is Node else given or attributes.get(p.name, p.default)
            if found is p.empty and types.NoneType in _kinds(p):
                found = None  # An optional input that comes before a required one cannot have a default.
            if found is p.empty:
                raise ModelError(f"the {'input' if is_input else 'attribute'} {p.name!r} is missing")
            if is_input:
                positional.append(found)
            else:
                keywords[p.name] = found
        results = self.function(b, *positional, **keywords)
        return [results] if isinstance(results, Value) else results


OWN_DOMAIN = "graphkiln"
"""For operators that only our own edits write. They are in no list, and no promise covers them."""
OPERATORS: dict[tuple[str, str], list[Operator]] = {}


def operator(
    name: str, *, domain: str = "", since: int = 1, host: str = ""
) -> Callable[[Function], Function]:
    """Register the meaning of an operator from the opset `since` until the next one that is registered.

    `host` says, for the manual, when the function emits a primitive that has no kernel for plain numbers.
    """

    def register(function: Function) -> Function:
        versions = OPERATORS.setdefault((domain, name), [])
        assert all(version.since != since for version in versions), f"{name} is registered twice"
        versions.append(Operator(function, since, host))
        versions.sort(key=lambda version: -version.since)
        return function

    return register


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain
