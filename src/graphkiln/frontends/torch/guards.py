"""Spells what PyTorch assumed of the sizes while it traced, as `frontends/onnx/requirements.py` reads it."""

from collections.abc import Container, Iterator
from fractions import Fraction
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from graphkiln.ir.size import MAX_AXIS_LENGTH

_RELATIONS = {"==": "{0} == {1}", "!=": "{0} != {1}", "<": "{0} < {1}", "<=": "{0} <= {1}"}
_RELATIONS |= {">": "{1} < {0}", ">=": "{1} <= {0}"}
_OPERATORS = {"Add": " + ", "Mul": " * ", "And": " and ", "Or": " or "}
_OPERATORS |= dict.fromkeys(["FloorDiv", "CleanDiv"], " // ") | dict.fromkeys(["Mod", "PythonMod"], " % ")


class _Unspeakable(Exception):
    pass


def conditions_on_sizes(program: ExportedProgram, names: Container[str]) -> list[str]:
    """`names` are those of the inputs. What cannot be spelt holds its sizes to those of the example."""
    placeholders = (node for node in program.graph.nodes if node.op == "placeholder" and node.name in names)
    sizes = {
        f"size({node.name!r}, {axis})": size.node
        for node in placeholders
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ()))
        if isinstance(size, torch.SymInt)
    }
    if not sizes:
        return []
    symbols: dict[Any, str] = {}
    for text, size in sorted(sizes.items(), key=lambda pair: not pair[1].expr.is_Symbol):
        line = size.expr.as_poly(*size.expr.free_symbols) if len(size.expr.free_symbols) == 1 else None
        if line is not None and line.degree() == 1:  # A derived size is a multiple of another, plus a number.
            factor, offset = line.all_coeffs()
            symbols.setdefault(
                line.gen, text if size.expr.is_Symbol else f"(({text} - {offset}) // {factor})"
            )

    conditions = []
    for text, size in sizes.items():
        try:
            conditions += [f"{text} == {spelt}"] if (spelt := _spell(size.expr, symbols)) != text else []
        except _Unspeakable:
            conditions.append(f"{text} == {size.hint}")
    environment = next(iter(sizes.values())).shape_env
    for guard in *_assumptions(environment, symbols), *_not_squeezed(program, symbols):
        try:
            conditions.append(_spell(guard, symbols))
        except _Unspeakable:
            involved = (item for item in sizes.items() if item[1].expr.free_symbols & guard.free_symbols)
            conditions += (f"{text} == {size.hint}" for text, size in involved)
    return [*dict.fromkeys(conditions)]


def _assumptions(environment: Any, symbols: Container[Any]) -> Iterator[Any]:
    """PyTorch traces as if every size were 2 or more, but lets an exported program take 0 and 1."""
    for symbol, bounds in environment.var_to_range.items():
        if symbol in symbols:
            yield from [sympy.Le(bounds.lower, symbol)] if bounds.lower > 2 else []
            yield from [sympy.Le(symbol, bounds.upper)] if bounds.upper < MAX_AXIS_LENGTH else []
    deferred = (each for asserts in environment.deferred_runtime_asserts.values() for each in asserts)
    for guard in *environment.guards, *deferred:
        expression = environment.replace(guard.expr)
        if expression.free_symbols and all(symbol in symbols for symbol in expression.free_symbols):
            yield expression


def _not_squeezed(program: ExportedProgram, symbols: Container[Any]) -> Iterator[Any]:
    """A dynamic axis is traced as one that `squeeze` leaves alone. PyTorch records no guard for that."""
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.squeeze.dim):
        shape = node.args[0].meta["val"].shape
        if shape and isinstance(size := shape[node.args[1]], torch.SymInt):
            free = size.node.expr.free_symbols
            if free and all(symbol in symbols for symbol in free):
                yield sympy.Ne(size.node.expr, 1, evaluate=False)


def _spell(expression: Any, symbols: dict[Any, str]) -> str:
    if expression in symbols:
        return symbols[expression]
    if expression.is_Integer:
        return str(expression)
    kind, args = type(expression).__name__, expression.args
    if kind in ("TruncToInt", "FloorToInt"):
        return _spell_scaled(args[0], symbols)
    parts = [_spell(arg, symbols) for arg in args]
    if expression.is_Relational:
        return _RELATIONS[expression.rel_op].format(*parts)
    if kind in _OPERATORS:
        return f"({_OPERATORS[kind].join(parts)})"
    if kind in ("Min", "Max"):
        return f"{kind.lower()}({', '.join(parts)})"
    if kind in ("Pow", "PowByNatural") and args[1].is_Integer and 0 < args[1] <= 8:
        return f"({' * '.join(parts[:1] * int(args[1]))})"
    raise _Unspeakable


def _spell_scaled(product: Any, symbols: dict[Any, str]) -> str:
    """A size times a float, rounded down, as resizing has it. A short fraction makes that exact."""
    factor, rest = product.as_coeff_Mul()
    scale = Fraction(float(factor))
    if type(rest).__name__ != "ToFloat" or not 0 < scale.numerator < 1024 > scale.denominator:
        raise _Unspeakable
    return f"(({_spell(rest.args[0], symbols)} * {scale.numerator}) // {scale.denominator})"
