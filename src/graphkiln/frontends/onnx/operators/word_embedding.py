"""WordConvEmbedding, which embeds each word by a convolution over its characters."""

from graphkiln.frontends.onnx.operators.activations import wide_float
from graphkiln.frontends.onnx.operators.expectations import expect_rank, rows_at, shaped
from graphkiln.frontends.onnx.registry import operator
from graphkiln.ir.condition import less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.types import INT64
from graphkiln.ops import Builder
from graphkiln.ops.rules import expect_same_dtype


@operator("WordConvEmbedding", domain="com.microsoft")
def word_conv_embedding(
    b: Builder,
    words: Value,
    weights: Value,
    bias: Value,
    table: Value,
    *,
    embedding_size: int = -1,
    conv_window_size: int = -1,
    char_embedding_size: int = -1,
) -> Value:
    """A word is as long as it has positive characters. One that starts with none is empty, and gets zeros."""
    expect_rank("Sequence", words, 2)
    expect_same_dtype(weights.type, bias.type, table.type)
    stated = (
        None if size == -1 else size for size in (embedding_size, 1, conv_window_size, char_embedding_size)
    )
    weights = shaped(b, "W", weights, *stated)
    (count, longest), (maps, _, window, depth) = words.shape, weights.shape
    for condition in less_equal(1, window), less_equal(window, longest):
        b.require(condition, f"the window of {weights.type} does not fit the words {words.type}")
    is_word = b.lt(0, b.narrow(words, 1, 0, 1))
    lengths = b.max(b.reduce("add", b.cast(b.lt(0, words), INT64), [1]), window)
    characters = b.select(b.map("and", is_word, b.lt(b.iota(longest), lengths)), words, 0)
    places = b.named(longest - window + 1)
    windows = b.take(characters, b.add(b.iota(places, 0, 2), b.iota(window)), 1)
    embedded = wide_float(b, rows_at(b, shaped(b, "C", table, None, depth), windows))
    filters = b.transpose(b.reshape(weights, [maps, window * depth]), [1, 0])
    sums = b.matmul(b.reshape(embedded, [count, places, window * depth]), filters)
    activated = b.map("tanh", b.add(sums, b.widen(shaped(b, "B", bias, maps))))
    is_within = b.unsqueeze(b.le(b.add(b.iota(places), window), lengths), 2)
    peaks = b.squeeze(b.reduce("max", b.select(is_within, activated, -1), [1]), 1)
    return b.cast(b.select(is_word, peaks, 0), weights.dtype)
