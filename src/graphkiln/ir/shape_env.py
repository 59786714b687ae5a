"""What the compiler assumes about the inputs of one variant of a model.

Each assumption is kept as a guard, which the runtime checks before every run, and is also put to work:
`a == b` replaces one symbol by the other, and `a <= 512` replaces `a` by a symbol with a tighter range.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

from graphkiln.errors import InputError, ModelError
from graphkiln.ir.condition import Condition, less_equal
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Module, Origin, map_sizes
from graphkiln.ir.size import (
    Atom,
    BinaryOp,
    Size,
    Symbol,
    binaries_of,
    bounds,
    stride_of,
    substitute,
    symbols_of,
    terms_of,
)
from graphkiln.ir.types import Array

T = TypeVar("T")


class FeedsNeeded(Exception):
    """The model cannot be compiled until a call shows its inputs."""


class SizeConflict(ModelError):
    """Sizes do not fit together. With other inputs, or under other assumptions, they might."""


class ShapeRefusal(InputError):
    """The model accepts no feeds of these shapes, whatever they hold."""


@immutable
class Guard:
    condition: Condition
    complaint: str | None
    """Why the model cannot accept inputs that break the guard. None if another variant can."""


@immutable
class ValueGuard:
    """A guard on contents: the module, run on the feeds, must give this array."""

    module: Module
    expected: Array
    entry: tuple[ValueGuard, ...] = ()
    """The conditions of the branches around it, from the outermost. If one fails, nothing is asked."""
    origins: tuple[Origin, ...] = ()
    """The nodes that need the contents."""


@immutable
class Example:
    """The call for which a variant is being compiled. It settles every open choice."""

    feeds: Sequence[Array]
    sizes: Mapping[str, int]

    def value_of(self, symbol: Symbol) -> int:
        return self.sizes[symbol.name]


class ShapeEnv:
    def __init__(self, example: Example | None = None, broadcasts_at_run_time: bool = False) -> None:
        self.example = example
        self.broadcasts_at_run_time = broadcasts_at_run_time
        """Whether to leave open which axes broadcast. That is slower, but one variant serves every way."""
        self.broadcast_sizes: set[Size] = set()
        """Those that were assumed to be 1, so that they broadcast."""
        self.guards: list[Guard] = []
        self._assumed: set[Condition] = set()
        self._in_replacements: set[Symbol] = set()
        self.value_guards: list[ValueGuard] = []
        self.replacements: dict[Atom, Size] = {}
        self.guessed = False
        """Whether a choice was made with no example to go by."""

    def resolve(self, item: T) -> T:
        """Rewrite the sizes within `item` by everything learnt so far."""
        if not self.replacements:
            return item
        return map_sizes(item, lambda size: substitute(size, self.replacements))

    def choose(self, options: Sequence[Condition]) -> int | None:
        """Assume the first option that holds, and return its position. Without an example, guess."""
        options = [self.resolve(option) for option in options]
        for position, option in enumerate(options):
            if option.known:
                return position
        for position, option in enumerate(options):
            if self.possible(option):
                self.guessed |= self.example is None
                self.assume(option)
                return position
        for option in options:
            self.assume(~option)
        return None

    def possible(self, condition: Condition) -> bool:
        return condition.holds(self.example.value_of) if self.example else condition.known is not False

    def assume(self, condition: Condition, complaint: str | None = None) -> None:
        condition = self.resolve(condition)
        if condition.known or condition in self._assumed:
            return
        if condition.relation == "==" and self._settle_extremum(condition):
            return
        self.guards.append(Guard(condition, complaint))
        self._assumed.add(condition)
        if condition.relation == "==":
            self._learn_equality(condition.slack)
        elif condition.relation == "<=":
            self._learn_bound(condition.slack)

    def _settle_extremum(self, condition: Condition) -> bool:
        """Make an equality hold by assuming which side of a minimum or maximum wins.

        `min(n, 512) == n` becomes the guard `n <= 512`, which the algebra can use.
        """
        for atom in binaries_of(condition.slack):
            for winner, loser in ((atom.left, atom.right), (atom.right, atom.left)):
                if winner == 0 and self.example is None:
                    continue  # Empty tensors satisfy most equations, and are a poor guess.
                if atom.operation != "//" and substitute(condition.slack, {atom: winner}) == 0:
                    wins = less_equal(winner, loser) if atom.operation == "min" else less_equal(loser, winner)
                    if self.possible(wins):
                        self.guessed |= self.example is None
                        self.assume(wins)
                        if self.resolve(atom) == atom:
                            self._replace(atom, winner)
                        return True
        return False

    def _learn_equality(self, zero: Size) -> None:
        symbols = [m[0] for m in terms_of(zero) if len(m) == 1 and isinstance(m[0], Symbol)]
        # Made-up names such as `x.1` sort last and are replaced first, so that the model's own survive.
        for symbol in sorted(symbols, key=lambda s: ("." in s.name, s.name), reverse=True):
            stride = stride_of(zero, symbol)
            if not isinstance(stride, int):
                continue
            rest = stride * symbol - zero
            if any(coefficient % stride for coefficient in terms_of(rest).values()):
                continue
            value = rest // stride
            if isinstance(value, Symbol):
                self._replace(symbol, value)
                self._narrow(value, symbol.low, symbol.high)
                return
            if bounds(value)[0] >= symbol.low:
                self._replace(symbol, value)
                return

    def _learn_bound(self, slack: Size) -> None:
        """Use `slack >= 0`, where it speaks of a single symbol."""
        terms = dict(terms_of(slack))
        constant = terms.pop((), 0)
        if len(terms) != 1:
            return
        match terms.popitem():
            case (Symbol() as symbol,), factor if factor > 0:
                self._narrow(symbol, -(constant // factor), symbol.high)
            case (Symbol() as symbol,), factor:
                self._narrow(symbol, symbol.low, constant // -factor)
            case (BinaryOp(operation="//", right=int(divisor)) as atom,), 1:
                self._learn_bound(atom.left + constant * divisor)

    def _narrow(self, symbol: Symbol, low: int, high: int) -> None:
        low, high = max(low, symbol.low), min(high, symbol.high)
        if (low, high) != (symbol.low, symbol.high) and low <= high:
            self._replace(symbol, low if low == high else Symbol(symbol.name, symbol.kind, low, high))

    def _replace(self, atom: Atom, value: Size) -> None:
        step = {atom: value}
        if atom.symbols <= self._in_replacements:
            self.replacements = {old: substitute(new, step) for old, new in self.replacements.items()}
        self.replacements = self.replacements | step  # Recorders watch for a new dictionary.
        self._in_replacements |= symbols_of(value)
