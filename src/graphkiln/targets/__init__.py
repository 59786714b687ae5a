"""Targets turn a module into something that runs."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from graphkiln.ir.types import Array


class Executable(Protocol):
    native_steps: int
    host_steps: int

    @property
    def arena_bytes(self) -> int:
        """The largest arena that a call has needed so far."""
        ...

    def run(
        self, inputs: Sequence[Array], sizes: Mapping[str, int], into: Sequence[Array | None]
    ) -> list[Array]:
        """Run on contiguous, aligned inputs whose shapes give the symbols these values.

        `into` offers a contiguous array for some outputs, which is used if its shape turns out right. The
        results share no memory with each other, the inputs, or anything that a later run touches.
        """
        ...
