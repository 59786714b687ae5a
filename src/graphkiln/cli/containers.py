"""The command deals in tensors. These functions carry them into and out of sequences, optionals and maps."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.types import FLOAT32, STRING, Array

NOTHING = np.empty(0, FLOAT32)


def as_feed(spec: TensorSpec, tensors: Sequence[Array]) -> Any:
    """What `Model.run` takes for an input, given the tensors for it. A map cannot be given, and is empty."""
    if "map" in spec.containers:
        return [{}] if "sequence" in spec.containers else {}
    if "sequence" in spec.containers:
        return list(tensors)
    if len(tensors) > 1:
        raise InputError(f"the input {spec.name!r} is given twice")
    return tensors[0]


def as_tensors(outputs: Mapping[str, Any]) -> dict[str, Array]:
    """A sequence becomes `NAME.0`, `NAME.1` and so on, and a map `NAME.keys` and `NAME.values`.

    A classifier's maps have the same keys, so they share `NAME.keys` and get a row each of `NAME.values`.
    """
    tensors = {}
    for name, output in outputs.items():
        match output:
            case np.ndarray():
                tensors[name] = output
            case dict():
                tensors |= {f"{name}.keys": _array([*output]), f"{name}.values": _array([*output.values()])}
            case [dict() as first, *_] if all([*row] == [*first] for row in output):
                rows = [[*row.values()] for row in output]
                tensors |= {f"{name}.keys": _array([*first]), f"{name}.values": _array(rows)}
            case [_, *_]:
                tensors |= as_tensors({f"{name}.{position}": item for position, item in enumerate(output)})
            case _:
                tensors[name] = NOTHING
    return tensors


def _array(items: list[Any]) -> Array:
    array = np.array(items)
    return array.astype(STRING) if array.dtype.kind == "U" else array
