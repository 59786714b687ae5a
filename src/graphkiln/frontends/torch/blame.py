"""Refusals that name PyTorch's operator, and the line of the user's code that called it."""

import re
from pathlib import Path

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from graphkiln.errors import UnsupportedError


def user_line(stack_trace: str | None) -> str:
    """The innermost frame outside PyTorch, as the end of a phrase."""
    frames = re.findall(r'File "(.*)", line (\d+)', stack_trace or "")
    own = [frame for frame in frames if not Path(frame[0]).is_relative_to(Path(torch.__file__).parent)]
    return " at {}:{}".format(*(own or frames)[-1]) if frames else ""


def blame(node: Node) -> str:
    return f"the operator {node.target}{user_line(node.meta.get('stack_trace'))}"


def modules_of(program: ExportedProgram) -> list[GraphModule]:
    """Its own, and those of its branches and loops."""
    return [each for each in program.graph_module.modules() if isinstance(each, GraphModule)]


def nodes_of(program: ExportedProgram) -> list[Node]:
    return [node for module in modules_of(program) for node in module.graph.nodes]


def named_arguments(node: Node) -> dict[str, object]:
    names = (parameter.name for parameter in node.target._schema.arguments)
    return dict(zip(names, node.args)) | dict(node.kwargs)


def storages_of(*traced: object) -> set[int]:
    """Traced tensors share a storage where the real ones would."""
    return {leaf.untyped_storage()._cdata for leaf in tree_leaves(traced) if isinstance(leaf, torch.Tensor)}


def refuse_mutation(program: ExportedProgram) -> None:
    """Before a program is decomposed its operators write in place. Afterwards its signature says so."""
    nodes = {node.name: node for node in program.graph.nodes}
    inputs = storages_of(*(node.meta.get("val") for node in nodes.values() if node.op == "placeholder"))
    for node in nodes.values():
        if node.target == torch.ops.aten.detach_.default:
            continue  # It follows each `torch.tensor`, and writes nothing.
        parameters = getattr(getattr(node.target, "_schema", None), "arguments", ())
        written = (
            named_arguments(node).get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write
        )
        if inputs & storages_of(
            *(arg.meta.get("val") for arg in tree_leaves([*written]) if isinstance(arg, Node))
        ):
            raise UnsupportedError(f"{blame(node)} mutates an input or a buffer. Is the model in eval mode?")
    for spec in program.graph_signature.output_specs:
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.TOKEN):
            effect = "mutates" if "MUTATION" in spec.kind.name else "needs the gradients of"
            raise UnsupportedError(f"{blame(nodes[spec.arg.name])} {effect} {spec.target or 'a loss'}")


def refuse_complex(program: ExportedProgram) -> None:
    """The exporter makes them pairs of floats, which will do inside a graph but not at its edges."""
    for node in *program.graph.find_nodes(op="placeholder"), *program.graph.output_node().all_input_nodes:
        is_fed = node.name in program.graph_signature.user_inputs or node.op != "placeholder"
        if is_fed and isinstance(value := node.meta.get("val"), torch.Tensor) and value.is_complex():
            raise UnsupportedError(f"{blame(node)} gives complex numbers, as an input or an output")


def refuse_strides(program: ExportedProgram) -> None:
    """`as_strided` reads memory as it lies. The exporter takes that to be the operand, in row-major order."""
    for node in nodes_of(program):
        if str(node.target).startswith("aten.as_strided"):
            x, last = node.args[0].meta["val"], node.kwargs.get("storage_offset", node.args[-1])
            has_offset = last is not None and not isinstance(last, list | tuple)
            if not x.is_contiguous() or (has_offset and x.storage_offset() != 0):
                raise UnsupportedError(f"{blame(node)} depends on how a tensor lies in memory")
