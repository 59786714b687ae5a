"""Keeps a program's assertions about its data. The exporter drops them, but the trace may rest on them."""

import itertools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import onnx_ir
import torch
from onnx_ir.passes.common import InlinePass
from onnxscript import BOOL
from onnxscript import opset18 as op
from onnxscript.onnx_types import TensorType
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from graphkiln.frontends.onnx.requirements import ASSERTION
from graphkiln.frontends.torch.blame import modules_of

aten = torch.ops.aten


def _assert(self: TensorType, assert_msg: str = "") -> TensorType:
    return op.Identity(op.Cast(self, to=BOOL.dtype))


ASSERTIONS: dict[Any, Callable[..., Any]] = dict.fromkeys(
    [aten._assert_scalar.default, aten._assert_async.default, aten._assert_async.msg], _assert
)
_TRUTH = torch.empty((), dtype=torch.bool)
_SETTLED = aten.sym_constrain_range_for_size.default, aten._assert_tensor_metadata.default


def remove_settled(program: ExportedProgram) -> None:
    """Tracing has settled those about types, and guards do those about the inputs' sizes."""
    for module in modules_of(program):
        for node in module.graph.nodes:
            if node.target in ASSERTIONS and _is_about_data(node.args[0]):
                node.meta["val"] = _TRUTH
            elif node.target in ASSERTIONS or node.target in _SETTLED:
                module.graph.erase_node(node)
        module.recompile()


def _is_about_data(condition: object) -> bool:
    value = condition.meta["val"] if isinstance(condition, Node) else condition
    return isinstance(value, torch.Tensor) or bool(free_unbacked_symbols(value))


def assert_not_squeezed(program: ExportedProgram) -> None:
    """A dynamic axis is traced as one that `squeeze` leaves alone. Guards see only to the inputs' axes."""
    for module in modules_of(program):
        for node in module.graph.find_nodes(op="call_function", target=aten.squeeze.dim):
            x, axis = node.args
            size = x.meta["val"].shape[axis] if x.meta["val"].ndim else 1
            is_guarded = module is program.graph_module and not free_unbacked_symbols(size)
            if isinstance(size, torch.SymInt) and not is_guarded:
                with module.graph.inserting_before(node):
                    length = module.graph.call_function(aten.sym_size.int, (x, axis))
                    holds = module.graph.call_function(operator.ne, (length, 1))
                    check = module.graph.call_function(
                        aten._assert_scalar.default, (holds, "squeeze was traced for an axis that it keeps")
                    )
                length.meta["val"], holds.meta["val"], check.meta["val"] = size, size != 1, _TRUTH
                module.recompile()


@contextmanager
def keeping_assertions(model: onnx_ir.Model) -> Iterator[None]:
    """In here they are outputs of their graphs, so that they do not count as dead code."""
    InlinePass()(model)
    counts, numbers = {graph: len(graph.outputs) for graph in model.graphs()}, itertools.count()
    for graph in counts:
        for node in graph:
            if node.op_type == "Identity" and getattr(node.meta.get("node"), "target", None) in ASSERTIONS:
                node.name = f"{ASSERTION} {next(numbers)}: {''.join(node.meta['node'].args[1:])}"
                graph.outputs.append(node.outputs[0])
    yield
    for graph, count in counts.items():
        del graph.outputs[count:]
