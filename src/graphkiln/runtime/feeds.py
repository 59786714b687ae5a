"""Checks what a caller feeds, and turns it into arrays that generated code can read."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphkiln.errors import InputError
from graphkiln.importer import Signature, TensorSpec
from graphkiln.ir.types import (
    BOOL,
    FLOAT64,
    STRING,
    Array,
    DType,
    dtype_name,
    extremes,
    is_float,
    is_integer,
    show,
)


def fed_inputs(signature: Signature, feeds: Mapping[str, Any]) -> tuple[TensorSpec, ...]:
    """The inputs that this call feeds: all that are required, and then those whose default it replaces."""
    if not isinstance(feeds, Mapping):
        raise InputError(f"feeds must be a dict from input names to arrays, not {type(feeds).__name__}")
    specs = signature.inputs
    if len(feeds) != len(specs):
        specs += tuple(spec for spec in signature.defaulted if spec.name in feeds)
    if len(feeds) == len(specs) and all(spec.name in feeds for spec in specs):
        return specs
    known = {spec.name for spec in (*signature.inputs, *signature.defaulted)}
    problems = [f"the model has no input {name!r}" for name in feeds if name not in known]
    problems += [f"the input {spec.name!r} is not fed" for spec in signature.inputs if spec.name not in feeds]
    raise InputError(
        f"{'; '.join(problems)}. It takes {', '.join(map(str, signature.inputs)) or 'no inputs'}"
    )


def to_array(spec: TensorSpec, feed: Any) -> Array:
    """A contiguous, aligned array of the input's element type. It is `feed` itself where that will do."""
    assert spec.dtype is not None
    if type(feed) is not np.ndarray or feed.dtype != spec.dtype or spec.dtype == STRING:
        feed = _convert(spec.name, feed, spec.dtype)
    flags = feed.flags
    array: Array = feed if flags.c_contiguous and flags.aligned else feed.copy()
    return array


def check_shape(spec: TensorSpec, shape: tuple[int, ...]) -> None:
    if spec.shape is None:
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
        array = np.asarray(feed)
    except (ValueError, TypeError) as error:
        raise InputError(f"the input {name!r} is not an array: {error}") from None
    if dtype == STRING and array.dtype.kind in "UOT" and all(isinstance(item, str) for item in array.flat):
        return array.astype(STRING)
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
