"""Moves broadcasts later, so that work is done once and a consumer can see what repeats."""

from graphkiln.ir.module import Value
from graphkiln.ir.size import Size
from graphkiln.ops import Broadcast, Cast, Concat, Map, Reshape, Transpose
from graphkiln.ops.views import replaced, reshape_groups
from graphkiln.passes.driver import Rewriter
from graphkiln.passes.patterns import unbroadcast


def _common_shape(values: list[Value]) -> tuple[Size, ...]:
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*(v.shape for v in values)))


def past_pointwise(b: Rewriter, value: Value) -> Value | None:
    if not isinstance(value.op, Map | Cast):
        return None
    args = [unbroadcast(b, arg) for arg in value.args]
    shape = _common_shape(args)
    if shape == value.shape:
        return None
    return b.broadcast(b.emit(value.op, *(b.broadcast(arg, shape) for arg in args)), value.shape)


def past_concat(b: Rewriter, value: Value) -> Value | None:
    if not isinstance(value.op, Concat):
        return None
    axis = value.op.axis
    parts = [unbroadcast(b, part) for part in value.args]
    shape = _common_shape(parts)
    if replaced(shape, axis) == replaced(value.shape, axis):
        return None
    parts = [b.broadcast(new, replaced(shape, axis, old.shape[axis])) for new, old in zip(parts, value.args)]
    return b.broadcast(b.concat(parts, axis), value.shape)


def past_view(b: Rewriter, value: Value) -> Value | None:
    match value:
        case Value(Broadcast(shape), [Value(Broadcast(), [x])]):
            return b.broadcast(x, shape)
        case Value(Transpose(perm), [Value(Broadcast(), [x])]):
            return b.broadcast(b.transpose(x, perm), value.shape)
        case Value(Reshape(shape), [Value(Broadcast(full), [x])]):
            smaller: list[Size] = []
            for old, new in reshape_groups(full, shape):
                if x.shape[old] != full[old] and set(x.shape[old]) != {1}:
                    return None  # Axes that repeat are being merged with axes that do not.
                smaller += shape[new] if x.shape[old] == full[old] else [1] * len(shape[new])
            return b.broadcast(b.reshape(x, smaller), shape)
    return None


RULES = (past_pointwise, past_concat, past_view)
