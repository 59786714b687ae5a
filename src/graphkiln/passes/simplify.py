"""Identities that hold for every input, NaN and the sign of zero included."""

from graphkiln.ir.module import Value
from graphkiln.ir.narrow import BFLOAT16
from graphkiln.ir.types import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, is_integer
from graphkiln.ops import Cast, Iota, Map, Reshape, Transpose, beneath_views, scalar_of
from graphkiln.passes.driver import Rewriter
from graphkiln.passes.patterns import either_order

_LOSSLESS = {(FLOAT16, FLOAT32), (BFLOAT16, FLOAT32), (FLOAT32, FLOAT64), (INT32, INT64), (BOOL, INT64)}


def neutral_operand(b: Rewriter, value: Value) -> Value | None:
    neutrals = [("mul", 1)]
    if is_integer(value.dtype):
        neutrals.append(("add", 0))
    if value.dtype == BOOL:
        neutrals += [("and", True), ("or", False)]
    for function, neutral in neutrals:
        for x, y in either_order(value, function):
            if scalar_of(y) == neutral:
                return x
    return value.args[0] if value.op == Map("div") and scalar_of(value.args[1]) == 1 else None


def settled_select(b: Rewriter, value: Value) -> Value | None:
    match value:
        case Value(Map("select"), [condition, x, y]) if (truth := scalar_of(condition)) is not None:
            return x if truth else y
        case Value(Map("select"), [Value(Map("not"), [condition]), x, y]):
            return b.select(condition, y, x)
    return None


def position_is_not_negative(b: Rewriter, value: Value) -> Value | None:
    """Exporters start an attention mask from `arange(n) >= 0`, which would make it vary by query."""
    match value:
        case Value(Map("le"), [zero, position]) if scalar_of(zero) == 0:
            if isinstance(beneath_views(position).op, Iota):
                return b.full(value.shape, True, BOOL)
    return None


def cast_of_cast(b: Rewriter, value: Value) -> Value | None:
    match value:
        case Value(Cast(dtype), [Value(Cast(middle), [x])]) if (x.dtype, middle) in _LOSSLESS:
            return b.cast(x, dtype)
    return None


def view_of_view(b: Rewriter, value: Value) -> Value | None:
    """The builder joins these as it goes, but other rewrites can bring two together afterwards."""
    match value:
        case Value(Reshape(shape), [x]):
            return b.reshape(x, shape)
        case Value(Transpose(perm), [x]):
            return b.transpose(x, perm)
    return None


RULES = (neutral_operand, settled_select, position_is_not_negative, cast_of_cast, view_of_view)
