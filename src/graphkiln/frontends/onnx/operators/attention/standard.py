"""Attention as the ONNX standard defines it."""

import math
from typing import Literal

from graphkiln.frontends.onnx.operators.attention.heads import (
    AttentionMask,
    Heads,
    Stage,
    merge_heads,
    past_like,
    split_heads,
)
from graphkiln.frontends.onnx.operators.expectations import expect_paired, expect_rank, shaped
from graphkiln.frontends.onnx.registry import Node, Subgraph, operator
from graphkiln.ir.condition import less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.size import MAX_AXIS_LENGTH, Size
from graphkiln.ir.types import BOOL, FLOAT32, FLOAT64, INT64, DType, is_float
from graphkiln.ops import Builder, Softmax
from graphkiln.ops.rules import expect, expect_same_dtype
from graphkiln.ops.views import replaced

_STAGES: tuple[Stage, ...] = ("scaled", "capped", "masked", "normalized")


@operator("Attention", since=23)
def attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: bool = False,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: DType = FLOAT32,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    node: Node,
) -> list[Value | None]:
    expect_rank("Q", query, 3, 4)
    expect_same_dtype(query.type, key.type)
    expect_paired(past_key=past_key, past_value=past_value)
    expect(not (past_key and nonpad_kv_seqlen), "'nonpad_kv_seqlen' cannot be used with a past")
    expect(min(left_window_size, right_window_size) >= -1, "a window size must be -1 or more")
    queries = _as_heads(b, "Q", query, query.rank, q_num_heads)
    keys = _as_heads(b, "K", key, query.rank, kv_num_heads)
    values = _as_heads(b, "V", value, query.rank, kv_num_heads)
    batch, _, tokens, _ = queries.shape

    offset = b.scalar(0, INT64)
    if past_key and past_value:
        keys = b.concat([past_like(b, "past_key", past_key, keys), keys], 2)
        values = b.concat([past_like(b, "past_value", past_value, values), values], 2)
        offset = b.scalar(past_key.shape[2], INT64)
    stop = b.scalar(keys.shape[2], INT64)
    if nonpad_kv_seqlen:
        valid = b.unsqueeze(b.index(shaped(b, "nonpad_kv_seqlen", nonpad_kv_seqlen, batch)), 1, 2)
        offset, stop = b.sub(valid, tokens), b.min(stop, valid)
    position = b.add(offset, b.iota(tokens))
    if is_causal or right_window_size >= 0:
        stop = b.min(stop, b.add(position, 1 if is_causal else min(right_window_size, MAX_AXIS_LENGTH) + 1))
    first = b.sub(position, min(left_window_size, MAX_AXIS_LENGTH)) if left_window_size >= 0 else None

    # A narrower softmax would only lose accuracy, so it is never less than float32.
    wide = b.cast(queries, FLOAT64) if softmax_precision == FLOAT64 else b.widen(queries)
    bias = attn_mask and _bias(b, attn_mask, keys.shape[2], wide.dtype)
    heads = Heads(b, wide, keys, values, AttentionMask(bias, first, stop), scale, softcap)
    result = b.cast(heads.attend(), query.dtype)
    scores = b.cast(heads.scores(_STAGES[qk_matmul_output_mode]), query.dtype) if node.wants(3) else None
    return [result if query.rank == 4 else merge_heads(b, result), keys, values, scores]


def _as_heads(b: Builder, name: str, x: Value, rank: int, heads: int | None) -> Value:
    expect_rank(name, x, rank)
    if rank == 4:
        return shaped(b, name, x, None, heads or None, None, None)
    expect(heads is not None, "inputs of rank 3 need 'q_num_heads' and 'kv_num_heads'")
    return split_heads(b, name, x, heads or 0)


def _bias(b: Builder, mask: Value, length: Size, dtype: DType) -> Value:
    """What a mask adds to the scores. Nothing sees the keys beyond its end."""
    bias = b.select(mask, b.scalar(0, dtype), -math.inf) if mask.dtype == BOOL else b.cast(mask, dtype)
    if mask.rank == 0:
        return bias
    b.require(less_equal(mask.shape[-1], length), f"the mask {mask.type} is longer than the {length} keys")
    return b.pad(bias, [0] * mask.rank, replaced(mask.shape, -1, length), -math.inf)


@operator("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    *,
    scale: float | None = None,
    softmax_precision: DType | None = None,
    score_mod: Subgraph | None = None,
    prob_mod: Subgraph | None = None,
) -> Value:
    for name, x in (("Q", query), ("K", key), ("V", value)):
        expect_rank(name, x, 4)
    expect_same_dtype(query.type, key.type, value.type)
    precision = b.widen(query).dtype if softmax_precision is None else softmax_precision
    expect(is_float(precision), "'softmax_precision' must be a type of floats")
    heads = Heads(
        b, b.cast(query, FLOAT64) if precision == FLOAT64 else query, key, value, AttentionMask(), scale
    )
    if score_mod is None and prob_mod is None:
        return b.cast(heads.attend(), query.dtype)

    def modified(name: str, modifier: Subgraph | None, x: Value) -> Value:
        results = modifier(b, b.cast(x, precision)) if modifier else [x]
        expect(len(results) == 1, f"{name!r} must have one output, but has {len(results)}")
        return b.cast(shaped(b, name, results[0], *x.shape), x.dtype)

    scores = modified("score_mod", score_mod, heads.scores("scaled"))
    weights = modified("prob_mod", prob_mod, b.emit(Softmax((3,)), scores))
    return b.cast(heads.weigh(weights), query.dtype)
