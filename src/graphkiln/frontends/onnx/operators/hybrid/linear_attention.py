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
    recur_by_token,
)
from graphkiln.frontends.onnx.registry import Node, operator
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
    node: Node,
) -> list[Value]:
    expect_gates(update_rule, decay, beta)
    if group_size(q_num_heads, kv_num_heads) > 1:
        expect(v_num_heads == 0, "with 'v_num_heads', the queries and the keys must have as many heads")
    expect_rank("query", query, 3)
    key = shaped(b, "key", key, None, None, b.static(query.shape[2]) // q_num_heads * kv_num_heads)
    heads = q_num_heads, v_num_heads or kv_num_heads
    return _attend(
        b, query, key, value, past_state, decay, beta, *heads, scale, gives_each_state=node.wants(2)
    )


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
) -> list[Value]:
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
    gives_each_state: bool = False,
) -> list[Value]:
    queries = split_heads(b, "query", as_float32(b, "query", query), query_heads)
    batch, _, count, size = queries.shape
    key_size = b.static(size)

    def per_token(name: str, x: Value) -> Value:
        return shaped(b, name, as_float32(b, name, x), batch, count, None)

    def gate(name: str, x: Value, *widths: int) -> Value:
        width = b.static(per_token(name, x).shape[2])
        expect(width in widths, f"{name!r} is {x.type}, but its last axis must be {widths[0]} or {widths[1]}")
        return split_heads(b, name, per_token(name, x), min(width, heads))

    values = split_heads(b, "value", per_token("value", value), heads)
    expect(
        max(query_heads, heads) % min(query_heads, heads) == 0,
        f"{query_heads} query heads cannot be matched evenly with {heads} value heads",
    )
    key = per_token("key", key)
    key_heads, rest = divmod(b.static(key.shape[2]), key_size)
    expect(
        key_heads > 0 and rest == heads % key_heads == 0,
        f"'key' is {key.type}, but must have heads of size {key_size}, which {heads} value heads can share",
    )
    tokens = Tokens(
        queries,
        split_heads(b, "key", key, key_heads),
        values,
        decay and b.map("exp", gate("decay", decay, heads, heads * key_size)),
        beta and gate("beta", beta, 1, heads),
    )
    shape = batch, heads, key_size, values.shape[3]
    if past_state is None:
        state = b.full(shape, 0, FLOAT32)
    else:
        state = shaped(b, "past_state", as_float32(b, "past_state", past_state), *shape)
    outputs, *states = (recur_by_token if gives_each_state else recur)(b, tokens, state, scale)
    outputs = b.reshape(outputs, (batch, count, outputs.shape[2] * outputs.shape[3]))
    return [b.cast(outputs, query.dtype), *(b.cast(x, (past_state or query).dtype) for x in states)]
