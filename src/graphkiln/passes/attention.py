"""Finds `softmax(queries @ keys * scale + mask) @ values`, so that the scores never reach memory."""

from graphkiln.ir.module import Value
from graphkiln.ir.size import product
from graphkiln.ops import Attention, Map, MatMul, Reshape, Softmax, Transpose, scalar_of
from graphkiln.passes.driver import Rewriter
from graphkiln.passes.lowering import has_attention_kernel
from graphkiln.passes.patterns import either_order, scaled, through_reshape


def fuse_attention(b: Rewriter, value: Value) -> Value | None:
    if value.op != MatMul():
        return None
    weights, values = through_reshape(value.args[0], 2), value.args[1]
    zeroes_nan = False
    match weights:
        # PyTorch's exporter replaces the NaN of a fully masked row by zeros.
        case Value(Map("select"), [Value(Map("eq"), same), kept, zero]) if same == (kept, kept):
            if scalar_of(zero) != 0 or b.uses[kept] > 2:
                return None
            weights, zeroes_nan = kept, True
    if weights.op != Softmax((weights.rank - 1,)) or not (zeroes_nan or b.used_once(weights)):
        return None
    found = _scores(b, weights.args[0])
    if found is None:
        return None
    scale, scores, masks = found
    (query_scale, queries), (key_scale, keys) = (_unscaled(b, operand) for operand in scores.args)
    if not has_attention_kernel(queries, values):
        return None

    batch = (1, 1, *weights.shape[:-2])
    heads = (product(batch[:-1]), batch[-1])
    bias = None
    for mask in masks:
        mask = b.reshape(mask, (*heads, 1, *mask.shape[-2:]))
        bias = b.add(bias, mask) if bias else mask
    attention = Attention(scale * query_scale * key_scale, zero_rows="undefined" if zeroes_nan else "never")
    result = attention.attend(
        b,
        b.reshape(queries, (*heads, 1, *queries.shape[-2:])),
        b.move_axis(b.reshape(keys, heads + keys.shape[-2:]), 3, 2),
        b.reshape(values, heads + values.shape[-2:]),
        bias=bias,
    )
    return b.reshape(result, value.shape)


def _unscaled(b: Rewriter, value: Value) -> tuple[float, Value]:
    """`value` as a factor times something else. Some models scale before they split their heads."""
    factor, value = scaled(value)
    if isinstance(value.op, Reshape | Transpose):
        inner, source = _unscaled(b, value.args[0])
        return factor * inner, value if source is value.args[0] else b.emit(value.op, source)
    return factor, value


def _scores(b: Rewriter, value: Value, depth: int = 3) -> tuple[float, Value, list[Value]] | None:
    """`value` as a factor times a GEMM, plus masks."""
    value = through_reshape(value, 2)
    scale, inner = scaled(value)
    inner = through_reshape(inner, 2)
    if inner.op == MatMul() and b.used_once(value, inner):
        return scale, inner, []
    for scores, mask in either_order(value, "add"):
        if depth and b.used_once(value) and (found := _scores(b, scores, depth - 1)):
            return found[0], found[1], [*found[2], mask]
    return None
