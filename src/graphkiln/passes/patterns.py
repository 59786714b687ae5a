"""Questions that several rewrites ask about a value."""

from collections.abc import Iterator

from graphkiln.ir.module import Value
from graphkiln.ir.types import Array, is_float
from graphkiln.ops import Broadcast, Builder, Constant, Map, Reshape, scalar_of
from graphkiln.ops.rules import compact


def either_order(value: Value, function: str) -> Iterator[tuple[Value, Value]]:
    """The operands of a commutative function, both ways round. Nothing if `value` is something else."""
    if value.op == Map(function):
        yield value.args[0], value.args[1]
        yield value.args[1], value.args[0]


def scaled(value: Value) -> tuple[float, Value]:
    """`value` as a constant factor times something else."""
    factor = 1.0
    while is_float(value.dtype):
        match value:
            case Value(Map("mul"), [x, y]) if (number := scalar_of(y)) is not None:
                factor, value = factor * number, x
            case Value(Map("mul"), [y, x]) if (number := scalar_of(y)) is not None:
                factor, value = factor * number, x
            case Value(Map("div"), [x, y]) if number := scalar_of(y):
                factor, value = factor / number, x
            case _:
                break
    return factor, value


def unbroadcast(b: Builder, value: Value) -> Value:
    """The smallest value of the same rank that broadcasts to this one."""
    match value:
        case Value(Broadcast(), [source]):
            return unbroadcast(b, source)
        case Value(Constant(array)) if compact(array).size < array.size:
            return b.constant(compact(array))
    return value


def varies_along(value: Value, axis: int) -> Array | None:
    """If `value` is a constant that varies along at most this axis, its elements along it, or just one."""
    while isinstance(value.op, Broadcast):
        value = value.args[0]
    if not isinstance(value.op, Constant):
        return None
    distinct = compact(value.op.array)
    return distinct.ravel() if distinct.size == distinct.shape[axis] > 0 else None


def through_reshape(value: Value, kept: int) -> Value:
    """Look through a reshape that leaves the last `kept` axes as they are."""
    match value:
        case Value(Reshape(), [x]) if (
            min(x.rank, value.rank) >= kept and x.shape[-kept:] == value.shape[-kept:]
        ):
            return x
    return value
