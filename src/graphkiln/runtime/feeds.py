"""Checks what a caller feeds, and turns it into arrays that generated code can read."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.signature import Signature, TensorSpec
from graphkiln.ir.types import (
    BOOL,
    FLOAT64,
    STRING,
    Array,
    DType,
    box,
    dtype_name,
    extremes,
    is_float,
    is_integer,
    show,
)
from graphkiln.system.memory import require_memory

_STR = repeat(str)


def layout_of(feeds: Mapping[str, Any]) -> object:
    """All about these feeds but their values, as a key. It is None unless they are all arrays."""
    try:
        return tuple([(name, type(x), x.dtype, x.shape, x.flags.num) for name, x in feeds.items()])
    except AttributeError:
        return None


def fed_inputs(signature: Signature, feeds: Mapping[str, Any]) -> tuple[TensorSpec, ...]:
    """The inputs that this call feeds: all that are required, and then those whose default it replaces."""
    if not isinstance(feeds, Mapping):
        raise InputError(f"feeds must be a dict from input names to arrays, not {type(feeds).__name__}")
    specs = signature.inputs
    if len(feeds) == len(specs) and all(spec.name in feeds for spec in specs):
        return specs
    known = {spec.name for spec in (*specs, *signature.defaulted)}
    required = [spec.name for spec in specs if "optional" not in spec.containers]
    problems = [f"the model has no input {name!r}" for name in feeds if name not in known]
    problems += [f"the input {name!r} is not fed" for name in required if name not in feeds]
    if problems:
        raise InputError(f"{'; '.join(problems)}. It takes {', '.join(map(str, specs)) or 'no inputs'}")
    return specs + tuple(spec for spec in signature.defaulted if spec.name in feeds)


def to_array(spec: TensorSpec, feed: Any) -> Array:
    """A contiguous, aligned array of the input's element type. It is `feed` itself where that will do."""
    assert spec.dtype is not None
    if spec.containers:
        return box(_contents(spec, feed))
    if type(feed) is not np.ndarray or feed.dtype != spec.dtype or not _holds_its_type(feed):
        feed = _convert(spec.name, feed, spec.dtype)
    flags = feed.flags
    if not (flags.c_contiguous and flags.aligned):
        require_memory(feed.nbytes)
        feed = feed.copy()
    array: Array = feed
    return array


def _holds_its_type(array: Array) -> bool:
    """An array for strings can hold any objects."""
    if not array.dtype.hasobject:
        return True
    require_memory(array.nbytes)
    return holds_only_strings(array)


def holds_only_strings(array: Array) -> bool:
    return all(map(isinstance, array.flat, _STR))


def _contents(spec: TensorSpec, feed: Any) -> object:
    """What the box of a sequence, an optional or a map holds for a feed."""
    inner = replace(spec, containers=spec.containers[1:])
    match spec.containers:
        case ("optional", *_) if feed is None:
            return None
        case ("optional",):
            return [to_array(inner, feed)]
        case ("optional", *_):
            return _contents(inner, feed)
        case ("sequence", *nested) if isinstance(feed, list | tuple):
            return [(_contents if nested else to_array)(inner, item) for item in feed]
        case ("map",) if isinstance(feed, Mapping):
            values = to_array(inner, list(feed.values()))
            if values.ndim == 1:
                return dict(zip(feed, values.tolist()))
    wanted = "a dict of single values" if spec.containers[0] == "map" else "a list"
    raise InputError(f"the input {spec.name!r} is a {spec.containers[0]}, so it must be {wanted}")


def from_box(spec: TensorSpec, boxed: Array) -> Any:
    """A sequence, an optional or a map as the caller gets it, sharing no memory with anything."""
    contents = boxed.item()
    if spec.containers == ("sequence", "map"):  # A classifier has one for each row. They hold only numbers.
        return [*map(dict.copy, contents)]
    if contents is None or "map" in spec.containers:
        return copy.deepcopy(contents)
    items = [item.copy() for item in contents]
    return items if "sequence" in spec.containers else items[0]


def check_shape(spec: TensorSpec, shape: tuple[int, ...]) -> None:
    if spec.shape is None or spec.containers:
        return
    if len(shape) != len(spec.shape):
        problem = f"rank {len(shape)} where the model takes rank {len(spec.shape)}"
    else:
        wrong = (
            axis for axis, size in enumerate(spec.shape) if isinstance(size, int) and size != shape[axis]
        )
        if (axis := next(wrong, None)) is None:
            return
        problem = f"size {shape[axis]} on axis {axis} where the model takes {spec.shape[axis]}"
    raise InputError(f"the input {spec.name!r} has {problem}: it is {show(shape)}, and must be {spec}")


def _convert(name: str, feed: Any, dtype: DType) -> Array:
    try:
        array = np.asarray(feed, STRING if dtype == STRING else None)
    except (ValueError, TypeError) as error:
        raise InputError(f"the input {name!r} is not an array: {error}") from None
    require_memory(array.size * dtype.itemsize)
    if dtype == STRING and _holds_its_type(array):
        return array
    # Python's numbers have no element type of their own, so `[1, 2]` will do for floats.
    untyped = isinstance(feed, list | tuple | int)
    if untyped and array.size == 0:
        return array.astype(dtype)
    if is_float(dtype) and (is_float(array.dtype) or (untyped and is_integer(array.dtype))):
        with np.errstate(over="ignore", invalid="ignore"):
            converted = array.astype(dtype)
            fits = np.array_equal(np.isfinite(converted), np.isfinite(array.astype(FLOAT64, copy=False)))
    elif is_integer(dtype) and is_integer(array.dtype):
        low, high = extremes(dtype)
        converted = array.astype(dtype)
        fits = array.size == 0 or (low <= int(array.min()) and int(array.max()) <= high)
    elif array.dtype == dtype == BOOL:
        return array
    else:
        found = "other objects" if array.dtype == STRING else array.dtype.name
        raise InputError(f"the input {name!r} must hold {dtype_name(dtype)}, but holds {found}")
    if not fits:
        raise InputError(f"the input {name!r} has values that do not fit in {dtype_name(dtype)}")
    return converted
