"""Comparisons of sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from graphkiln.ir.immutable import immutable
from graphkiln.ir.size import Size, Symbol, clamp, evaluate, maximum, never_negative, symbols_of


@immutable
class Condition:
    left: Size
    relation: Literal["==", "!=", "<="]
    right: Size

    def __repr__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"

    def __invert__(self) -> Condition:
        if self.relation == "<=":
            return less(self.right, self.left)
        return Condition(self.left, "!=" if self.relation == "==" else "==", self.right)

    @property
    def slack(self) -> Size:
        return self.right - self.left

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_of(self.left, self.right)

    @property
    def known(self) -> bool | None:
        """The answer, if it is the same for every value of the symbols."""
        if _are_unrelated(self.left, self.right):
            return None
        slack = self.slack
        if self.relation == "<=":
            return True if never_negative(slack) else False if never_negative(-slack - 1) else None
        if slack == 0:
            return self.relation == "=="
        if never_negative(slack - 1) or never_negative(-slack - 1):
            return self.relation == "!="
        return None

    def holds(self, value_of: Callable[[Symbol], int]) -> bool:
        slack = evaluate(self.right, value_of) - evaluate(self.left, value_of)
        return slack >= 0 if self.relation == "<=" else (slack == 0) == (self.relation == "==")

    def explain(self, complaint: str, value_of: Callable[[Symbol], object]) -> str:
        """A complaint about this condition, with the values that broke it."""
        shown = (symbol for symbol in self.symbols if symbol.kind == "input" or symbol.high > 1)  # No flags.
        values = ", ".join(f"{symbol} = {value_of(symbol)}" for symbol in sorted(shown, key=str))
        return f"{complaint} (here {values})" if values else complaint

    def as_size(self) -> Size:
        """1 where the condition holds and 0 where it does not."""
        if self.known is not None:
            return int(self.known)
        if self.relation == "<=":
            return clamp(self.slack + 1, 0, 1)
        differ = clamp(maximum(self.slack, -self.slack), 0, 1)
        return differ if self.relation == "!=" else 1 - differ

    def select(self, chosen: Size, otherwise: Size) -> Size:
        return otherwise + self.as_size() * (chosen - otherwise)


def _are_unrelated(left: Size, right: Size) -> bool:
    """Two symbols of which either may be the larger. That is common, and takes no algebra to see."""
    if not isinstance(left, Symbol) or not isinstance(right, Symbol) or "index" in (left.kind, right.kind):
        return False
    return left != right and left.low < right.high and right.low < left.high


def equal(left: Size, right: Size) -> Condition:
    return Condition(left, "==", right)


def less_equal(left: Size, right: Size) -> Condition:
    return Condition(left, "<=", right)


def less(left: Size, right: Size) -> Condition:
    return Condition(left + 1, "<=", right)
