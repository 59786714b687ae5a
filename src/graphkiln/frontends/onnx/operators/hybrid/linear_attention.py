"""LinearAttention, as ONNX and as ONNX Runtime define it."""

from typing import Literal

from graphkiln.frontends.onnx.operators.attention.heads import group_size, split_heads
from graphkiln.frontends.onnx.operators.expectations import expect_rank, shaped
from graphkiln.frontends.onnx.operators.hybrid.recurrence import (
    Tokens,
    UpdateRule,
    as_float32,
    expect_gates,
    recur,
)
from graphkiln.frontends.onnx.registry import operator
from graphkiln.ir.module import Value
from graphkiln.ir.types import FLOAT32
from graphkiln.ops import Builder
from graphkiln.ops.rules import expect


@operator("LinearAttention", since=27)
def linear_attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    scale: float = 0.0,
    update_rule: UpdateRule = "gated_delta",
    chunk_size: int = 64,  # A hint, which does not change the result.
) -> tuple[Value, Value]:
    expect_gates(update_rule, decay, beta)
    if group_size(q_num_heads, kv_num_heads) > 1:
        expect(v_num_heads == 0, "with 'v_num_heads', the queries and the keys must have as many heads")
    expect_rank("query", query, 3)
    key = shaped(b, "key", key, None, None, b.static(query.shape[2]) // q_num_heads * kv_num_heads)
    heads = q_num_heads, v_num_heads or kv_num_heads
    return _attend(b, query, key, value, past_state, decay, beta, *heads, scale)


@operator("LinearAttention", domain="com.microsoft")
def contrib_linear_attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    update_rule: UpdateRule = "gated_delta",
    chunk_size: int = 64,  # A hint, which does not change the result.
    state_window: Literal[0] = 0,
) -> tuple[Value, Value]:
    """The keys may have fewer heads than the values, and a gate that the rule does not use is passed over."""
    decay, beta = decay if "gated" in update_rule else None, beta if "delta" in update_rule else None
    expect_gates(update_rule, decay, beta)
    return _attend(b, query, key, value, past_state, decay, beta, q_num_heads, kv_num_heads, scale)


def _attend(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None,
    decay: Value | None,
    beta: Value | None,
    query_heads: int,
    heads: int,
    scale: float,
) -> tuple[Value, Value]:
    queries = split_heads(b, "query", as_float32(b, "query", query), query_heads)
    batch, _, count, size = queries.shape
    key_size = b.static(size)

    def split(name: str, x: Value, widths: dict[int, int]) -> Value:
        """`widths` gives the number of heads for each length that the last axis may have."""
        x = shaped(b, name, as_float32(b, name, x), batch, count, None)
        width = b.static(x.shape[2])
        expect(width in widths, f"{name!r} is {x.type}, but its last axis must be one of {sorted(widths)}")
        return split_heads(b, name, x, widths[width])

    values = split_heads(
        b, "value", shaped(b, "value", as_float32(b, "value", value), batch, count, None), heads
    )
    expect(
        max(query_heads, heads) % min(query_heads, heads) == 0,
        f"{query_heads} query heads cannot be matched evenly with {heads} value heads",
    )
    tokens = Tokens(
        queries,
        split("key", key, {n * key_size: n for n in range(1, heads + 1) if heads % n == 0}),
        values,
        decay and b.map("exp", split("decay", decay, {heads: heads, heads * key_size: heads})),
        beta and split("beta", beta, {1: 1, heads: heads}),
    )
    shape = batch, heads, key_size, values.shape[3]
    if past_state is None:
        state = b.full(shape, 0, FLOAT32)
    else:
        state = shaped(b, "past_state", as_float32(b, "past_state", past_state), *shape)
    outputs, state = recur(b, tokens, state, scale)
    outputs = b.reshape(outputs, (batch, count, outputs.shape[2] * outputs.shape[3]))
    return b.cast(outputs, query.dtype), b.cast(state, (past_state or query).dtype)
