"""A graph that Dynamo has traced, as a function of tensors that `torch.export` can trace again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.traceback import preserve_node_meta

from graphkiln.compat.torch.views import InputViews, traced_value
from graphkiln.errors import InputError, UnsupportedError
from graphkiln.frontends.torch import quietly
from graphkiln.frontends.torch.blame import blame
from graphkiln.ir.size import MAX_AXIS_LENGTH


class TracedGraph(torch.nn.Module):
    """Dynamo passes dynamic sizes as integers. One that is no tensor's becomes the length of an empty one.

    It passes a dynamic float, such as a normalisation's epsilon, as a tensor. Those become constants.
    """

    def __init__(self, module: GraphModule, example_inputs: Sequence[Any]) -> None:
        super().__init__()
        self._interpreter = Interpreter(module)
        inputs = module.graph.find_nodes(op="placeholder")
        self._traced = [traced_value(node) for node in inputs]
        outputs = module.graph.output_node().args[0]
        _check(inputs, example_inputs, outputs)
        self._views = InputViews(module)
        self._outputs = self._computed(outputs)
        _check_gradients(module, outputs, self._outputs)
        self._output_kinds = [_kind_of(traced_value(node)) for node in self._outputs]

        self._floats = [n for n, node in enumerate(inputs) if _is_float(node)]
        self._constants: dict[int, float] = {}
        self._passed = [
            n for n, x in enumerate(self._traced) if isinstance(x, torch.Tensor) and n not in self._floats
        ]
        """The positions of the arguments that the function takes."""
        self._axes = {
            size.node.expr: (number, axis)
            for number, position in enumerate(self._passed)
            for axis, size in enumerate(self._traced[position].shape)
            if isinstance(size, torch.SymInt)
        }
        self._tensor_count = len(self._passed)
        for position, (node, x) in enumerate(zip(inputs, self._traced)):
            is_open = isinstance(x, torch.SymInt) and not x.node.expr.is_Integer
            if is_open and node.users and x.node.expr not in self._axes:
                self._axes[x.node.expr] = len(self._passed), 0
                self._passed.append(position)
        self.frozen = [n for n, position in enumerate(self._passed) if _is_state(inputs[position])]
        """Which of the function's arguments are parameters or buffers."""

    @property
    def computes_nothing(self) -> bool:
        """Between two of its breaks, Dynamo may leave a graph that returns only views, or nothing at all."""
        return not self._outputs

    def _computed(self, outputs: Sequence[Any]) -> list[Any]:
        return [x for position, x in enumerate(outputs) if position not in self._views.positions]

    def tensors_for(self, args: Sequence[Any]) -> list[torch.Tensor]:
        passed = [args[position] for position in self._passed]
        for number in range(self._tensor_count, len(passed)):
            if not 0 <= passed[number] < MAX_AXIS_LENGTH:
                raise InputError("a dynamic integer is negative, or too large for a size")
            passed[number] = torch.empty(passed[number], 0)
        return passed

    def floats_of(self, args: Sequence[Any]) -> list[float]:
        return [args[position].item() for position in self._floats]

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args: list[Any] = [None] * len(self._traced)
        for position, tensor in zip(self._passed, tensors):
            args[position] = tensor
        for position, x in enumerate(self._traced):
            if isinstance(x, torch.SymInt) and x.node.expr.is_Integer:  # Tracing has fixed it, as an axis.
                args[position] = int(x.node.expr)
            elif isinstance(x, torch.SymInt) and (place := self._axes.get(x.node.expr)):
                args[position] = tensors[place[0]].shape[place[1]]
        inputs = self._interpreter.graph.find_nodes(op="placeholder")
        known = {user: x for position, x in self._constants.items() for user in inputs[position].users}
        with preserve_node_meta():
            results = self._interpreter.run(*args, initial_env=known)
        pairs = zip(self._computed(results), self._output_kinds)
        return tuple(x if kind is None else torch.scalar_tensor(x, dtype=kind) for x, kind in pairs)

    def check_results(self, tensors: Sequence[torch.Tensor]) -> None:
        for node, found in zip(self._outputs, tensors, strict=True):
            if isinstance(x := traced_value(node), torch.Tensor) and (x.dtype, x.ndim) != (
                found.dtype,
                found.ndim,
            ):
                raise UnsupportedError(f"the translation of {blame(node)} gives another type or rank")

    def results_from(self, tensors: Sequence[torch.Tensor], args: Sequence[Any]) -> list[Any]:
        pairs = zip(tensors, self._output_kinds, strict=True)
        return self._views.among([x if kind is None else x.item() for x, kind in pairs], args)

    def export(self, tensors: Sequence[torch.Tensor], floats: Sequence[float]) -> ExportedProgram:
        self._constants = dict(zip(self._floats, floats))
        shapes = [[*getattr(self._traced[n], "shape", [self._traced[n]])] for n in self._passed]
        dynamic = tuple(
            {a: Dim.AUTO for a, n in enumerate(shape) if isinstance(n, torch.SymInt)} for shape in shapes
        )
        examples = tuple(tensor.detach() for tensor in tensors)
        try:
            with quietly():
                return torch.export.export(self, examples, dynamic_shapes=(dynamic,) if examples else None)
        except Exception as error:  # Tracing can fail in any way in which the model's code can.
            raise UnsupportedError(
                f"torch.export fails on it: {str(error).strip().partition(chr(10))[0]}"
            ) from error


def _is_float(node: Node) -> bool:
    is_double = getattr(traced_value(node), "dtype", None) == torch.float64
    return is_double and bool(node.users) and all(user.target == "item" for user in node.users)


def _is_state(node: Node) -> bool:
    is_marked = "_dynamo_static_input_type" in node.meta.get("tensor_dict", {})
    is_fixed = not any(
        isinstance(size, torch.SymInt) for size in getattr(traced_value(node), "shape", [traced_value(node)])
    )
    return is_fixed and (is_marked or isinstance(traced_value(node), torch.nn.Parameter))


def _kind_of(output: object) -> torch.dtype | None:
    """The element type that carries an output which is no tensor."""
    match output:
        case torch.Tensor():
            return None
        case bool() | torch.SymBool():
            return torch.bool
        case int() | torch.SymInt():
            return torch.int64
        case float() | torch.SymFloat():
            return torch.float64
    raise UnsupportedError(f"it returns a {type(output).__name__}")


def _check(inputs: Sequence[Node], examples: Sequence[Any], outputs: Sequence[Node]) -> None:
    for node, x in zip(inputs, examples):
        is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu and x.layout == torch.strided
        if not is_plain and not isinstance(x, torch.SymInt):
            raise UnsupportedError(f"its input {node.name} is not a plain tensor on the CPU")
    if torch.is_autocast_enabled("cpu"):
        raise UnsupportedError('autocast is on. In its place, give options={"precision": "bf16"}')
    for node in outputs:
        if not getattr(traced_value(node), "is_cpu", True):
            raise UnsupportedError(f"{blame(node)} gives a tensor that is not on the CPU")


def _check_gradients(module: GraphModule, outputs: Sequence[Node], computed: Sequence[Node]) -> None:
    """A view of a parameter claims to need them, even where nothing records any."""
    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    modes = [torch.is_grad_enabled(), *(node.args[0] for node in switches)]
    if modes[-1] != modes[0]:
        raise UnsupportedError("it switches gradients on or off for its caller")
    for node in outputs if any(modes) else computed:
        if getattr(traced_value(node), "requires_grad", False):
            raise UnsupportedError("it needs gradients. For inference, call it under torch.no_grad()")
