"""Cuts strings into tokens with regular expressions. It runs as a host step."""

import re
from collections.abc import Iterator
from functools import lru_cache

from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Op
from graphkiln.ir.size import Symbol
from graphkiln.ir.types import STRING, Array, TensorType
from graphkiln.ops.text import expect_text, padded_rows
from graphkiln.system.memory import require_memory


@immutable
class LongestMatch:
    """Of the matches that start leftmost it finds the longest, where Python would take the first."""

    pattern: re.Pattern[str]
    first_is_longest: bool

    def search(self, text: str, start: int) -> tuple[int, int] | None:
        if start > len(text) or (match := self.pattern.search(text, start)) is None:
            return None
        while not self.first_is_longest:
            if (longer := _ending_beyond(self.pattern, match.end()).match(text, match.start())) is None:
                break
            match = longer
        return match.span()


@lru_cache(maxsize=1 << 12)
def _ending_beyond(pattern: re.Pattern[str], end: int) -> re.Pattern[str]:
    without_flags = re.sub(r"^\(\?[a-z]+\)", "", pattern.pattern)
    return re.compile(f"(?:{without_flags})(?<=(?s:.){{{end + 1}}})", pattern.flags)


@immutable
class Tokenize(Op):
    """The tokens of each string along a new last axis, which `filler` pads to the `width` of the longest."""

    patterns: tuple[LongestMatch, ...]
    are_separators: bool
    """Whether each pattern in turn cuts the tokens. Otherwise there is one, and it matches them."""
    shortest: int
    marks: bool
    """Whether the characters for the start and the end of a text surround its tokens."""
    filler: str
    width: Symbol

    def infer(self, x: TensorType) -> TensorType:
        expect_text(x)
        return x.with_shape((*x.shape, self.width))

    def evaluate(self, x: Array) -> Array:
        rows = [self._tokens(text) for text in x.flat]
        if self.marks and any(rows):
            rows = [["\x02", *row, "\x03"] for row in rows]
        width = max(map(len, rows), default=0)
        require_memory(len(rows) * width * STRING.itemsize)
        return padded_rows(rows, width, self.filler).reshape(*x.shape, width)

    def _tokens(self, text: str) -> list[str]:
        if not self.are_separators:
            (only,) = self.patterns
            if only.first_is_longest and self.shortest == 1 and not only.pattern.groups:
                return [*filter(None, only.pattern.findall(text))]
            return [*self._matches(only, text)]
        tokens = [text]
        for separator in self.patterns:
            pieces = (piece for token in tokens for piece in _between(separator, token))
            tokens = [piece for piece in pieces if len(piece) >= self.shortest]
        return tokens

    def _matches(self, pattern: LongestMatch, text: str) -> Iterator[str]:
        position = 0
        while span := pattern.search(text, position):
            start, end = span
            if end - start >= self.shortest:
                yield text[start:end]
                position = end
            else:
                position = start + 1

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.width,)


def _between(separator: LongestMatch, text: str) -> Iterator[str]:
    """A separator that matches nothing takes the next character with it."""
    position = 0
    while span := separator.search(text, position):
        yield text[position : span[0]]
        position = max(span[1], span[0] + 1)
    yield text[position:]
