"""Finds everything in a model that has no implementation, so that the user learns of it all at once."""

from collections.abc import Iterable

import onnx

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.importer.functions import LocalFunctions, function_schema
from graphkiln.importer.registry import canonical_domain, find_operator

NEWEST_OPSET = 29


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {canonical_domain(entry.domain): entry.version for entry in imports}


def node_name(node: onnx.NodeProto) -> str:
    """Nodes need not have names, and then their first output has to do."""
    return node.name or next(iter(node.output), "")


def check_supported(model: onnx.ModelProto) -> None:
    survey = _Survey(LocalFunctions(model))
    survey.visit(model.graph.node, opsets_of(model.opset_import))
    if survey.missing:
        lines = (
            f"\n  {gap}, in node {names[0]!r}" + (f" and {len(names) - 1} more" if names[1:] else "")
            for gap, names in survey.missing.items()
        )
        raise UnsupportedError("the model uses what graphkiln does not support:" + "".join(lines))


class _Survey:
    def __init__(self, functions: LocalFunctions) -> None:
        self.missing: dict[str, list[str]] = {}
        self._functions = functions
        self._finished: dict[int, bool] = {}
        """For each function that has been entered, by its identity, whether it has been left again."""

    def visit(self, nodes: Iterable[onnx.NodeProto], opsets: dict[str, int]) -> None:
        if opsets.get("", 0) > NEWEST_OPSET:
            raise UnsupportedError(
                f"the model uses opset {opsets['']}, but the newest known is {NEWEST_OPSET}"
            )
        for node in nodes:
            if canonical_domain(node.domain) == "" and "" not in opsets:
                raise ModelError("the model does not say which opset it uses")
            for gap in self._gaps(node, opsets):
                self.missing.setdefault(gap, []).append(node_name(node))
            for attribute in node.attribute:
                self.visit(attribute.g.node, opsets)
            if (function := self._functions.find(node)) is not None:
                self._visit_function(function, opsets)

    def _visit_function(self, function: onnx.FunctionProto, opsets: dict[str, int]) -> None:
        if id(function) not in self._finished:
            self._finished[id(function)] = False
            self.visit(function.node, opsets | opsets_of(function.opset_import))
            self._finished[id(function)] = True
        if not self._finished[id(function)]:
            raise ModelError(f"the function {function.name!r} calls itself")

    def _gaps(self, node: onnx.NodeProto, opsets: dict[str, int]) -> list[str]:
        name = f"{node.domain}.{node.op_type}" if canonical_domain(node.domain) else node.op_type
        if (function := self._functions.find(node)) is not None:
            attributes = {*function.attribute, *(default.name for default in function.attribute_proto)}
            most_inputs = len(function.input)
        elif (found := find_operator(node, opsets)) is not None:
            attributes, most_inputs = set(found.attributes), found.most_inputs
        elif (schema := function_schema(node, opsets)) is not None:
            attributes, most_inputs = set(schema.attributes), schema.max_input
        else:
            return [f"the operator {name!r}"]
        return [
            *(f"the attribute {a.name!r} of {name}" for a in node.attribute if a.name not in attributes),
            *(f"input {n} of {name}" for n, given in enumerate(node.input) if given and n >= most_inputs),
        ]
