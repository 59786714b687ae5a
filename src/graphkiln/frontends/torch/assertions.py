"""Keeps a program's assertions about its data. The exporter drops them, but the trace may rest on them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import onnx_ir
import torch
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
_SETTLED = aten.sym_constrain_range_for_size.default, aten._assert_tensor_metadata.default


def remove_settled(program: ExportedProgram) -> None:
    """Tracing has settled those about types, and guards do those about the inputs' sizes."""
    for module in modules_of(program):
        for node in module.graph.nodes:
            if node.target in ASSERTIONS and _is_about_data(node.args[0]):
                node.meta["val"] = torch.empty((), dtype=torch.bool)
            elif node.target in ASSERTIONS or node.target in _SETTLED:
                module.graph.erase_node(node)
        module.recompile()


def _is_about_data(condition: object) -> bool:
    value = condition.meta["val"] if isinstance(condition, Node) else condition
    return isinstance(value, torch.Tensor) or bool(free_unbacked_symbols(value))


@contextmanager
def keeping_assertions(graph: onnx_ir.Graph) -> Iterator[None]:
    """In here they are outputs, so that they do not count as dead code."""
    count = len(graph.outputs)
    for node in graph:
        if node.op_type == "Identity" and getattr(node.meta.get("node"), "target", None) in ASSERTIONS:
            node.name = f"{ASSERTION} {len(graph.outputs) - count}: {''.join(node.meta['node'].args[1:])}"
            graph.outputs.append(node.outputs[0])
    yield
    del graph.outputs[count:]
