"""Folds a constant scale and shift for each channel, which is what batch normalisation is, into a Conv."""

import numpy as np

from graphkiln.ir.module import Value
from graphkiln.ir.types import Array, is_float
from graphkiln.ops import Conv, constant_of
from graphkiln.passes.driver import Rewriter
from graphkiln.passes.patterns import either_order, varies_along


def _per_channel(value: Value) -> Array | None:
    """The finite numbers, shaped to broadcast, of a float constant that varies only by channel."""
    found = varies_along(value, 1) if value.rank > 2 and is_float(value.dtype) else None
    if found is None or not np.isfinite(found).all():
        return None
    return found.reshape(-1, *[1] * (value.rank - 2))


def _biased_conv(b: Rewriter, value: Value) -> tuple[Value, Array | None] | None:
    """`value` as a convolution that nothing else reads, plus a constant bias if it has one."""
    if isinstance(value.op, Conv) and b.used_once(value):
        return value, None
    for conv, addend in either_order(value, "add"):
        if (
            isinstance(conv.op, Conv)
            and b.used_once(value, conv)
            and (bias := _per_channel(addend)) is not None
        ):
            return conv, bias
    return None


def fold_scale(b: Rewriter, value: Value) -> Value | None:
    for operand, factor in either_order(value, "mul"):
        found, scale = _biased_conv(b, operand), _per_channel(factor)
        if found is None or scale is None or (weights := constant_of(found[0].args[1])) is None:
            continue
        conv, bias = found
        b.context.origins = conv.instruction.origins + b.context.origins
        result = b.emit(conv.op, conv.args[0], b.constant(weights * scale[..., None]))
        return result if bias is None else b.add(result, b.constant(bias * scale))
    return None


def fold_shift(b: Rewriter, value: Value) -> Value | None:
    for operand, addend in either_order(value, "add"):
        found, shift = _biased_conv(b, operand), _per_channel(addend)
        if found is not None and found[1] is not None and shift is not None:
            return b.add(found[0], b.constant(found[1] + shift))
    return None
