"""Operators on text."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal

import numpy as np

from graphkiln.frontends.onnx.regex import compile_re2, longest_match
from graphkiln.frontends.onnx.registry import Floats, Ints, Strings, operator
from graphkiln.ir.module import Value
from graphkiln.ir.size import product
from graphkiln.ir.types import FLOAT32, INT32, STRING, is_integer
from graphkiln.ops import Builder
from graphkiln.ops.hashing import MurmurHash
from graphkiln.ops.rules import expect
from graphkiln.ops.text import CountGrams, JoinText, Matches, NormalizeText, SplitText
from graphkiln.ops.tokens import Tokenize
from graphkiln.system.memory import require_memory


@operator("StringConcat")
def string_concat(b: Builder, x: Value, y: Value) -> Value:
    shape = b.broadcast_shape(x.shape, y.shape)
    return b.emit(JoinText(), b.broadcast(x, shape), b.broadcast(y, shape))


@operator("StringSplit")
def string_split(b: Builder, x: Value, *, delimiter: str = "", maxsplit: int = -1) -> Sequence[Value]:
    return b.emit_all(SplitText(delimiter or None, maxsplit, b.fresh_symbol()), x)


@operator("Tokenizer", domain="com.microsoft")
def tokenizer(
    b: Builder,
    x: Value,
    *,
    mark: bool,
    mincharnum: int,
    pad_value: str,
    separators: Strings | None = None,
    tokenexp: str = "",
) -> Value:
    expect(x.rank in (1, 2), f"the input must have one or two axes, but is {x.type}")
    expect(mincharnum > 0, "'mincharnum' must be positive")
    patterns = (tokenexp,) if separators is None else separators
    expect(bool(tokenexp if separators is None else separators), "'separators' or 'tokenexp' must be given")
    if by_character := patterns == ((".",) if separators is None else ("",)):
        expect(mincharnum == 1, "'mincharnum' must be 1 where each character is a token")
        patterns = ("(?s).",)
    are_separators = separators is not None and not by_character
    finders = tuple(map(longest_match, patterns))
    return b.emit(Tokenize(finders, are_separators, mincharnum, mark, pad_value, b.fresh_symbol()), x)


@operator("MurmurHash3", domain="com.microsoft", host="always")
def murmur_hash(b: Builder, x: Value, *, positive: bool = True, seed: int = 0) -> Value:
    hashes = b.emit(MurmurHash(seed), x)
    return hashes if positive else b.bitcast(hashes, INT32)


@operator("RegexFullMatch")
def regex_full_match(b: Builder, x: Value, *, pattern: str) -> Value:
    return b.emit(Matches(compile_re2(pattern)), x)


@operator("StringNormalizer")
def string_normalizer(
    b: Builder,
    x: Value,
    *,
    case_change_action: Literal["LOWER", "UPPER", "NONE"] = "NONE",
    is_case_sensitive: bool = False,
    locale: str = "",
    stopwords: Strings = (),
) -> Value:
    """Case follows Unicode's general rules, whatever the locale."""
    expect(x.rank in (1, 2), f"the input must be a vector or a single row, but is {x.type}")
    op = NormalizeText(frozenset(stopwords), not is_case_sensitive, case_change_action, b.fresh_symbol(1))
    words = b.emit(op, b.squeeze(x, *range(x.rank - 1)))
    return b.unsqueeze(words, *range(x.rank - 1))


def _grams(pool: Sequence[object], starts: Ints) -> Iterator[tuple[object, ...]]:
    """The pool holds all the 1-grams, then the 2-grams, and so on."""
    for length, (start, stop) in enumerate(pairwise([*starts, len(pool)]), 1):
        fits = 0 <= start <= stop <= len(pool) and (stop - start) % length == 0
        expect(fits, f"'ngram_counts' does not mark out whole {length}-grams in the pool")
        yield from (tuple(pool[first : first + length]) for first in range(start, stop, length))


@operator("TfIdfVectorizer", host="always")
def tf_idf_vectorizer(
    b: Builder,
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints = (),
    pool_strings: Strings = (),
    weights: Floats = (),
) -> Value:
    expect(x.rank in (1, 2), f"the input must be a vector or a matrix, but is {x.type}")
    expect(bool(pool_int64s) != bool(pool_strings), "there must be one pool, of integers or of strings")
    expect(x.dtype == STRING if pool_strings else is_integer(x.dtype), f"the pool does not suit {x.type}")
    expect(1 <= min_gram_length <= max_gram_length and max_skip_count >= 0, "the n-gram lengths are invalid")
    grams = list(_grams(pool_strings or pool_int64s, ngram_counts))
    has_places = len(ngram_indexes) == len(grams) and min(ngram_indexes, default=-1) >= 0
    expect(has_places, f"'ngram_indexes' must give a place to each of the {len(grams)} n-grams")
    expect(len(weights) in (0, len(grams)), f"'weights' must have {len(grams)} values")

    width = max(ngram_indexes) + 1
    columns = {g: at for g, at in zip(grams, ngram_indexes) if min_gram_length <= len(g) <= max_gram_length}
    rows = b.reshape(x, [product(x.shape[:-1]), x.shape[-1]])
    counts = b.reshape(b.emit(CountGrams(columns, width, max_skip_count), rows), [*x.shape[:-1], width])
    if mode == "TF":
        return counts
    require_memory(width * FLOAT32.itemsize)
    scales = np.ones(width, FLOAT32)
    scales[list(ngram_indexes)] = weights or 1
    return b.mul(b.min(counts, 1) if mode == "IDF" else counts, b.constant(scales))
