"""Modules as graphs in Graphviz's DOT language."""

import itertools
from collections.abc import Iterator, Mapping

from graphkiln import ops
from graphkiln.cli.terminal import printable
from graphkiln.ir.module import Instruction, Module, Value
from graphkiln.ir.printer import describe

MAX_LINE_LENGTH = 70
STYLE = [
    'graph [fontname=Helvetica, fontsize=16, color="#b8bfca", style=rounded, ranksep=0.3]',
    'node [fontname=Helvetica, fontsize=11, shape=box, style="rounded,filled", color="#b8bfca"]',
    'edge [color="#636d7e", arrowsize=0.7]',
]
UNBOXED = 'shape=plain, style="", fontcolor="#636d7e"'
ENDS, HEAVY, VIEWS, OTHERS = "#fde9b8", "#c9e0f8", "#ffffff", "#eceef2"


def render_graphs(modules: Mapping[str, Module]) -> str:
    """Side by side, each under its title."""
    drawing = _Drawing()
    lines = [line for title, module in modules.items() for line in drawing.cluster(title, module)]
    return "\n".join(["digraph {", *STYLE, *lines, "}"])


class _Drawing:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._nodes: dict[Value, str] = {}

    def cluster(self, title: str, module: Module, owner: str | None = None) -> Iterator[str]:
        """The results of a sub-module lead to the node that owns it."""
        yield f"subgraph cluster{next(self._numbers)} {{"
        yield f"label={_quote(title)}"
        for value in module.inputs:
            yield from self._instruction(value.instruction, ENDS)
        for instruction in module.instructions:
            if not instruction.results or not _is_constant(instruction.results[0]):
                yield from self._instruction(instruction, _colour(instruction))
        end = f"n{next(self._numbers)}"
        yield from self._node(end, ["return"], ENDS, tuple(module.outputs))
        yield "}"
        if owner:
            yield f"{end} -> {owner} [style=dashed]"

    def _instruction(self, instruction: Instruction, colour: str) -> Iterator[str]:
        name = f"n{next(self._numbers)}"
        lines = [describe(instruction.op), *(str(result.type) for result in instruction.results)]
        yield from self._node(
            name, lines + [str(o) for o in instruction.origins[:1]], colour, instruction.args
        )
        self._nodes |= dict.fromkeys(instruction.results, name)
        for number, module in enumerate(instruction.op.modules):
            yield from self.cluster(f"{type(instruction.op).__name__.lower()} {number}", module, name)

    def _node(self, name: str, lines: list[str], colour: str, args: tuple[Value, ...]) -> Iterator[str]:
        """A constant is drawn anew beside each of its readers, which saves many long edges."""
        yield f'{name} [label={_quote(*lines)}, fillcolor="{colour}"]'
        for number, arg in enumerate(args):
            if arg in self._nodes:
                yield f"{self._nodes[arg]} -> {name}"
            else:
                yield f"{name}_{number} [label={_quote(_constant(arg))}, {UNBOXED}]"
                yield f"{name}_{number} -> {name}"


def _is_constant(value: Value) -> bool:
    return isinstance(ops.beneath_views(value).op, ops.Constant)


def _constant(value: Value) -> str:
    source = ops.beneath_views(value)
    return f"{describe(source.op)} {source.type}"


def _colour(instruction: Instruction) -> str:
    if isinstance(instruction.op, ops.MatMul | ops.Conv | ops.Attention):
        return HEAVY
    return VIEWS if isinstance(instruction.op, ops.View) else OTHERS


def _quote(*lines: str) -> str:
    """Graphviz reads both backslash escapes and HTML entities in a quoted label."""
    half = MAX_LINE_LENGTH // 2
    short = (
        f"{line[:half]}…{line[-half:]}" if line[MAX_LINE_LENGTH + 1 :] else line
        for line in map(printable, lines)
    )
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(line.translate(escapes) for line in short) + '"'
