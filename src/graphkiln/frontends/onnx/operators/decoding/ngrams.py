"""Operators that look for the end of a sequence of tokens in an earlier one."""

import math

from graphkiln.frontends.onnx.operators.expectations import expect_rank, shaped
from graphkiln.frontends.onnx.operators.shapes import as_scalar
from graphkiln.frontends.onnx.registry import operator
from graphkiln.ir.condition import equal, less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.size import MAX_AXIS_LENGTH, Size, maximum
from graphkiln.ir.types import INT32, INT64, is_float
from graphkiln.ops import Builder, Scatter
from graphkiln.ops.rules import expect

LONGEST_NGRAM = 256
"""Of the operators that record some instructions for each token of an n-gram."""


def _occurrences(b: Builder, text: Value, tokens: Value, size: int, places: Size) -> Value:
    """[rows, places]: whether the last `size` of a row's `tokens` start at that place of its `text`."""
    offsets = b.broadcast(b.iota(size), [places, size])
    windows = b.take(text, b.add(b.iota(places, 0, 2), offsets), 1)
    ending = b.take(tokens, b.add(offsets, tokens.shape[1] - size), 1)
    return b.squeeze(b.reduce("min", b.eq(windows, ending), [2]), 2)


def repeating_tokens(b: Builder, tokens: Value, vocabulary: Size, size: int) -> Value:
    """[rows, vocabulary]: the tokens that would end an n-gram of this size which their row has already."""
    places = maximum(tokens.shape[1] - size + 1, 0)
    repeats = _occurrences(b, tokens, tokens, size - 1, places)
    last = b.select(repeats, b.index(b.take(tokens, b.add(b.iota(places), size - 1), 1)), 0)
    last = b.select(b.lt(last, 0), b.sub(last, vocabulary), last)  # It must not count from the end.
    unmarked = b.full([tokens.shape[0], vocabulary], 0, INT32)
    return b.lt(0, b.emit(Scatter((0, None), "max"), unmarked, b.cast(repeats, INT32), last))


@operator("NGramRepeatBlock", domain="com.microsoft")
def ngram_repeat_block(b: Builder, input_ids: Value, scores: Value, *, ngram_size: int) -> Value:
    expect(0 < ngram_size <= MAX_AXIS_LENGTH, f"'ngram_size' cannot be {ngram_size}")
    expect(is_float(scores.dtype), f"'scores' must hold floats, but is {scores.type}")
    expect_rank("scores", scores, 2)
    tokens = shaped(b, "input_ids", input_ids, scores.shape[0], None)
    return b.select(repeating_tokens(b, tokens, scores.shape[1], ngram_size), -math.inf, scores)


def _accepted(b: Builder, source: Value, predicted: Value, previous: Value) -> Value:
    """The predictions up to and including the first that departs from the source."""
    (start,) = b.sizes(previous, 0, MAX_AXIS_LENGTH)
    complaint = "'pred_tokens' must have one token more than 'src_tokens' has after 'prev_suffix_match_idx'"
    left = maximum(predicted.shape[0] - 1, 0)
    for condition in (
        less_equal(0, start),
        less_equal(1, predicted.shape[0]),
        equal(start + left, source.shape[0]),
    ):
        b.require(condition, complaint)
    agrees = b.eq(b.narrow(predicted, 0, 0, left), b.narrow(source, 0, start, left))
    departure = b.min(b.reduce("min", b.select(agrees, left, b.iota(left)), [0]), left)
    return b.narrow(predicted, 0, 0, b.sizes(b.add(departure, 1), 1, MAX_AXIS_LENGTH)[0])


@operator("BifurcationDetector", domain="com.microsoft")
def bifurcation_detector(
    b: Builder,
    src_tokens: Value,
    cur_tokens: Value,
    prev_suffix_match_idx: Value,
    pred_tokens: Value | None = None,
    *,
    min_ngram_size: int = 1,
    max_ngram_size: int = 3,
) -> list[Value]:
    """Ever longer endings of the tokens are sought in the source, and the last one that is found decides.

    It gives the position after it, or -1 if it is there twice.
    """
    in_order = 0 < min_ngram_size <= max_ngram_size <= LONGEST_NGRAM
    expect(in_order, f"the sizes of the n-grams must rise, and lie between 1 and {LONGEST_NGRAM}")
    source = b.index(shaped(b, "src_tokens", src_tokens, None))
    tokens = b.index(shaped(b, "cur_tokens", cur_tokens, None))
    previous = as_scalar(b, prev_suffix_match_idx, "prev_suffix_match_idx")
    if pred_tokens:
        predicted = b.index(shaped(b, "pred_tokens", pred_tokens, None))
        tokens = b.concat([tokens, _accepted(b, source, predicted, previous)], 0)
    result, is_open = b.constant(-1, INT64), b.constant(True)
    for size in range(min_ngram_size, max_ngram_size + 1):
        places = less_equal(size, tokens.shape[0]).select(maximum(source.shape[0] - size + 1, 0), 0)
        places = b.named(places)
        found = _occurrences(b, b.unsqueeze(source, 0), b.unsqueeze(tokens, 0), size, places)
        count = b.reduce("add", b.cast(found, INT64), [1])
        end = b.reduce("min", b.select(found, b.add(b.iota(places), size), MAX_AXIS_LENGTH), [1])
        decides = b.map("and", is_open, b.lt(0, count))
        result = b.select(decides, b.select(b.eq(count, 1), end, -1), result)
        is_open = b.map("and", decides, b.lt(end, source.shape[0]))
    return [tokens, b.reshape(result, prev_suffix_match_idx.shape)]
