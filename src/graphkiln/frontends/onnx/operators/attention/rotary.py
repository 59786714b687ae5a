"""Rotary position embedding."""

from typing import Literal

import numpy as np

from graphkiln.errors import UnsupportedError
from graphkiln.frontends.onnx.operators.attention.heads import merge_heads, split_heads
from graphkiln.frontends.onnx.operators.expectations import expect_rank, rows_at, shaped
from graphkiln.frontends.onnx.registry import Ints, operator
from graphkiln.ir.condition import equal
from graphkiln.ir.module import Value
from graphkiln.ir.types import is_float
from graphkiln.ops import Builder
from graphkiln.ops.rules import expect


def rotate(b: Builder, x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Turn the first pairs of each head of `x` by angles that broadcast to [batch, tokens, pairs].

    A pair is two neighbours if `interleaved`, and else one element from each half of the turned part.
    """
    batch, heads, tokens, size = x.shape
    pairs = b.static(cos.shape[-1])
    expect(is_float(x.dtype), f"only floats can be rotated, not {x.type}")
    expect(0 < 2 * pairs <= b.static(size), f"a head of size {size} has no {pairs} pairs to rotate")
    side = 4 if interleaved else 3
    layout = (pairs, 2) if interleaved else (2, pairs)
    turned = b.reshape(b.widen(b.narrow(x, 3, 0, 2 * pairs)), (batch, heads, tokens, *layout))
    cos, sin = (
        b.unsqueeze(b.broadcast(b.cast(table, turned.dtype), (batch, tokens, pairs)), 1, side)
        for table in (cos, sin)
    )
    sign = b.constant([-1, 1] if interleaved else [[-1], [1]], turned.dtype)
    partner = b.narrow(turned, side, 1, 2, -1)
    turned = b.add(b.mul(turned, cos), b.mul(b.mul(partner, sign), sin))
    turned = b.cast(b.reshape(turned, (batch, heads, tokens, 2 * pairs)), x.dtype)
    return b.concat([turned, b.narrow(x, 3, 2 * pairs, size - 2 * pairs)], 3)


def angles_at(b: Builder, cos_cache: Value, sin_cache: Value, positions: Value) -> tuple[Value, Value]:
    """The rows of both tables at these positions."""
    expect_rank("cos_cache", cos_cache, 2)
    sin_cache = shaped(b, "sin_cache", sin_cache, *cos_cache.shape)
    return rows_at(b, cos_cache, positions), rows_at(b, sin_cache, positions)


def _rotate_heads(
    b: Builder, x: Value, cos: Value, sin: Value, num_heads: int, turned: int, interleaved: bool
) -> Value:
    heads = x if x.rank == 4 else split_heads(b, "input", x, num_heads)
    turned = turned or b.static(heads.shape[3])
    expect(turned > 0 and turned % 2 == 0, f"{turned} elements of a head cannot be rotated in pairs")
    cos = shaped(b, "cos_cache", cos, *[None] * (cos.rank - 1), turned // 2)
    rotated = rotate(b, heads, cos, shaped(b, "sin_cache", sin, *cos.shape), interleaved)
    return rotated if x.rank == 4 else merge_heads(b, rotated)


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    b: Builder,
    x: Value,
    cos_cache: Value,
    sin_cache: Value,
    position_ids: Value | None = None,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    expect_rank("X", x, 3, 4)
    if position_ids is None:
        expect_rank("cos_cache", cos_cache, 3)
        cos, sin = cos_cache, sin_cache
    else:
        expect_rank("position_ids", position_ids, 2)
        cos, sin = angles_at(b, cos_cache, sin_cache, position_ids)
    return _rotate_heads(b, x, cos, sin, num_heads, rotary_embedding_dim, interleaved)


@operator("RotaryEmbedding", domain="com.microsoft")
def contrib_rotary_embedding(
    b: Builder,
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: bool = False,  # It allows more tokens than the tables have rows, as we always do.
) -> Value:
    if scale != 1:
        raise UnsupportedError(f"'scale' is {scale}, but the operator does not say what is to be scaled")
    expect_rank("input", x, 3, 4)
    expect_rank("position_ids", position_ids, 0, 1, 2)
    if position_ids.rank < 2:
        b.require(equal(position_ids.type.count, 1), "'position_ids' must be a matrix, or a single offset")
        position_ids = b.add(b.index(b.reshape(position_ids, [1, 1])), b.iota(x.shape[-2]))
    cos, sin = angles_at(b, cos_cache, sin_cache, position_ids)
    width = 2 * b.static(cos.shape[2])
    if 0 < rotary_embedding_dim < width:
        cos, sin = (b.narrow(table, 2, 0, rotary_embedding_dim // 2) for table in (cos, sin))
    if x.rank == 3 and num_heads == rotary_embedding_dim == 0:
        num_heads = b.static(x.shape[2]) // max(width, 1)
    return _rotate_heads(b, x, cos, sin, num_heads, rotary_embedding_dim, interleaved)


@operator("MRotaryEmbedding", domain="com.microsoft")
def multimodal_rotary_embedding(
    b: Builder,
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    mrope_section: Ints,
    mrope_layout: Literal[0, 1] = 0,
    interleaved: Literal[0, 1] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: bool = False,  # It allows more tokens than the tables have rows, as we always do.
) -> Value:
    """A token has a position in time, in height and in width. Each pair turns by one of the three."""
    expect_rank("input", x, 3, 4)
    position_ids = shaped(b, "position_ids", position_ids, 3, x.shape[0], x.shape[-2])
    tables = angles_at(b, cos_cache, sin_cache, position_ids)
    pairs = b.static(cos_cache.shape[1])
    expect(
        len(mrope_section) == 3 and min(mrope_section) >= 0 and sum(mrope_section) == pairs,
        f"'mrope_section' is {list(mrope_section)}, but must split the tables' {pairs} columns in three",
    )
    if mrope_layout == 0:
        owners = np.repeat(range(3), mrope_section)
    else:
        turns, owners = np.divmod(np.arange(pairs), 3)
        owners[turns >= np.take(mrope_section, owners)] = 0

    def merged(angles: Value) -> Value:
        time, height, width = (b.squeeze(b.narrow(angles, 0, n, 1), 0) for n in range(3))
        chosen = b.select(b.constant(owners == 0), time, b.select(b.constant(owners == 1), height, width))
        return b.cast(b.mul(b.widen(chosen), scale), chosen.dtype)

    cos, sin = map(merged, tables)
    return _rotate_heads(b, x, cos, sin, num_heads, rotary_embedding_dim, bool(interleaved))
