"""The normalisations that ONNX Runtime's optimisers and model builder write."""

from typing import Literal

from graphkiln.frontends.onnx.operators.activations import swish, wide_float
from graphkiln.frontends.onnx.operators.expectations import expect_paired, expect_rank, rows_at, shaped
from graphkiln.frontends.onnx.operators.normalization import group_normalization, scale_and_shift
from graphkiln.frontends.onnx.registry import operator
from graphkiln.ir.module import Value
from graphkiln.ir.types import FLOAT32, INT32, DType
from graphkiln.ops import Builder, Normalize
from graphkiln.ops.rules import expect_same_dtype


def _normalize_rows(b: Builder, op: Normalize, x: Value, gamma: Value, beta: Value | None) -> Value:
    return scale_and_shift(b, b.emit(op, x), _row(b, "gamma", gamma, x), beta and _row(b, "beta", beta, x))


def _row(b: Builder, name: str, vector: Value, x: Value) -> Value:
    return b.cast(shaped(b, name, vector, x.shape[-1]), x.dtype)


@operator("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    b: Builder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: DType = FLOAT32
) -> list[Value]:
    op = Normalize(tuple(range(b.axis(axis, x.rank), x.rank)), epsilon, centered=False)
    wide = wide_float(b, x)
    result = scale_and_shift(b, b.emit(op, wide), scale)
    return [b.cast(result, scale.dtype), b.cast(op.inverse_deviation(b, wide)[1], stash_type)]


def _skip_and_normalize(
    b: Builder, op: Normalize, x: Value, skip: Value, gamma: Value, beta: Value | None, bias: Value | None
) -> list[Value]:
    """The result, the mean, the inverse of the deviation, and the sum that was normalised."""
    expect_rank("input", x, 2, 3)
    expect_same_dtype(x.type, skip.type)
    total = b.add(wide_float(b, x), b.broadcast(b.widen(skip), x.shape))
    if bias:
        total = b.add(total, _row(b, "bias", bias, total))
    mean = b.mean(total, op.axes) if op.centered else b.full((*x.shape[:-1], 1), 0, FLOAT32)
    statistics = [b.cast(statistic, FLOAT32) for statistic in (mean, op.inverse_deviation(b, total)[1])]
    return [b.cast(_normalize_rows(b, op, total, gamma, beta), x.dtype), *statistics, b.cast(total, x.dtype)]


@operator("SkipSimplifiedLayerNormalization", domain="com.microsoft")
def skip_simplified_layer_normalization(
    b: Builder, x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    op = Normalize((x.rank - 1,), epsilon, centered=False)
    return _skip_and_normalize(b, op, x, skip, gamma, None, bias)


@operator("SkipLayerNormalization", domain="com.microsoft")
def skip_layer_normalization(
    b: Builder,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    return _skip_and_normalize(b, Normalize((x.rank - 1,), epsilon), x, skip, gamma, beta, bias)


@operator("EmbedLayerNormalization", domain="com.microsoft")
def embed_layer_normalization(
    b: Builder,
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,  # It only tells shape inference whether the second output is used.
) -> list[Value]:
    expect_rank("input_ids", input_ids, 2)
    expect_rank("word_embedding", word_embedding, 2)
    expect_paired(segment_ids=segment_ids, segment_embedding=segment_embedding)
    batch, tokens = input_ids.shape

    def embed(name: str, table: Value, ids: Value) -> Value:
        table = shaped(b, name, table, None, word_embedding.shape[1])
        return wide_float(b, rows_at(b, table, b.broadcast(ids, input_ids.shape)))

    total = b.add(
        embed("word_embedding", word_embedding, input_ids),
        embed("position_embedding", position_embedding, position_ids or b.iota(tokens)),
    )
    if segment_ids and segment_embedding:
        total = b.add(total, embed("segment_embedding", segment_embedding, segment_ids))
    result = _normalize_rows(b, Normalize((2,), epsilon), total, gamma, beta)
    lengths = b.full([batch], 0, INT32)
    if mask:
        ones = b.cast(b.eq(shaped(b, "mask", mask, batch, tokens), 1), INT32)
        lengths = b.squeeze(b.reduce("add", ones, [1]), 1)
    return [b.cast(result, word_embedding.dtype), lengths, b.cast(total, word_embedding.dtype)]


@operator("GroupNorm", domain="com.microsoft")
def group_norm(
    b: Builder,
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    groups: int,
    activation: Literal[0, 1],
    channels_last: bool = True,
    epsilon: float = 1e-5,
) -> Value:
    wide = b.move_axis(wide_float(b, x), b.axis(-1 if channels_last else 1, x.rank), 1)
    result = group_normalization(b, wide, gamma, beta, num_groups=groups, epsilon=epsilon)
    result = b.cast(swish(b, result) if activation else result, x.dtype)
    return b.move_axis(result, 1, -1) if channels_last else result


@operator("SkipGroupNorm", domain="com.microsoft")
def skip_group_norm(
    b: Builder,
    x: Value,
    gamma: Value,
    beta: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    groups: int,
    activation: Literal[0, 1],
    channels_last: Literal[1] = 1,  # The schema gives the shape of `skip` for no other layout.
    epsilon: float = 1e-5,
) -> list[Value]:
    expect_rank("X", x, 4)
    expect_same_dtype(x.type, skip.type)
    skip = b.unsqueeze(skip, 1, 2) if skip.rank == 2 else skip
    total = b.add(wide_float(b, x), b.broadcast(b.widen(skip), x.shape))
    if bias:
        total = b.add(total, _row(b, "bias", bias, total))
    result = group_norm(b, total, gamma, beta, groups=groups, activation=activation, epsilon=epsilon)
    return [b.cast(result, x.dtype), b.cast(total, x.dtype)]
