"""Writes the compiler's objects as JSON, and reads them back. What was one object stays one object.

The text is a list of rows, of which the last is the root. A row is the name of a type and then its parts. A
part is a number, a string, a boolean or null, or else `[n]` for the object of an earlier row. Besides the
types in `_MAKERS`, it can hold sizes and the dataclasses of this package, and no others.

The values of deferred fields are in another such list on the next line, which is read when one is needed.
"""

import base64
import dataclasses
import importlib
import json
import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from graphkiln.ir.deferred import DeferredField, Later
from graphkiln.ir.module import Instruction, Value
from graphkiln.ir.size import Expr
from graphkiln.ir.types import Array, DType

_PACKAGE = "graphkiln."


class Unwritable(TypeError):
    """An object is of a type that has no written form."""


class _Deferred(NamedTuple):
    value: object


def encode(root: object) -> bytes:
    encoder = _Encoder()
    encoder.refer_to((root,))
    line = json.dumps(encoder.rows, separators=(",", ":"), check_circular=False).encode()
    return line + (b"\n" + encode(encoder.deferred) if encoder.deferred else b"")


class _Encoder:
    def __init__(self) -> None:
        self.rows: list[list[object]] = []
        self.deferred: list[object] = []
        self._seen: dict[object, tuple[list[int], object]] = {}
        """It keeps each object alive, lest its identity be reused."""

    def refer_to(self, item: object) -> object:
        if item is None or isinstance(item, (int, str)) or type(item) is float:
            return item
        key = item.key if isinstance(item, Expr) else id(item)
        if key not in self._seen:
            if isinstance(item, _Deferred):
                self.rows.append(["later", len(self.deferred)])
                self.deferred.append(item.value)
            else:
                name, parts = _take_apart(item)
                self.rows.append([name, *map(self.refer_to, parts)])
            self._seen[key] = [len(self.rows) - 1], item
        return self._seen[key][0]


def decode(text: bytes) -> Any:
    made: list[Any] = []
    line, _, rest = text.partition(b"\n")
    deferred = cache(lambda: decode(rest))
    makers = _MAKERS | {"later": lambda number: Later(lambda: deferred()[number])}
    for name, *parts in json.loads(line):
        if name not in makers:
            makers[name] = _find_class(name)
        made.append(makers[name](*[made[part[0]] if type(part) is list else part for part in parts]))
    return made[-1][0]


def _take_apart(item: Any) -> tuple[str, Iterable[object]]:
    kind: type = type(item)
    if kind in (tuple, list, frozenset):
        return kind.__name__, item
    if kind is range:
        return "range", [item.start, item.stop, item.step]
    if kind is dict:
        return "dict", [*item, *item.values()]
    if hasattr(kind, "__dataclass_fields__"):
        values = [(getattr(item, name), is_deferred) for name, is_deferred in _fields_of(kind)]
        return _name_of(kind), [_Deferred(value) if is_deferred else value for value, is_deferred in values]
    match item:
        case Expr():
            return _name_of(kind), item.__reduce__()[1]
        case bytes():
            return "bytes", [base64.b64encode(item).decode()]
        case re.Pattern():
            return "pattern", [item.pattern, item.flags]
        case np.dtype():
            return "dtype", [item.name]
        case np.generic():
            return "scalar", [np.asarray(item)]
        case np.ndarray():
            return "array", [
                item.dtype,
                item.shape,
                list(item.flat) if item.dtype.hasobject else item.tobytes(),
            ]
        case Instruction():
            return "instruction", [item.op, item.args, [result.type for result in item.results], item.origins]
        case Value():
            return "value", [item.instruction, item.instruction.results.index(item)]
    raise Unwritable(kind)


@cache
def _fields_of(kind: type) -> list[tuple[str, bool]]:
    """Each one's name, and whether it is deferred."""
    if any(f.kw_only or not f.init for f in dataclasses.fields(kind)):
        raise Unwritable(kind)
    return [
        (f.name, isinstance(getattr(kind, f.name, None), DeferredField)) for f in dataclasses.fields(kind)
    ]


@cache
def _name_of(kind: type) -> str:
    if not kind.__module__.startswith(_PACKAGE) or "." in kind.__qualname__:
        raise Unwritable(kind)
    return f"{kind.__module__.removeprefix(_PACKAGE)}.{kind.__name__}"


def _find_class(name: str) -> Callable[..., object]:
    module, _, attribute = name.rpartition(".")
    kind: type = getattr(importlib.import_module(_PACKAGE + module), attribute)
    is_plain = dataclasses.is_dataclass(kind) or (isinstance(kind, type) and issubclass(kind, Expr))
    if not is_plain or _name_of(kind) != name:
        raise Unwritable(kind)
    return kind


def _make_dtype(name: str) -> DType:
    if name not in np.sctypeDict:
        importlib.import_module("ml_dtypes")  # It teaches NumPy the names of its types.
    return np.dtype(name)


def _make_array(dtype: DType, shape: tuple[int, ...], contents: Any) -> Array:
    return (np.fromiter if dtype.hasobject else np.frombuffer)(contents, dtype).reshape(shape)


_MAKERS: dict[str, Callable[..., object]] = {
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "frozenset": lambda *items: frozenset(items),
    "dict": lambda *items: dict(zip(items, items[len(items) // 2 :])),
    "range": range,
    "bytes": base64.b64decode,
    "pattern": re.compile,
    "dtype": _make_dtype,
    "scalar": lambda array: array[()],
    "array": _make_array,
    "instruction": Instruction,
    "value": lambda instruction, position: instruction.results[position],
}
