"""Conditions that a model states for its inputs, since ONNX has no assertion.

A traced model is right only for the inputs that take the traced path. In the metadata, under `KEY`, is a JSON
list of conditions in Python's syntax, in which `size('x', 1)` is the length of axis 1 of the input x. A
condition on data is the result of a node whose name starts with `ASSERTION`.
"""

import ast
import json
import operator
from collections.abc import Callable, Mapping
from functools import reduce

import onnx

from graphkiln.errors import ModelError
from graphkiln.ir.condition import Condition, equal, less, less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.size import Size, floor_div, maximum, minimum
from graphkiln.ir.types import BOOL, INT64
from graphkiln.ops import Builder

KEY = "graphkiln.requirements"
ASSERTION = "graphkiln.assertion"

_ARITHMETIC: dict[object, Callable[[Size, Size], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: floor_div,
    ast.Mod: lambda a, b: a - b * floor_div(a, b),
    "min": minimum,
    "max": maximum,
    ast.And: minimum,
    ast.Or: maximum,
}
_RELATIONS: dict[object, Callable[[Size, Size], Condition]] = {
    ast.Eq: equal,
    ast.NotEq: lambda a, b: ~equal(a, b),
    ast.Lt: less,
    ast.LtE: less_equal,
}


def require_stated(b: Builder, model: onnx.ModelProto, inputs: Mapping[str, Value]) -> None:
    for entry in (entry for entry in model.metadata_props if entry.key == KEY):
        try:
            texts = json.loads(entry.value)
            conditions = [_condition(ast.parse(text, mode="eval").body, inputs) for text in texts]
        except (ValueError, SyntaxError, TypeError, LookupError, ZeroDivisionError, RecursionError) as error:
            raise ModelError(f"the metadata {KEY!r} does not suit the model's inputs: {error!r}") from None
        for text, condition in zip(texts, conditions):
            b.require(condition, f"the model was traced for inputs with {text}")


def require_true(b: Builder, truths: Value) -> None:
    is_true = b.cast(b.cast(truths, BOOL), INT64)
    (holds,) = b.sizes(b.reshape(b.reduce("min", is_true, range(truths.rank)), [1]), 0, 1)
    b.require(less_equal(1, holds), "it does not hold for these feeds")


def _condition(node: ast.expr, inputs: Mapping[str, Value]) -> Condition:
    match node:
        case ast.Compare(left, [relation], [right]):
            return _RELATIONS[type(relation)](_size(left, inputs), _size(right, inputs))
        case ast.BoolOp(joint, parts):
            truths = (_condition(part, inputs).as_size() for part in parts)
            return less_equal(1, reduce(_ARITHMETIC[type(joint)], truths))
    raise ValueError(ast.unparse(node))


def _size(node: ast.expr, inputs: Mapping[str, Value]) -> Size:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -_size(operand, inputs)
        case ast.BinOp(left, operation, right):
            return _ARITHMETIC[type(operation)](_size(left, inputs), _size(right, inputs))
        case ast.Call(ast.Name("size"), [ast.Constant(str(name)), ast.Constant(int(axis))]):
            return inputs[name].shape[axis]
        case ast.Call(ast.Name(function), parts):
            return reduce(_ARITHMETIC[function], (_size(part, inputs) for part in parts))
    raise ValueError(ast.unparse(node))
