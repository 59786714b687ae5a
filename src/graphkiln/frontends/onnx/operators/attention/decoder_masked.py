"""DecoderMaskedMultiHeadAttention: one step of decoding, in which beams read each other's caches."""

from functools import partial

from graphkiln.frontends.onnx.operators.attention.multi_head import multi_head_attention
from graphkiln.frontends.onnx.operators.expectations import expect_paired, expect_rank, shaped
from graphkiln.frontends.onnx.operators.shapes import as_scalar
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.ir.condition import equal, less, less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.size import MAX_AXIS_LENGTH
from graphkiln.ops import Builder, Gather
from graphkiln.ops.rules import expect
from graphkiln.ops.views import replaced


@operator("DecoderMaskedMultiHeadAttention", domain="com.microsoft")
def decoder_masked_attention(
    b: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    mask_index: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    beam_width: Value | None = None,
    cache_indirection: Value | None = None,
    bias: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: bool = False,
    output_qk: bool = False,
    node: Node,
) -> list[Value | None]:
    """The caches are laid out as in ONNX Runtime on a CPU, which is as for MultiHeadAttention."""
    query = shaped(b, "query", query, None, 1, None)
    expect_paired(key=key, value=value)
    expect_paired(past_key=past_key, past_value=past_value)
    expect(output_qk or not node.wants(3), "the scores are an output, but 'output_qk' is not set")
    if mask_index:
        expect_rank("mask_index", mask_index, 2)
    if key is None:
        width = b.static(query.shape[2])
        expect(width % 3 == 0, f"{query.type} cannot hold a query, a key and a value")
        query, key, value = (b.narrow(query, 2, part * width // 3, width // 3) for part in range(3))
    attend = partial(
        partial(multi_head_attention, b, query, key, value, bias, mask_index, attention_bias),
        num_heads=num_heads,
        scale=scale,
        mask_filter_value=mask_filter_value,
        node=node,
    )
    if past_key is None or past_value is None:
        return attend()
    expect(past_present_share_buffer, "a past needs 'past_present_share_buffer'")
    expect_paired(past_key=past_key, past_sequence_length=past_sequence_length)
    results = attend(past_key, past_value, past_sequence_length)
    beams = b.index(as_scalar(b, beam_width, "beam_width")) if beam_width else None
    if cache_indirection is None or past_sequence_length is None:
        if beams:
            b.require_all(b.le(beams, 1), "several beams need 'cache_indirection'")
        return results
    rows = _source_rows(b, cache_indirection, beams, past_key, past_sequence_length)
    output, _, _, scores = attend(*(_from_rows(b, x, rows) for x in (past_key, past_value)), None)
    return [output, results[1], results[2], scores]


def _source_rows(b: Builder, indirection: Value, width: Value | None, cache: Value, filled: Value) -> Value:
    """[rows, earlier tokens]: the row of the cache that holds each token of each beam."""
    expect_rank("cache_indirection", indirection, 3)
    (batch, beams, longest), (length,) = indirection.shape, b.sizes(filled, 0, MAX_AXIS_LENGTH)
    complaint = f"'cache_indirection' is {indirection.type}, which does not suit the beams and the cache"
    for condition in (
        equal(batch * beams, cache.shape[0]),
        less_equal(length, longest),
        less(length, cache.shape[2]),
    ):
        b.require(condition, complaint)
    b.require_all(b.eq(width or b.constant(1), beams), complaint)
    sources = b.index(b.narrow(indirection, 2, 0, length))
    b.require_all(b.map("and", b.le(0, sources), b.lt(sources, beams)), "'cache_indirection' names no beam")
    return b.reshape(b.add(sources, b.mul(b.iota(batch, 0, 3), beams)), [batch * beams, length])


def _from_rows(b: Builder, cache: Value, rows: Value) -> Value:
    earlier = b.narrow(cache, 2, 0, rows.shape[1])
    shape = replaced(earlier.shape, 0, rows.shape[0])
    return b.emit(Gather((None, 1, 2, 3)), earlier, b.broadcast(b.unsqueeze(rows, 1, 3), shape))
