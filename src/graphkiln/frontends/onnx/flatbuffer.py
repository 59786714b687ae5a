"""Reads the tables of a FlatBuffer, and trusts none of its offsets."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

from graphkiln.ir.immutable import immutable

MAX_DEPTH = 110
"""Of tables within tables. Each sub-graph of a model takes three."""
STRING_SHARING = 256
"""Strings are shared, so all that refer to them may read this many times the buffer's length."""


class Damaged(Exception):
    """The bytes are not a whole FlatBuffer."""


class FlatBuffer:
    def __init__(self, contents: memoryview) -> None:
        self.contents = contents
        self._allowance = 2 * len(contents)

    def root(self) -> Table:
        return Table.at(self, self.follow(0), 0)

    def number(self, code: str, position: int) -> Any:
        """`code` is one of the `struct` module's."""
        self.check(position, struct.calcsize(f"<{code}"))
        return struct.unpack_from(f"<{code}", self.contents, position)[0]

    def follow(self, position: int) -> int:
        return position + int(self.number("I", position))

    def check(self, start: int, length: int) -> None:
        if not 0 <= start <= len(self.contents) - length:
            raise Damaged("an offset leads outside the file")

    def charge(self, length: int) -> None:
        """Offsets that lead to the same tables again and again could make a small buffer take for ever."""
        self._allowance -= length
        if self._allowance < 0:
            raise Damaged("its parts overlap")

    def vector(self, position: int, width: int, sharing: int = 1) -> range:
        """Where each element of the vector starts."""
        length = width * self.number("I", position)
        self.check(position + 4, length)
        self.charge(length // sharing)
        return range(position + 4, position + 4 + length, width)

    def string(self, position: int) -> bytes:
        span = self.vector(position, 1, STRING_SHARING)
        if self.number("B", span.stop):
            raise Damaged("a string has no end")
        return bytes(self.contents[span.start : span.stop])


@immutable
class Table:
    """Fields are asked for by their numbers in the schema. One that is absent is zero, empty or None."""

    buffer: FlatBuffer
    start: int
    offsets: range
    """Where the table's vtable has the offset of each field."""
    depth: int

    @classmethod
    def at(cls, buffer: FlatBuffer, start: int, depth: int) -> Table:
        if depth > MAX_DEPTH:
            raise Damaged("its tables are nested too deeply")
        buffer.charge(4)
        vtable = start - buffer.number("i", start)
        length = buffer.number("H", vtable)
        if length < 4 or length % 2:
            raise Damaged("a table has no layout")
        buffer.check(vtable, length)
        return cls(buffer, start, range(vtable + 4, vtable + length, 2), depth)

    def _field(self, field: int) -> int | None:
        offset = self.buffer.number("H", self.offsets[field]) if field < len(self.offsets) else 0
        return self.start + offset if offset else None

    def has(self, field: int) -> bool:
        return self._field(field) is not None

    def number(self, field: int, code: str) -> Any:
        position = self._field(field)
        return 0 if position is None else self.buffer.number(code, position)

    def string(self, field: int) -> bytes:
        position = self._field(field)
        return b"" if position is None else self.buffer.string(self.buffer.follow(position))

    def table(self, field: int) -> Table | None:
        position = self._field(field)
        return None if position is None else self._table_from(position)

    def vector(self, field: int, width: int) -> range:
        position = self._field(field)
        return range(0) if position is None else self.buffer.vector(self.buffer.follow(position), width)

    def numbers(self, field: int, code: str) -> tuple[Any, ...]:
        span = self.vector(field, struct.calcsize(f"<{code}"))
        return struct.unpack_from(f"<{len(span)}{code}", self.buffer.contents, span.start)

    def strings(self, field: int) -> list[bytes]:
        return [self.buffer.string(self.buffer.follow(position)) for position in self.vector(field, 4)]

    def tables(self, field: int) -> Iterator[Table]:
        return map(self._table_from, self.vector(field, 4))

    def _table_from(self, position: int) -> Table:
        return Table.at(self.buffer, self.buffer.follow(position), self.depth + 1)
