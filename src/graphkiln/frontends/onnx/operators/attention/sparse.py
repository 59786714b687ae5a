"""SparseAttention: a GroupQueryAttention in which each head sees only some blocks of the keys."""

import math

from graphkiln.frontends.onnx.operators.attention.group_query import group_query_attention
from graphkiln.frontends.onnx.operators.expectations import expect_rank, shaped
from graphkiln.frontends.onnx.operators.shapes import as_scalar
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.ir.condition import less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.size import MAX_AXIS_LENGTH, maximum
from graphkiln.ir.types import FLOAT32, INT32, INT64
from graphkiln.ops import Builder, Cumulative, Gather, Scatter
from graphkiln.ops.rules import expect


def _seen_blocks(b: Builder, starts: Value, columns: Value) -> Value:
    """[layouts, blocks, blocks] of ones and zeros, from compressed sparse rows."""
    (layouts, entries), blocks = columns.shape, maximum(starts.shape[1] - 1, 0)
    b.require(less_equal(2, starts.shape[1]), "'block_row_indices' describes no block")
    firsts, stops = b.narrow(starts, 1, 0, blocks), b.narrow(starts, 1, 1, blocks)
    in_order = b.map("and", b.le(firsts, stops), b.le(stops, entries))
    complaint = "'block_row_indices' must rise from 0, and stay within 'block_col_indices'"
    b.require_all(b.map("and", in_order, b.eq(b.narrow(starts, 1, 0, 1), 0)), complaint)
    ending = b.emit(
        Scatter((0, None), "add"),
        b.full([layouts, entries + 1], 0, INT64),
        b.full(stops.shape, 1, INT64),
        stops,
    )
    rows = b.narrow(b.emit(Cumulative("add", 1), ending), 1, 0, entries)
    is_used = b.lt(rows, blocks)
    rows, columns = b.select(is_used, rows, 0), b.select(is_used, columns, 0)
    b.require_all(b.map("and", b.le(0, columns), b.lt(columns, blocks)), "'block_col_indices' names no block")
    unseen = b.full([layouts, blocks, blocks], 0, INT32)
    return b.emit(Scatter((0, None, None), "max"), unseen, b.cast(is_used, INT32), rows, columns)


@operator("SparseAttention", domain="com.microsoft")
def sparse_attention(
    b: Builder,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value,
    past_value: Value,
    block_row_indices: Value,
    block_col_indices: Value,
    total_sequence_length: Value,
    key_total_sequence_lengths: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    scale: float = 0.0,
    do_rotary: bool = False,
    rotary_interleaved: bool = False,
    node: Node,
) -> list[Value | None]:
    """The layout becomes a bias, so the blocks that it leaves out are computed all the same."""
    expect_rank("query", query, 3)
    expect_rank("past_key", past_key, 4)
    expect_rank("block_row_indices", block_row_indices, 2)
    expect(0 < sparse_block_size <= MAX_AXIS_LENGTH, f"'sparse_block_size' cannot be {sparse_block_size}")
    (batch, tokens, _), layouts = query.shape, b.static(block_row_indices.shape[0])
    expect(
        0 < layouts <= num_heads and num_heads % layouts == 0,
        f"{num_heads} heads cannot share {layouts} layouts",
    )
    columns = b.index(shaped(b, "block_col_indices", block_col_indices, layouts, None))
    seen = _seen_blocks(b, b.index(block_row_indices), columns)
    (total,) = b.sizes(as_scalar(b, total_sequence_length, "total_sequence_length"), 0, MAX_AXIS_LENGTH)
    b.require(less_equal(0, total), "'total_sequence_length' must not be negative")
    b.require(less_equal(total, past_key.shape[2]), "'total_sequence_length' exceeds the cache")
    b.require(
        less_equal(total, seen.shape[1] * sparse_block_size), "'total_sequence_length' exceeds the layout"
    )

    lengths = b.index(shaped(b, "key_total_sequence_lengths", key_total_sequence_lengths, batch))
    positions = b.add(b.unsqueeze(b.max(b.sub(lengths, tokens), 0), 1, 2, 3), b.iota(tokens, 2, 4))
    where = (
        b.map("rem", b.iota(num_heads, 1, 4), layouts),
        b.div(positions, sparse_block_size),
        b.div(b.iota(total), sparse_block_size),
    )
    shape = batch, num_heads, tokens, total
    is_seen = b.emit(Gather((None, None, None)), seen, *(b.broadcast(index, shape) for index in where))
    return group_query_attention(
        b,
        *(
            query,
            key,
            value,
            past_key,
            past_value,
            b.sub(lengths, 1),
            total_sequence_length,
            cos_cache,
            sin_cache,
        ),
        attention_bias=b.select(b.eq(is_seen, 1), b.constant(0, FLOAT32), -math.inf),
        num_heads=num_heads,
        kv_num_heads=kv_num_heads,
        scale=scale,
        do_rotary=do_rotary,
        rotary_interleaved=rotary_interleaved,
        node=node,
    )[:3]
