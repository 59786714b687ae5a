"""Finds everything in a model that has no implementation, so that the user learns of it all at once."""

from collections.abc import Iterable, Iterator

import onnx

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.importer.registry import canonical_domain, find_operator

NEWEST_OPSET = 29


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {canonical_domain(entry.domain): entry.version for entry in imports}


def node_name(node: onnx.NodeProto) -> str:
    """Nodes need not have names, and then their first output has to do."""
    return node.name or next(iter(node.output), "")


def check_supported(model: onnx.ModelProto) -> None:
    opsets = opsets_of(model.opset_import)
    if opsets.get("", 0) > NEWEST_OPSET:
        raise UnsupportedError(f"the model uses opset {opsets['']}, but the newest known is {NEWEST_OPSET}")
    missing: dict[str, list[str]] = {}
    for node in _all_nodes(model.graph):
        if canonical_domain(node.domain) == "" and "" not in opsets:
            raise ModelError("the model does not say which opset it uses")
        for gap in _gaps(node, opsets):
            missing.setdefault(gap, []).append(node_name(node))
    if missing:
        lines = (
            f"\n  {gap}, in node {names[0]!r}" + (f" and {len(names) - 1} more" if names[1:] else "")
            for gap, names in missing.items()
        )
        raise UnsupportedError("the model uses what graphkiln does not support:" + "".join(lines))


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _all_nodes(attribute.g)


def _gaps(node: onnx.NodeProto, opsets: dict[str, int]) -> Iterator[str]:
    name = f"{node.domain}.{node.op_type}" if canonical_domain(node.domain) else node.op_type
    found = find_operator(node, opsets)
    if found is None:
        yield f"the operator {name!r}"
        return
    for attribute in node.attribute:
        if attribute.name not in found.attributes:
            yield f"the attribute {attribute.name!r} of {name}"
    for position, input_name in enumerate(node.input):
        if input_name and not found.takes_input(position):
            yield f"input {position} of {name}"
