"""Operations and instructions as a caller sees them."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from graphkiln.compat.calls import any_arguments
from graphkiln.compat.migraphx.arguments import argument
from graphkiln.compat.migraphx.errors import InputError, UnsupportedError
from graphkiln.compat.migraphx.operations import OPERATIONS, pooling_mode
from graphkiln.compat.migraphx.shapes import Ranges, shape, shape_of
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.types import Array

CONTROL: dict[str, dict[str, Any]] = {"if": {}, "get_tuple_elem": {"index": 0}}
"""The operations that are not made of operands alone, with their attributes."""


@dataclass(frozen=True)
class operation:
    _name: str
    _attributes: dict[str, Any] = field(default_factory=dict)

    def name(self) -> str:
        return self._name

    def values(self) -> dict[str, Any]:
        return {key: list(x) if isinstance(x, tuple) else x for key, x in self._attributes.items()}

    def __repr__(self) -> str:
        attributes = ",".join(f"{key}={value}" for key, value in self.values().items())
        return f"{self._name}[{attributes}]" if attributes else self._name


@any_arguments(InputError)
def op(name: str, **attributes: Any) -> operation:
    if name in CONTROL:
        defaults = CONTROL[name]
    elif name in OPERATIONS:
        parameters = inspect.signature(OPERATIONS[name]).parameters.values()
        defaults = {each.name: each.default for each in parameters if each.kind == each.KEYWORD_ONLY}
    else:
        raise UnsupportedError(
            f"there is no operation {name!r}; choose from {sorted([*OPERATIONS, *CONTROL])}"
        )
    if unknown := sorted(attributes.keys() - defaults.keys()):
        raise UnsupportedError(f"{name} takes the attributes {list(defaults)}, and not {unknown}")
    copies = {key: tuple(x) if isinstance(x, list) else x for key, x in attributes.items()}
    return operation(name, defaults | copies)


vars(op)["pooling_mode"] = pooling_mode


class instruction_ref:
    def __init__(
        self, op: operation, args: Sequence[instruction_ref], results: Sequence[TensorSpec], ranges: Ranges
    ) -> None:
        self._op, self._args, self._results, self._ranges = op, list(args), list(results), ranges
        self._is_tuple = len(results) != 1 or op.name() == "if"
        self._users: list[instruction_ref] = []
        self._symbols: set[str] = set()
        self._literal: Array | None = None
        for arg in dict.fromkeys(args):
            arg._users.append(self)

    def name(self) -> str:
        return self._op.name()

    def op(self) -> operation:
        return self._op

    def shape(self) -> shape:
        if self._is_tuple:
            raise UnsupportedError(f"{self.name()} gives a tuple, whose shape cannot be described")
        return shape_of(self._results[0], self._ranges)

    def inputs(self) -> list[instruction_ref]:
        return list(self._args)

    def outputs(self) -> list[instruction_ref]:
        return list(self._users)

    def get_literal(self) -> argument:
        if self._literal is None:
            raise InputError(f"{self.name()} is not a literal")
        return argument(self._literal.copy())

    def get_debug_symbols(self) -> set[str]:
        return set(self._symbols)

    def __repr__(self) -> str:
        return f"<{self._op}>"
