"""Primitives that steer a run: they bind sizes, check them, or choose what runs next."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from graphkiln.ir.condition import Condition
from graphkiln.ir.module import Module, Op
from graphkiln.ir.size import Symbol
from graphkiln.ir.types import BOOL, INT64, TensorType
from graphkiln.ops.rules import expect


@dataclass(frozen=True)
class Bind(Op):
    """Give each symbol the value of one element. A value outside the symbol's range is an error."""

    symbols: tuple[Symbol, ...]

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        expect(x == TensorType(INT64, (len(self.symbols),)), f"{x} does not hold {len(self.symbols)} sizes")
        return ()

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.symbols


def range_complaint(value: int, symbol: Symbol) -> str:
    return f"the value {value} is too {'small' if value < symbol.low else 'large'} for a size"


@dataclass(frozen=True)
class Check(Op):
    """Stop the run with an `InputError` unless the condition holds."""

    has_effect: ClassVar[bool] = True
    condition: Condition
    complaint: str = field(repr=False)

    def infer(self) -> tuple[TensorType, ...]:
        return ()


@dataclass(frozen=True)
class If(Op):
    """Run one of two modules, as a boolean scalar says, on the other operands.

    Where the branches' results differ in size, `types` holds a symbol that the branch taken binds.
    """

    chosen: Module = field(repr=False)
    otherwise: Module = field(repr=False)
    types: tuple[TensorType, ...] = field(repr=False)
    symbols: tuple[Symbol, ...] = field(repr=False)

    def infer(self, condition: TensorType, *args: TensorType) -> tuple[TensorType, ...]:
        expect(condition == TensorType(BOOL, ()), f"the condition must be one boolean, but is {condition}")
        return self.types

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.symbols

    @property
    def modules(self) -> tuple[Module, ...]:
        return self.chosen, self.otherwise

    def with_modules(self, modules: Sequence[Module]) -> Self:
        return replace(self, chosen=modules[0], otherwise=modules[1])
