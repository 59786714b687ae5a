"""Turns chat messages into plain data, since Jinja's sandbox lets a template call an object's methods."""

import dataclasses
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any

import numpy as np

from graphkiln.errors import InputError


def plain_messages(messages: Iterable[object]) -> list[dict[str, Any]]:
    """A key whose value is None is dropped, since templates ask whether a message has `tool_calls` at all.

    Deeper down None is kept, because there it may be the argument or the result of a tool.
    """
    result = []
    for number, given in enumerate(messages):
        where = f"messages[{number}]"
        try:
            fields = _plain(given, where)
        except RecursionError:
            raise InputError(f"{where} contains itself, or is nested too deeply") from None
        if not isinstance(fields, dict):
            raise InputError(f"{where} must be a dict, not {type(given).__name__}")
        message = {key: value for key, value in fields.items() if value is not None}
        if "role" not in message or not {"content", "tool_calls"} & message.keys():
            raise InputError(
                f"{where} needs a 'role' and a 'content' other than None, but has {list(message)}"
            )
        result.append(message)
    return result


def _plain(value: Any, where: str) -> Any:
    """A copy that is made of the types of JSON, and of no subclass of them."""
    match value:
        case None | bool():
            return value
        case Enum():
            return _plain(value.value, where)
        case str():
            return str.__str__(value)
        case int():
            return int(value)
        case float() | np.floating():
            return float(value)
        case np.ndarray() | np.generic():
            return _plain(value.tolist(), where)
        case list() | tuple():
            return [_plain(item, f"{where}[{number}]") for number, item in enumerate(value)]
        case Mapping():
            return {_key(key, where): _plain(item, f"{where}[{key!r}]") for key, item in value.items()}
    if dataclasses.is_dataclass(type(value)):
        return _plain({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, where)
    if hasattr(type(value), "model_dump"):  # It is pydantic's, as the answers of the openai client are.
        return _plain(value.model_dump(), where)
    raise InputError(
        f"{where} is of type {type(value).__name__}, which is not text, a number, a list or a dict"
    )


def _key(key: object, where: str) -> object:
    plain = _plain(key, f"a key of {where}")
    if isinstance(plain, list | dict):
        raise InputError(f"{where} has the key {key!r}, which is neither text nor a number")
    return plain
