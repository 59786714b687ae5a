"""Primitives that look keys up, or make and take apart maps. Every target runs their NumPy meaning."""

from collections.abc import Callable
from dataclasses import field
from functools import cached_property
from itertools import repeat
from typing import ClassVar

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Op
from graphkiln.ir.size import Symbol, total
from graphkiln.ir.types import FLOAT32, INT64, STRING, Array, BoxType, DType, TensorType, box, dtype_name
from graphkiln.ops.rules import expect

_MISSING = repeat(-1)


@immutable
class Find(Op):
    """The last position of each string among its operand's keys, or -1. They all go into one vector."""

    only_looks: ClassVar[bool] = True

    keys: tuple[tuple[str, ...], ...] = field(repr=False)

    @cached_property
    def _finders(self) -> list[Callable[[str, int], int]]:
        return [{key: position for position, key in enumerate(keys)}.get for keys in self.keys]

    def infer(self, *texts: TensorType) -> TensorType:
        return TensorType(INT64, (total(x.count for x in texts),))

    def evaluate(self, *texts: Array) -> Array:
        found: list[int] = []
        for find, x in zip(self._finders, texts):
            found += map(find, x.flat, _MISSING)
        return np.fromiter(found, INT64, len(found))


@immutable
class Zip(Op):
    """A sequence of maps, one for each row, from the keys to the elements of the row."""

    only_looks: ClassVar[bool] = True

    keys: tuple[int | str, ...] = field(repr=False)

    def infer(self, x: TensorType) -> TensorType:
        fits = x.dtype == FLOAT32 and x.shape[1:] == (len(self.keys),)
        expect(fits, f"{x} does not have a float32 for each of {len(self.keys)} keys")
        return BoxType(containers=("sequence", "map"), element=x.dtype).admitting(())

    def evaluate(self, x: Array) -> Array:
        if len(x) <= len(self.keys):
            return box([dict(zip(self.keys, row)) for row in x.tolist()])
        maps = [*map(dict.copy, repeat(dict.fromkeys(self.keys), len(x)))]
        for key, column in zip(
            self.keys, x.T.tolist()
        ):  # A loop for each short row would take twice as long.
            for row, number in zip(maps, column):
                row[key] = number
        return box(maps)


@immutable
class Entries(Op):
    """The keys of a map in ascending order, and their values."""

    key: DType
    value: DType
    count: Symbol

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        return TensorType(self.key, (self.count,)), TensorType(self.value, (self.count,))

    def evaluate(self, x: Array) -> tuple[Array, ...]:
        entries = x.item()
        for key in entries:
            is_integer = isinstance(key, int | np.integer) and -(2**63) <= key < 2**63
            if not (isinstance(key, str) if self.key == STRING else is_integer):
                raise InputError(f"the map has the key {key!r}, but its keys must be {dtype_name(self.key)}")
        keys = sorted(entries)
        return np.array(keys, self.key), np.array([entries[key] for key in keys], self.value)

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.count,)
