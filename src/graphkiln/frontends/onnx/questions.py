"""Answers what an operator must know of its data to tell the rank of its result."""

from dataclasses import dataclass, field
from typing import TypeAlias

from graphkiln.errors import UnsupportedError
from graphkiln.ir.module import Origin, Value
from graphkiln.ir.types import Array
from graphkiln.ops import Builder, Sizes

Answers: TypeAlias = tuple[bool, ...]


@dataclass
class Fork(Exception):
    """Only the run can tell a condition, so the node must be recorded once for each answer."""

    condition: Value
    earlier: Answers
    """What the node has been told so far."""
    is_rare: bool
    refusal: UnsupportedError
    """Why no value guard can tell it."""


@dataclass
class Questions:
    """Those that one recording of a node asks. The first ones get the answers that are `given`."""

    b: Builder
    origin: Origin
    given: Answers
    told: list[bool] = field(default_factory=list)

    def answer(self, condition: Value, guess: Array | None = None, is_rare: bool = False) -> bool:
        """Whether a boolean scalar is true. `guess` is as for `Builder.known`.

        Where a random draw decides the rank of a model's output, no one program serves both answers. If the
        condition `is_rare`, only the runs in which it holds are refused, and not the model.
        """
        if len(self.told) < len(self.given):
            answer = self.given[len(self.told)]
        else:
            answer = self._find(condition, guess, is_rare)
        self.told.append(answer)
        return answer

    def _find(self, condition: Value, guess: Array | None, is_rare: bool) -> bool:
        for other, answer in filter(None, (recorder.entered_if for recorder in self.b.lineage())):
            if other is condition or (isinstance(other.op, Sizes) and other.op == condition.op):
                return answer
        try:
            return bool(self.b.known(condition, guess))
        except UnsupportedError as refusal:
            located = type(refusal)(f"{self.origin}: {refusal}")
            raise Fork(condition, tuple(self.told), is_rare, located) from None
