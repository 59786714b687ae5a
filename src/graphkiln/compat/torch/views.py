"""Outputs that are views of a graph's inputs must stay so. They cost nothing, so PyTorch makes them."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node

from graphkiln.errors import UnsupportedError
from graphkiln.frontends.torch.blame import blame, storages_of


def traced_value(node: Node | None) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


class InputViews:
    def __init__(self, module: GraphModule) -> None:
        inputs, outputs = module.graph.find_nodes(op="placeholder"), module.graph.output_node().args[0]
        given = storages_of(*map(traced_value, inputs))
        self.positions = [n for n, node in enumerate(outputs) if given & storages_of(traced_value(node))]
        """Among the outputs."""
        views = [outputs[n] for n in self.positions]
        needed = _with_ancestors(views)
        if any(storages_of(traced_value(node)) - given for node in needed):
            raise UnsupportedError(f"{blame(views[0])} returns an input's own memory, as a view or mutated")
        self._make = _subgraph(module, needed, views) if views else lambda *args: ()

    def among(self, others: list[Any], args: Sequence[Any]) -> list[Any]:
        """All the outputs, given those that were computed."""
        for position, view in zip(self.positions, self._make(*args)):
            others.insert(position, view)
        return others


def _subgraph(module: GraphModule, nodes: set[Node], outputs: Sequence[Node]) -> Any:
    """A function of the module's own arguments."""
    graph, copies = Graph(), dict[Node, Node]()
    for node in module.graph.nodes:
        if node in nodes or node.op == "placeholder":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return GraphModule(module, graph).forward


def _with_ancestors(nodes: Sequence[Node]) -> set[Node]:
    found, waiting = set(nodes), list(nodes)
    for node in waiting:
        waiting += (new := set(node.all_input_nodes) - found)
        found |= new
    return found
