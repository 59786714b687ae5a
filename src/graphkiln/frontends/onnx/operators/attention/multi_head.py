"""MultiHeadAttention and Attention of the com.microsoft domain, which ONNX Runtime's optimisers write."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.attention.heads import (
    AttentionMask,
    Heads,
    merge_heads,
    past_like,
    split_heads,
    write_tokens,
)
from graphkiln.frontends.onnx.operators.attention.rotary import rotate
from graphkiln.frontends.onnx.operators.expectations import expect_paired, expect_rank, shaped
from graphkiln.frontends.onnx.registry import Ints, Node, operator
from graphkiln.ir.condition import equal, less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.size import MAX_AXIS_LENGTH, Size
from graphkiln.ir.types import INT64
from graphkiln.ops import Builder
from graphkiln.ops.rules import expect, expect_same_dtype

_FILTER = -10000.0
"""What is added to the score of a padding token, unless the node says otherwise."""


@operator("MultiHeadAttention", domain="com.microsoft")
def multi_head_attention(
    b: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: bool = False,
    mask_filter_value: float = _FILTER,
    node: Node,
) -> list[Value | None]:
    expect_same_dtype(*(x.type for x in (query, key, value, bias) if x))
    expect_paired(past_key=past_key, past_value=past_value)
    queries, keys, values = parts = _unpack(b, query, key, value, num_heads)
    if bias:
        widths = [num_heads * b.static(x.shape[3]) for x in parts]
        biases = _cut(b, shaped(b, "bias", bias, sum(widths)), widths)
        biased = [b.add(x, b.reshape(row, [num_heads, 1, x.shape[3]])) for x, row in zip(parts, biases)]
        # Keys and values that come as heads are an earlier run's outputs, and have their bias already.
        queries, keys, values = (biased[0], keys, values) if key and key.rank == 4 else biased
    present_key, seen_keys = _remember(b, "past_key", past_key, keys, past_sequence_length)
    present_value, seen_values = _remember(b, "past_value", past_value, values, past_sequence_length)
    mask = _mask(b, queries, keys, seen_keys, unidirectional, attention_bias)
    mask = _with_padding(b, mask, key_padding_mask, queries, seen_keys.shape[2], mask_filter_value)
    heads = Heads(b, queries, seen_keys, seen_values, mask, scale or None)
    scores = b.cast(heads.scores("masked"), query.dtype) if node.wants(3) else None
    return [merge_heads(b, b.cast(heads.attend(), query.dtype)), present_key, present_value, scores]


@operator("Attention", domain="com.microsoft")
def projected_attention(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints = (),
    scale: float = 0.0,
    unidirectional: bool = False,
    mask_filter_value: float = _FILTER,
    past_present_share_buffer: bool = False,
    do_rotary: bool = False,
    rotary_embedding_dim: int = 0,
    node: Node,
) -> list[Value | None]:
    expect_rank("input", x, 3)
    expect_rank("weights", weights, 2)
    expect_same_dtype(*(operand.type for operand in (x, weights, bias) if operand))
    width = b.static(weights.shape[1])
    widths = qkv_hidden_sizes or (width // 3,) * 3
    if len(widths) != 3 or sum(widths) != width or min(widths) < 1:
        raise ModelError(f"the {width} columns of 'weights' cannot be split into {list(widths)}")
    projected = b.matmul(x, weights)
    if bias:
        projected = b.add(projected, b.widen(shaped(b, "bias", bias, width)))
    parts = _cut(b, b.cast(projected, x.dtype), widths)
    queries, keys, values = (split_heads(b, "weights", part, num_heads) for part in parts)

    past_key = past_value = None
    if past:
        past = shaped(b, "past", past, 2, None, None, None, None)
        past_key, past_value = (b.squeeze(b.narrow(past, 0, half, 1), 0) for half in range(2))
    if past_present_share_buffer:
        expect_paired(past=past, past_sequence_length=past_sequence_length)
    filled = past_sequence_length if past_present_share_buffer else None
    present_value, seen_values = _remember(b, "past", past_value, values, filled)
    if do_rotary:
        turned = rotary_embedding_dim or b.static(queries.shape[3])
        cos, sin = _angles(b, queries, seen_values.shape[2] - queries.shape[2], turned)
        queries, keys = (rotate(b, part, cos, sin, interleaved=False) for part in (queries, keys))
    present_key, seen_keys = _remember(b, "past", past_key, keys, filled)
    mask = _mask(b, queries, keys, seen_keys, unidirectional, attention_bias)
    mask = _with_padding(b, mask, mask_index, queries, seen_keys.shape[2], mask_filter_value)
    result = b.cast(Heads(b, queries, seen_keys, seen_values, mask, scale or None).attend(), x.dtype)
    halves = [b.unsqueeze(half, 0) for half in (present_key, present_value)]
    return [merge_heads(b, result), b.concat(halves, 0) if node.wants(1) else None]


def _cut(b: Builder, x: Value, widths: Sequence[int]) -> list[Value]:
    return [b.narrow(x, -1, start, width) for start, width in zip(itertools.accumulate([0, *widths]), widths)]


def _unpack(b: Builder, query: Value, key: Value | None, value: Value | None, num_heads: int) -> list[Value]:
    """The queries, keys and values, from any of the operator's four layouts."""

    def unstack(name: str, packed: Value, count: int) -> list[Value]:
        packed = b.transpose(shaped(b, name, packed, None, None, num_heads, count, None), [3, 0, 2, 1, 4])
        return [b.squeeze(b.narrow(packed, 0, part, 1), 0) for part in range(count)]

    if key is None:
        expect(value is None, "'value' needs 'key'")
        return unstack("query", query, 3)
    queries = split_heads(b, "query", query, num_heads)
    if value is None:
        return [queries, *unstack("key", key, 2)]
    named = ("key", key), ("value", value)
    if key.rank == 4:
        return [queries, *(shaped(b, name, x, None, num_heads, None, None) for name, x in named)]
    return [queries, *(split_heads(b, name, x, num_heads) for name, x in named)]


def _remember(
    b: Builder, name: str, past: Value | None, new: Value, filled: Value | None
) -> tuple[Value, Value]:
    """The present cache, and the part of it that holds tokens. `filled` is how much of the past does."""
    if past is None:
        return new, new
    past = past_like(b, name, past, new)
    if filled is None:
        present = b.concat([past, new], 2)
        return present, present
    b.require(equal(filled.type.count, 1), f"'past_sequence_length' is {filled.type}, not one number")
    (start,), tokens, capacity = b.sizes(filled, 0, MAX_AXIS_LENGTH), new.shape[2], past.shape[2]
    b.require(less_equal(0, start), "'past_sequence_length' must not be negative")
    complaint = f"{start} earlier tokens and {tokens} new ones do not fit in a cache of {capacity}"
    b.require(less_equal(start + tokens, capacity), complaint)
    present = write_tokens(b, past, new, b.add(b.iota(tokens), start))
    return present, b.narrow(present, 2, 0, start + tokens)


def _angles(b: Builder, queries: Value, start: Size, turned: int) -> tuple[Value, Value]:
    """The rotary embedding of GPT-NeoX, with its base of 10,000."""
    size = b.static(queries.shape[3])
    expect(
        0 < turned <= size and turned % 2 == 0, f"a head of {size} cannot rotate {turned} elements in pairs"
    )
    dtype = b.widen(queries).dtype
    frequencies = b.constant(10000.0 ** (-np.arange(0, turned, 2) / turned), dtype)
    angles = b.mul(b.cast(b.add(b.iota(queries.shape[2], 0, 2), start), dtype), frequencies)
    return b.map("cos", angles), b.map("sin", angles)


def _mask(
    b: Builder, queries: Value, new: Value, seen: Value, causal: bool, bias: Value | None
) -> AttentionMask:
    tokens, length = queries.shape[2], seen.shape[2]
    stop = b.scalar(length, INT64)
    if causal:
        stop = b.min(stop, b.add(b.iota(tokens), length - new.shape[2] + 1))
        if new.shape[2] != tokens:  # ONNX Runtime lets the last query see every key, even if there are more.
            stop = b.select(b.eq(b.iota(tokens), tokens - 1), length, stop)
    return AttentionMask(
        bias and b.widen(shaped(b, "attention_bias", bias, None, None, tokens, length)), stop=stop
    )


def _with_padding(
    b: Builder, mask: AttentionMask, padding: Value | None, queries: Value, length: Size, filter_value: float
) -> AttentionMask:
    """Add a mask of lengths or of ones and zeros. It lowers the scores of padding by a finite amount."""
    if padding is None:
        return mask
    batch, _, tokens, _ = queries.shape
    expect_rank("the mask", padding, 1, 2, 3, 4)
    padding = b.index(padding)
    if padding.rank == 1:
        first, stop = _valid_range(b, padding, batch)
        if filter_value <= _FILTER:
            # No weight survives such a filter, unless it lowers every score of a query alike.
            assert mask.stop is not None
            stop = b.min(stop, mask.stop)
            empty = b.le(stop, b.max(first, 0))
            return replace(mask, first=b.select(empty, 0, first), stop=b.select(empty, mask.stop, stop))
        position = b.iota(length)
        kept = b.map("and", b.le(b.unsqueeze(first, 3), position), b.lt(position, b.unsqueeze(stop, 3)))
    elif padding.rank == 4:
        fits = f"the mask {padding.type} is too small for {length} tokens"
        for size in padding.shape[2:]:
            b.require(less_equal(length, size), fits)
        b.require(less_equal(tokens, length), fits)
        kept = b.lt(0, b.narrow(b.narrow(padding, 2, length - tokens, tokens), 3, 0, length))
    else:
        kept = b.lt(0, b.unsqueeze(padding, *range(1, 5 - padding.rank)))
    bias = b.select(kept, b.scalar(0, b.widen(queries).dtype), filter_value)
    return replace(mask, bias=b.add(bias, mask.bias) if mask.bias else bias)


def _valid_range(b: Builder, mask: Value, batch: Size) -> tuple[Value, Value]:
    """The first and the stop, each [batch, 1, 1], of a mask that holds every end and maybe every start."""
    (size,) = mask.shape
    layouts = [equal(size, batch), equal(size, 2 * batch), equal(size, 3 * batch + 2)]
    layout = b.choose(*layouts) if b.can_decide(*layouts) else 0
    b.require(layouts[layout or 0], f"the mask {mask.type} does not suit a batch of {batch}")

    def part(start: Size) -> Value:
        return b.unsqueeze(b.narrow(mask, 0, start, batch), 1, 2)

    return part(batch) if layout == 1 else b.full([batch, 1, 1], 0, INT64), part(0)
