"""Turns the columns of a table into a tensor for each row, and back."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphkiln.errors import InputError, UnsupportedError
from graphkiln.ir.types import FLOAT32, INT8, STRING, Array, is_float

Cells: TypeAlias = Array | list[Array]
"""A tensor for each row: stacked if all have one shape, and else in a list."""
Part: TypeAlias = tuple[Sequence[int], Any]
"""Some rows, and their results: a stack of tensors, or a list of dicts."""


LISTS = pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray, pa.ListViewArray


class BadRow(InputError):
    """Whoever knows where the table came from says which row this is."""

    def __init__(self, row: int, complaint: object) -> None:
        super().__init__(str(complaint))
        self.row = row


def from_arrow(table: Any, name: str) -> Cells:
    field, column = table.schema.field(name), table.column(name)
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    storage = getattr(column, "storage", column)
    if pa.types.is_struct(storage.type) and {part.name for part in storage.type} == {"data", "shape"}:
        if "permutation" in f"{field.type} {field.metadata}":
            raise UnsupportedError(f"the column {name!r} holds permuted tensors of varying shape")
        data, shapes = (_cells(name, pc.struct_field(storage, part)) for part in ("data", "shape"))
        return [_shaped(name, row, x, shape) for row, (x, shape) in enumerate(zip(data, shapes))]
    cells = _cells(name, storage)
    if isinstance(column.type, pa.FixedShapeTensorType):
        return np.asarray(column.to_numpy_ndarray())
    shape = _ray_shape(field)
    return cells if shape is None else np.reshape(cells, (len(cells), *shape))


def _ray_shape(field: Any) -> Sequence[int] | None:
    """Ray's tensors are flat lists. Until Ray is imported, their type shows only in the field's metadata."""
    metadata = field.metadata or {}
    if getattr(field.type, "extension_name", "").startswith("ray.data.arrow_tensor"):
        return tuple(field.type.shape)
    if metadata.get(b"ARROW:extension:name", b"").startswith(b"ray.data.arrow_tensor"):
        text = metadata[b"ARROW:extension:metadata"]
        return (
            json.loads(text) if text.startswith(b"[") else None
        )  # An old one is a pickle, and stays unread.
    return None


def _shaped(name: str, row: int, data: Array, shape: Array) -> Array:
    try:
        return data.reshape(shape)
    except (ValueError, TypeError) as error:
        raise BadRow(row, f"the column {name!r} holds a damaged tensor: {error}") from None


def _cells(name: str, column: Any) -> Cells:
    stack = _stacked(column)
    if not isinstance(stack, str):
        return stack
    cells = []
    for row in range(len(column)):
        if isinstance(cell := _stacked(column.slice(row, 1)), str):
            raise BadRow(row, f"the column {name!r} holds {cell}")
        cells.append(cell[0, ...])
    return cells


def _stacked(values: Any) -> Array | str:
    """Nested lists as one array, or else what prevents that."""
    shape = [len(values)]
    while not values.null_count and isinstance(values, LISTS):
        lengths = pc.unique(pc.list_value_length(values)).to_pylist()
        if len(lengths) > 1:
            return "lists of different lengths"
        shape, values = [*shape, *(lengths or [0])], values.flatten()
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if values.null_count:
        return "a null"
    values = values.cast(pa.float64()) if pa.types.is_decimal(values.type) else values
    return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(shape)


def from_numpy(table: Mapping[str, Any], name: str) -> Cells:
    """Ray gives rows of different shapes, and nested lists, as arrays of objects."""
    column = table[name]
    if isinstance(column, np.ndarray) and column.dtype != STRING:
        return column
    cells = []
    for row, cell in enumerate(column):
        try:
            cells.append(np.asarray(_unnested(cell)))
        except ValueError:
            raise BadRow(row, f"the column {name!r} holds lists of different lengths") from None
        if cells[-1].dtype == STRING and any(item is None for item in cells[-1].flat):
            raise BadRow(row, f"the column {name!r} holds a null")
    return cells


def _unnested(cell: Any) -> Any:
    return (
        [_unnested(item) for item in cell] if isinstance(cell, np.ndarray) and cell.dtype == STRING else cell
    )


def to_arrow(name: str, parts: Sequence[Part]) -> Any:
    """Tensors become plain nested lists. Every reader of Parquet knows those, and any shape fits them."""
    chunks = [_nested(x) if isinstance(x, np.ndarray) else _maps(x) for _, x in parts]
    for (rows, _), chunk in zip(parts, chunks):
        if chunk.type != chunks[0].type:
            raise BadRow(rows[0], f"{name!r} is {chunk.type} here, but {chunks[0].type} in other rows")
    return pa.concat_arrays(chunks).take(_order(parts)) if parts else pa.array([])


def _nested(stack: Array) -> Any:
    if stack.dtype.type.__module__ == "ml_dtypes":
        stack = stack.astype(FLOAT32 if is_float(stack.dtype) else INT8)
    values = pa.array(stack.reshape(-1), pa.string() if stack.dtype == STRING else None)
    for axis in range(stack.ndim - 1, 0, -1):
        offsets = np.arange(np.prod(stack.shape[:axis]) + 1) * stack.shape[axis]
        values = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)
    return values


def _maps(maps: Sequence[Mapping[object, object]]) -> Any:
    offsets = np.cumsum([0, *map(len, maps)], dtype=np.int32)
    keys, items = [key for each in maps for key in each], [item for each in maps for item in each.values()]
    return pa.MapArray.from_arrays(offsets, keys, items)


def to_numpy(parts: Sequence[Part]) -> Array:
    stacks = [x for _, x in parts]
    if all(isinstance(x, np.ndarray) for x in stacks) and len({x.shape[1:] for x in stacks}) == 1:
        column = np.concatenate(stacks)
    else:
        column = np.fromiter((cell for x in stacks for cell in x), object)
    return column[_order(parts)]


def _order(parts: Sequence[Part]) -> Array:
    return np.argsort([row for rows, _ in parts for row in rows])
