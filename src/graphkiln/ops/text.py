"""Primitives on strings. They run as host steps."""

import re
from dataclasses import field
from functools import cached_property
from itertools import repeat
from typing import Literal

import numpy as np

from graphkiln.ir.immutable import immutable, unique
from graphkiln.ir.module import Op
from graphkiln.ir.size import Symbol
from graphkiln.ir.types import BOOL, FLOAT32, INT64, STRING, Array, TensorType
from graphkiln.ops.rules import expect, expect_same_shape
from graphkiln.system.memory import require_memory


def expect_text(*types: TensorType) -> None:
    for type_ in types:
        expect(type_.dtype == STRING, f"the input must hold strings, but is {type_}")


def padded_rows(rows: list[list[str]], width: int, filler: str) -> Array:
    return np.array([row + [filler] * (width - len(row)) for row in rows], STRING)


@immutable
class JoinText(Op):
    def infer(self, left: TensorType, right: TensorType) -> TensorType:
        expect_text(left, right)
        expect_same_shape(left, right)
        return left

    def evaluate(self, left: Array, right: Array) -> Array:
        require_memory(
            sum(map(len, left.flat)) + sum(map(len, right.flat))
        )  # No type says how long they are.
        return np.asarray(left + right, STRING)


@immutable
class Matches(Op):
    """Whether the pattern matches the whole of each string."""

    pattern: re.Pattern[str]

    def infer(self, x: TensorType) -> TensorType:
        expect_text(x)
        return TensorType(BOOL, x.shape)

    def evaluate(self, x: Array) -> Array:
        return np.array([bool(self.pattern.fullmatch(text)) for text in x.flat], BOOL).reshape(x.shape)


@immutable
class SplitText(Op):
    """`str.split`: the parts along a new last axis, padded with empty strings, and how many there are."""

    delimiter: str | None
    most_splits: int
    width: Symbol

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        expect_text(x)
        return x.with_shape((*x.shape, self.width)), TensorType(INT64, x.shape)

    def evaluate(self, x: Array) -> tuple[Array, ...]:
        rows = [text.split(self.delimiter, self.most_splits) for text in x.flat]
        width = max(map(len, rows), default=0)
        parts = padded_rows(rows, width, "")
        return parts.reshape(*x.shape, width), np.array([*map(len, rows)], INT64).reshape(x.shape)

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.width,)


@immutable
class NormalizeText(Op):
    """A vector without its stop words, and in one case. If no word is left, it holds one empty string."""

    stop_words: frozenset[str] = field(repr=False)
    ignore_case: bool
    case: Literal["LOWER", "UPPER", "NONE"]
    count: Symbol

    def infer(self, x: TensorType) -> TensorType:
        expect_text(x)
        return x.with_shape([self.count])

    def evaluate(self, x: Array) -> Array:
        key = str.lower if self.ignore_case else str
        change = {"LOWER": str.lower, "UPPER": str.upper}.get(self.case, str)
        stops = set(map(key, self.stop_words))
        return np.array([change(word) for word in x if key(word) not in stops] or [""], STRING)

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.count,)


@unique
class CountGrams(Op):
    """For each row of tokens, how often each n-gram occurs, with up to `most_skips` between its tokens."""

    columns: dict[tuple[object, ...], int] = field(repr=False)
    """Where in the result each n-gram is counted."""
    width: int
    most_skips: int

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def infer(self, tokens: TensorType) -> TensorType:
        return TensorType(FLOAT32, (tokens.shape[0], self.width))

    def evaluate(self, tokens: Array) -> Array:
        """All rows are looked up as one list. An n-gram that runs on into the next row is then dropped."""
        counts, flat, row_length = (
            np.zeros((len(tokens), self.width), FLOAT32),
            tokens.ravel().tolist(),
            tokens.shape[1],
        )
        for length in self._lengths:
            for step in range(1, min(self.most_skips + 2, row_length) if length > 1 else 2):
                grams = zip(*(flat[n * step :] for n in range(length)))
                columns = np.fromiter(map(self.columns.get, grams, repeat(-1)), INT64)
                (found,) = (columns >= 0).nonzero()
                found = found[found % row_length < row_length - (length - 1) * step]
                np.add.at(counts.ravel(), found // row_length * self.width + columns[found], np.float32(1))
        return counts

    @cached_property
    def _lengths(self) -> set[int]:
        return set(map(len, self.columns))
