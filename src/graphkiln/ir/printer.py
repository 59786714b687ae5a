"""Modules as text."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from graphkiln.ir.module import Instruction, Module, Op, Value
from graphkiln.ir.types import show


def print_module(module: Module) -> str:
    return "\n".join(_lines(module, {}))


def describe(op: Op) -> str:
    """The name of an op and its attributes."""
    values = {field.name: getattr(op, field.name) for field in dataclasses.fields(op) if field.repr}
    shown = [
        _attribute(value) if len(values) == 1 else f"{k}={_attribute(value)}" for k, value in values.items()
    ]
    attributes = ", ".join(filter(None, shown))
    return type(op).__name__.lower() + (f"{{{attributes}}}" if attributes else "")


def _attribute(value: object) -> str:
    if isinstance(value, np.ndarray):
        return show(list(value.flat)) if value.size <= 4 else ""
    if isinstance(value, float):
        return f"{value:.7g}"
    return show(value) if isinstance(value, tuple) else str(value)


def _lines(module: Module, names: dict[Value, str]) -> Iterator[str]:
    for value in module.inputs:
        names[value] = f"%{len(names)}"
        yield f"{names[value]} = {describe(value.op)} : {value.type}"
    for instruction in module.instructions:
        for result in instruction.results:
            names[result] = f"%{len(names)}"
        yield _line(instruction, names)
        for inner in instruction.op.modules:
            yield from ("    " + line for line in _lines(inner, names))
    yield "return " + ", ".join(names[value] for value in module.outputs)


def _line(instruction: Instruction, names: dict[Value, str]) -> str:
    text = describe(instruction.op)
    if instruction.args:
        text += f"({', '.join(names[arg] for arg in instruction.args)})"
    if instruction.results:
        results = ", ".join(names[result] for result in instruction.results)
        text = f"{results} = {text} : {', '.join(str(result.type) for result in instruction.results)}"
    return text
