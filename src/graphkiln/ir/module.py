"""Values, instructions and modules: a program in static single assignment form."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from graphkiln.ir.immutable import immutable, mutable
from graphkiln.ir.size import Expr, Shape, Size, Symbol
from graphkiln.ir.types import DType, TensorType

T = TypeVar("T")


@immutable
class Op:
    """What an instruction does. A subclass holds its attributes as fields, so equal ops compare equal."""

    has_effect: ClassVar[bool] = False
    """Whether the instruction matters even when nothing uses its results."""
    may_fold: ClassVar[bool] = True
    """Whether to evaluate it at once if its operands are constants."""
    only_looks: ClassVar[bool] = False
    """Whether `evaluate` does no arithmetic, and neither keeps its operands nor returns views of them."""

    def infer(self, *args: Any, **kwargs: Any) -> TensorType | tuple[TensorType, ...]:
        """The types of the results, from those of the operands. Raises `ModelError` if they do not fit."""
        raise NotImplementedError

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """The NumPy meaning: an array, or a tuple of them. By now every size in a field is an integer."""
        raise NotImplementedError

    @property
    def binds(self) -> tuple[Symbol, ...]:
        """The data symbols that get their values from this instruction."""
        return ()

    @cached_property
    def has_symbols(self) -> bool:
        return bool(symbols_in(self))

    @property
    def modules(self) -> tuple[Module, ...]:
        return ()

    def with_modules(self, modules: Sequence[Module]) -> Op:
        return self


@immutable
class Input(Op):
    """A parameter of a module."""

    name: str


@immutable
class Origin:
    """The ONNX node that an instruction came from."""

    position: int
    op_type: str
    name: str

    def __str__(self) -> str:
        return f"{self.op_type} {self.name!r}"


class Instruction:
    __slots__ = ("args", "op", "origins", "results")

    def __init__(
        self, op: Op, args: Sequence[Value], types: Sequence[TensorType], origins: tuple[Origin, ...] = ()
    ) -> None:
        self.op = op
        self.args = tuple(args)
        self.results = tuple(Value(type_, self) for type_ in types)
        self.origins = origins

    def detached(self) -> Instruction:
        """A copy that knows nothing of its operands."""
        return Instruction(self.op, (), [result.type for result in self.results], self.origins)

    def blame(self, message: object) -> str:
        """Prefix a message with the node that the user knows."""
        return f"{self.origins[0]}: {message}" if self.origins else str(message)


class Value:
    """One result of an instruction. `match value: case Value(Transpose(perm), [x])` takes it apart."""

    __slots__ = ("instruction", "type")
    __match_args__ = ("op", "args")

    def __init__(self, type_: TensorType, instruction: Instruction) -> None:
        self.type = type_
        self.instruction = instruction

    @property
    def op(self) -> Op:
        return self.instruction.op

    @property
    def args(self) -> tuple[Value, ...]:
        return self.instruction.args

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    def __repr__(self) -> str:
        return f"<{type(self.op).__name__} {self.type}>"


def parameter(name: str, type_: TensorType) -> Value:
    return Instruction(Input(name), (), [type_]).results[0]


@mutable
class Module:
    """Instructions in an order in which they can run. They use no value from outside but the inputs."""

    inputs: list[Value] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def uses(self) -> Counter[Value]:
        """How many instructions read each value. Being an output counts as one more."""
        return Counter([*self.outputs, *(arg for each in self.instructions for arg in set(each.args))])

    def walk(self) -> Iterator[Instruction]:
        """Every instruction, with those that make the inputs and those of sub-modules."""
        yield from (value.instruction for value in self.inputs)
        for instruction in self.instructions:
            yield instruction
            for module in instruction.op.modules:
                yield from module.walk()

    def pruned(self) -> Module:
        """This module without the instructions that neither the outputs nor an effect depend on."""
        needed = set(self.outputs)
        has_binders = any(instruction.op.binds for instruction in self.instructions)
        mentioned = {s for value in self.outputs for s in symbols_in(value.type)}
        kept = []
        for instruction in reversed(self.instructions):
            op = instruction.op
            if (
                op.has_effect
                or not needed.isdisjoint(instruction.results)
                or not mentioned.isdisjoint(op.binds)
            ):
                kept.append(instruction)
                needed.update(instruction.args)
                if has_binders:
                    for inner in [instruction, *(i for module in op.modules for i in module.walk())]:
                        mentioned |= symbols_in((inner.op, *(result.type for result in inner.results)))
        return Module(self.inputs, kept[::-1], self.outputs)


def map_sizes(item: T, function: Callable[[Expr], Size]) -> T:
    """Apply `function` to each symbolic size within an op, a type, a condition or a tuple of those."""
    if type(item) is int:  # By far the commonest case.
        return item
    found: Any = item
    if isinstance(item, Expr):
        found = function(item)
    elif isinstance(item, tuple):
        mapped = tuple(map_sizes(element, function) for element in item)
        found = item if all(new is old for new, old in zip(mapped, item)) else mapped
    elif dataclasses.is_dataclass(item) and not isinstance(item, Module | type):
        fields = {name: getattr(item, name) for name in item.__match_args__}  # type: ignore[attr-defined]
        changed = {name: new for name, old in fields.items() if (new := map_sizes(old, function)) is not old}
        found = dataclasses.replace(item, **changed) if changed else item
    return found  # type: ignore[no-any-return]


def symbols_in(item: object) -> set[Symbol]:
    """The symbols of the sizes that `map_sizes` would come to."""
    found: set[Symbol] = set()
    waiting: list[Any] = [item]
    for part in waiting:
        if isinstance(part, Expr):
            found |= part.symbols
        elif isinstance(part, tuple):
            waiting += part
        elif hasattr(type(part), "__dataclass_fields__") and not isinstance(part, Module):
            waiting += [getattr(part, name) for name in part.__match_args__]
    return found
