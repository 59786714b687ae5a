"""Dataclasses that are quick to define and to make.

`dataclass(frozen=True)` compiles six methods for each class, and the compiler has two hundred such classes.
Here only `__init__` is compiled, and it is the type checker that forbids an assignment.
"""

from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

Class = TypeVar("Class", bound=type)


@dataclass_transform(frozen_default=True, field_specifiers=(field, Field))
def immutable(kind: Class) -> Class:
    """Instances of one class are equal if their fields are."""
    names = [each.name for each in fields(unique(kind)) if each.compare]
    # For one name alone `attrgetter` gives no tuple.
    key: Callable[[Any], object] = attrgetter(*names, names[0]) if names else lambda _: ()

    def is_equal(self: object, other: object) -> Any:
        return key(self) == key(other) if type(other) is type(self) else NotImplemented

    return _with_defaults(kind, __eq__=is_equal, __hash__=lambda self: hash(key(self)))


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field, Field))
def unique(kind: Class) -> Class:
    """An instance is equal only to itself, unless its base says otherwise."""
    return mutable(kind)


@dataclass_transform(eq_default=False, field_specifiers=(field, Field))
def mutable(kind: Class) -> Class:
    """As `unique`, but its fields may be assigned."""
    kind.__doc__ = kind.__doc__ or kind.__name__  # Or `dataclass` would write one.
    dataclass(repr=False, eq=False)(kind)
    return _with_defaults(kind, __repr__=_show)


def _with_defaults(kind: Class, **methods: object) -> Class:
    for name, method in methods.items():
        if vars(kind).get(name) is None:
            setattr(kind, name, method)
    return kind


def _show(self: Any) -> str:
    shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"
