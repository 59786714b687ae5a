"""Primitives that steer a run: they bind sizes, check them, or choose what runs next."""

from collections.abc import Iterable, Sequence
from dataclasses import field, replace
from typing import ClassVar, Self

from graphkiln.ir.condition import Condition
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Module, Op
from graphkiln.ir.size import Shape, Size, Symbol
from graphkiln.ir.types import BOOL, INT64, TensorType
from graphkiln.ops.rules import expect


@immutable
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
    return size_complaint(value, "small" if value < symbol.low else "large")


def size_complaint(value: object, how: str) -> str:
    return f"the value {value} is too {how} for a size"


@immutable
class Check(Op):
    """Stop the run with an `InputError` unless the condition holds."""

    has_effect: ClassVar[bool] = True
    condition: Condition
    complaint: str = field(repr=False)

    def infer(self) -> tuple[TensorType, ...]:
        return ()


@immutable
class Nested(Op):
    """An op that runs sub-modules. A result's size that depends on the path taken is one of `symbols`."""

    types: tuple[TensorType, ...] = field(repr=False)
    symbols: tuple[Symbol, ...] = field(repr=False)

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.symbols

    def sizes_for(self, shapes: Iterable[Shape]) -> dict[Symbol, Size]:
        """What `symbols` stand for when the results have these shapes."""
        pairs = (pair for type_, shape in zip(self.types, shapes) for pair in zip(type_.shape, shape))
        return {size: found for size, found in pairs if isinstance(size, Symbol) and size in self.symbols}


@immutable
class If(Nested):
    """Run one of two modules, as a boolean scalar says, on the other operands."""

    chosen: Module = field(repr=False)
    otherwise: Module = field(repr=False)

    def infer(self, condition: TensorType, *args: TensorType) -> tuple[TensorType, ...]:
        expect(condition == TensorType(BOOL, ()), f"the condition must be one boolean, but is {condition}")
        return self.types

    @property
    def modules(self) -> tuple[Module, ...]:
        return self.chosen, self.otherwise

    def with_modules(self, modules: Sequence[Module]) -> Self:
        return replace(self, chosen=modules[0], otherwise=modules[1])


@immutable
class Loop(Nested):
    """Run a module up to `limit` times on the operands, the first `carried` of which it replaces each time.

    The results are the last carried values, and then the body's other outputs, each stacked along a new
    first axis. If the loop is `conditional`, it ends as soon as the first carried value is false.

    `counter` is the number of trips made so far. It and `symbols` change from trip to trip, and keep
    their last values after the loop. The sizes of a stack that are among `symbols` start as 0.
    """

    body: Module = field(repr=False)
    counter: Symbol
    limit: Size
    carried: int
    conditional: bool

    def infer(self, *args: TensorType) -> tuple[TensorType, ...]:
        if self.conditional:
            expect(args[0] == TensorType(BOOL, ()), f"the condition must be one boolean, but is {args[0]}")
        return self.types

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.counter, *self.symbols

    @property
    def modules(self) -> tuple[Module, ...]:
        return (self.body,)

    def with_modules(self, modules: Sequence[Module]) -> Self:
        return replace(self, body=modules[0])

    def sizes_before(self, operands: Sequence[Shape]) -> dict[Symbol, Size]:
        """What the symbols stand for on the first trip, given the shapes of the operands."""
        return {**dict.fromkeys(self.binds, 0), **self.sizes_for(operands[: self.carried])}

    def sizes_after(self, outputs: Sequence[Shape]) -> dict[Symbol, Size]:
        """What they stand for on the next trip, given the shapes of the body's outputs."""
        stacks = [(0, *shape) for shape in outputs[self.carried :]]
        return {self.counter: self.counter + 1, **self.sizes_for([*outputs[: self.carried], *stacks])}
