"""Finds everything in a model that has no implementation, so that the user learns of it all at once."""

from collections.abc import Iterable

import onnx

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.frontends.onnx.functions import LocalFunctions, function_schema
from graphkiln.frontends.onnx.operators import find_operator
from graphkiln.frontends.onnx.registry import canonical_domain

NEWEST_OPSET = 29
MAX_NESTING = 30
"""Of sub-graphs and calls of functions, counted together."""
MAX_NODES = 1_000_000
"""Once every call is replaced by its function's body."""


class UnknownOperator(UnsupportedError):
    """Within a branch, it stops only the runs that take the branch."""


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {canonical_domain(entry.domain): entry.version for entry in imports}
    for domain, version in opsets.items():
        if not 0 <= version < 2**31:
            raise ModelError(f"{version} is no version of the opset {domain or 'ai.onnx'!r}")
    return opsets


def node_name(node: onnx.NodeProto) -> str:
    """Nodes need not have names, and then their first output has to do."""
    return node.name or next(iter(node.output), "")


def check_nesting(level: int) -> None:
    if level > MAX_NESTING:
        raise UnsupportedError(f"sub-graphs and functions are nested more than {MAX_NESTING} deep")


def count_nodes(model: onnx.ModelProto) -> int:
    return _Survey(LocalFunctions(model)).visit(model.graph.node, opsets_of(model.opset_import), 0)


def check_supported(model: onnx.ModelProto) -> None:
    survey = _Survey(LocalFunctions(model))
    nodes = survey.visit(model.graph.node, opsets_of(model.opset_import), 0)
    if nodes > MAX_NODES:
        raise UnsupportedError(
            f"with its functions expanded the model has {nodes:,} nodes, but the limit is {MAX_NODES:,}"
        )
    if survey.is_refused:
        lines = (
            f"\n  {gap}, in node {names[0]!r}" + (f" and {len(names) - 1} more" if names[1:] else "")
            for gap, names in survey.missing.items()
        )
        raise UnsupportedError("the model uses what graphkiln does not support:" + "".join(lines))


def meaningful_attributes(node: onnx.NodeProto) -> list[onnx.AttributeProto]:
    """ONNX's checker lets tools leave notes on a node, under names that start with two underscores."""
    # protobuf gives a name that is not UTF-8 as bytes, on which `startswith` would raise.
    return [attribute for attribute in node.attribute if attribute.name[:2] != "__"]


def _full_name(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if canonical_domain(node.domain) else node.op_type


class _Survey:
    def __init__(self, functions: LocalFunctions) -> None:
        self.missing: dict[str, list[str]] = {}
        self.is_refused = False
        """Whether anything is missing but operators within branches, which may never be taken."""
        self._functions = functions
        self._branches = 0
        """Around the node in hand."""
        self._counts: dict[int, int | None] = {}
        """The nodes of each function that has been entered, by its identity. None until it is left again."""

    def visit(self, nodes: Iterable[onnx.NodeProto], opsets: dict[str, int], level: int) -> int:
        """Returns the number of nodes, with those of sub-graphs and of the functions that they call."""
        check_nesting(level)
        if opsets.get("", 0) > NEWEST_OPSET:
            raise UnsupportedError(
                f"the model uses opset {opsets['']}, but the newest known is {NEWEST_OPSET}"
            )
        count, inner = 0, []
        for node in nodes:
            count += 1
            if canonical_domain(node.domain) == "" and "" not in opsets:
                raise ModelError("the model does not say which opset it uses")
            gaps = self._gaps(node, opsets)
            self.is_refused |= not self._branches if gaps is None else bool(gaps)
            for gap in [f"the operator {_full_name(node)!r}"] if gaps is None else gaps:
                self.missing.setdefault(gap, []).append(node_name(node))
            outside = self._branches
            if _full_name(node) == "If":
                self._branches += 1
            inner += [self.visit(a.g.node, opsets, level + 1) for a in node.attribute if a.HasField("g")]
            self._branches = outside
            if (function := self._functions.find(node)) is not None:
                inner.append(self._visit_function(function, opsets, level + 1))
        return count + sum(inner)

    def _visit_function(self, function: onnx.FunctionProto, opsets: dict[str, int], level: int) -> int:
        if id(function) not in self._counts:
            self._counts[id(function)] = None
            opsets = opsets | opsets_of(function.opset_import)
            self._counts[id(function)] = self.visit(function.node, opsets, level)
        if (count := self._counts[id(function)]) is None:
            raise ModelError(f"the function {function.name!r} calls itself")
        return count

    def _gaps(self, node: onnx.NodeProto, opsets: dict[str, int]) -> list[str] | None:
        """None if the operator itself is missing."""
        name = _full_name(node)
        if (function := self._functions.find(node)) is not None:
            attributes = {*function.attribute, *(default.name for default in function.attribute_proto)}
            most_inputs = len(function.input)
        elif (found := find_operator(node, opsets)) is not None:
            attributes, most_inputs = set(found.attributes), found.most_inputs
        elif (schema := function_schema(node, opsets)) is not None:
            attributes, most_inputs = set(schema.attributes), schema.max_input
        else:
            return None
        return [
            *(
                f"the attribute {a.name!r} of {name}"
                for a in meaningful_attributes(node)
                if a.name not in attributes
            ),
            *(f"input {n} of {name}" for n, given in enumerate(node.input) if given and n >= most_inputs),
        ]
