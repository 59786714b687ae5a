"""Gathers the rows of a table into calls of a model."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from graphkiln.batch import columns
from graphkiln.batch.columns import BadRow, Cells, Part
from graphkiln.errors import InputError, UnsupportedError
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.types import STRING, Array, is_float, show
from graphkiln.runtime.model import Model, compile, dispatcher_of
from graphkiln.runtime.program import OnnxSource, Program

Table = TypeVar("Table")

BATCH_SIZE = 32
LABELS_SHOWN = 3


class Predictor:
    """Call it with a table, to get that table with a column for each output of the model.

    A table is a `pyarrow.Table` or a dict of NumPy arrays, as Ray Data's `map_batches` gives them. `feed`
    names the column, or the columns, for an input that has none of its own name. `fetch` lists the outputs
    to keep, and may give their columns other names. In a Ray worker, it uses the CPUs that Ray gave it.
    """

    def __init__(
        self,
        model: OnnxSource | Program | Model,
        *,
        feed: Mapping[str, str | Sequence[str]] | None = None,
        fetch: Mapping[str, str] | Sequence[str] | None = None,
        batch_size: int = BATCH_SIZE,
        precision: str = "fp32",
        target: str = "cpu",
    ) -> None:
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise InputError(f"batch_size must be a positive whole number, not {batch_size!r}")
        if not isinstance(feed, Mapping | None) or isinstance(fetch, str):
            raise InputError("'feed' must be a dict from inputs to columns, and 'fetch' a list or a dict")
        if not isinstance(model, Model):
            model = compile(model, target=target, threads=_granted_cpus(), precision=precision)
        elif (precision, target) != ("fp32", "cpu"):
            raise InputError("a compiled model keeps its own precision and target")
        self.model, self._batch_size = model, batch_size

        self._specs = {spec.name: spec for spec in (*model.inputs, *dispatcher_of(model).signature.defaulted)}
        required = {spec.name: spec.name for spec in model.inputs if "optional" not in spec.containers}
        self._feed = {
            name: [given] if isinstance(given, str) else list(given)
            for name, given in {**required, **(feed or {})}.items()
        }
        outputs = {spec.name: spec for spec in model.outputs}
        self._fetch = dict(fetch) if isinstance(fetch, Mapping) else {name: name for name in fetch or outputs}
        _check_names("input", self._feed, self._specs, [(), ("optional",)])
        _check_names("output", self._fetch, outputs, [(), ("sequence", "map")])
        if not self._feed or not all(self._feed.values()):
            raise InputError("every input needs a column, and the model needs an input")
        self._fixed = _fixed_rows([self._specs[name] for name in self._feed])

    def __call__(self, table: Table) -> Table:
        result: Table = self._apply(table, "this batch", 0)
        return result

    def _apply(self, table: Any, whole: str, first: int) -> Any:
        is_arrow = isinstance(table, pa.Table | pa.RecordBatch)
        if not is_arrow and not isinstance(table, Mapping):
            raise InputError(f"a batch must be a pyarrow.Table or a dict, not {type(table).__name__}")
        self._check_columns(table.column_names if is_arrow else list(table))
        read = columns.from_arrow if is_arrow else columns.from_numpy
        try:
            parts = self._predict(
                {name: [read(table, c) for c in given] for name, given in self._feed.items()}
            )
            if not is_arrow:
                return {
                    **table,
                    **{column: columns.to_numpy(parts[name]) for name, column in self._fetch.items()},
                }
            for name, column in self._fetch.items():
                table = table.append_column(column, columns.to_arrow(name, parts[name]))
            return table
        except BadRow as error:
            raise InputError(
                f"row {first + error.row} of {whole}{_labels(table, error.row)}: {error}"
            ) from None

    def _check_columns(self, present: list[str]) -> None:
        for name, given in self._feed.items():
            for column in given:
                if (count := present.count(column)) != 1:
                    raise InputError(
                        f"{count or 'no'} columns are named {column!r}, for the input {self._specs[name]}. "
                        f"Say which of {present} to feed to it"
                    )
        for name, column in self._fetch.items():
            if [*present, *self._fetch.values()].count(column) > 1:
                raise InputError(
                    f"the output {name!r} would make a second column {column!r}. Fetch it under another name"
                )

    def _predict(self, sources: Mapping[str, list[Cells]]) -> dict[str, list[Part]]:
        """Only rows of the same shapes share a call. Padding would need to know what the model ignores."""
        everything = [cells for each in sources.values() for cells in each]
        if len(set(map(len, everything))) > 1:
            raise InputError("the columns have different numbers of rows")
        ragged = [cells for cells in everything if isinstance(cells, list)]
        alike: dict[object, list[int]] = {}
        for row in range(len(everything[0])):
            alike.setdefault(tuple([cells[row].shape for cells in ragged]), []).append(row)
        parts: dict[str, list[Part]] = {name: [] for name in self._fetch}
        for group in alike.values():
            for rows, results in self._calls(sources, group, self._fixed or self._batch_size):
                for name, result in results.items():
                    parts[name].append((rows, result))
        return parts

    def _calls(
        self, sources: Mapping[str, list[Cells]], group: list[int], size: int
    ) -> Iterator[tuple[list[int], dict[str, Any]]]:
        """Rows that cannot be run together are run singly. That also finds the one that is to blame."""
        for start in range(0, len(group), size):
            rows = group[start : start + size]
            try:
                results = self._call(sources, rows)
            except InputError as error:
                if len(rows) == 1:
                    raise BadRow(rows[0], error) from None
                results = None
            yield from self._calls(sources, rows, 1) if results is None else [(rows, results)]

    def _call(self, sources: Mapping[str, list[Cells]], rows: list[int]) -> dict[str, Any] | None:
        """Each output, with an entry for each row. None if several rows could not be told apart."""
        feeds, stacked, count = {}, [], len(rows)
        for name, each in sources.items():
            spec, stack = self._specs[name], _gather(self._specs[name], each, rows)
            if spec.shape is None or stack.ndim == len(spec.shape):
                stacked.append(name)
                feeds[name] = stack
            elif count == 1:
                feeds[name] = stack[0, ...]  # The cell is the whole input, which has no axis for rows.
            else:
                return None
        size = max(self._fixed if stacked else 0, count)
        if size > count:
            feeds |= {name: feeds[name][np.arange(size).clip(max=count - 1)] for name in stacked}

        # The compiler knows which outputs begin with the axis of the rows. Equal lengths might be chance.
        variant = dispatcher_of(self.model).bind(feeds)[0]
        firsts = [variant.artifact.shapes[name] for name in stacked]
        axes = {str(shape[0]) for shape in firsts if shape} | ({"1"} if size == 1 else set())
        by_row = {
            spec.name
            for spec in variant.outputs
            if spec.containers or (spec.shape and str(spec.shape[0]) in axes)
        }
        if not by_row.issuperset(self._fetch) and count > 1:
            return None
        if not by_row.issuperset(self._fetch) and size > 1:
            raise InputError(
                f"the model takes {size} rows at once, but not every output has an entry for each"
            )
        results = self.model.run(feeds, list(self._fetch))
        if any(isinstance(x, list) and len(x) != size for x in results.values()):
            raise InputError("the model does not give one map for each row")
        return {name: x[:count] if name in by_row else x[np.newaxis] for name, x in results.items()}


def _check_names(
    role: str, names: Mapping[str, object], specs: Mapping[str, TensorSpec], containers: Sequence[object]
) -> None:
    for name in names:
        if name not in specs:
            raise InputError(f"the model has no {role} {name!r}; it has {list(specs)}")
        if specs[name].containers not in containers:
            raise UnsupportedError(f"no column can stand for the {role} {specs[name]}")


def _fixed_rows(specs: Sequence[TensorSpec]) -> int:
    """The number of rows that every call must have, or 0."""
    first, *others = {spec.shape[0] if spec.shape else None for spec in specs}
    return first if isinstance(first, int) and not others else 0


def _granted_cpus() -> int | None:
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized() or ray.get_runtime_context().worker.mode != ray.WORKER_MODE:
        return None
    return max(int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)), 1)


def _gather(spec: TensorSpec, sources: Sequence[Cells], rows: list[int]) -> Array:
    """These rows' cells as one stack. Several columns are laid end to end within each row."""
    stacks = [
        _convert(spec, np.stack([cells[row] for row in rows]) if isinstance(cells, list) else cells[rows])
        for cells in sources
    ]
    stack = np.hstack([x.reshape(len(rows), -1) for x in stacks]) if stacks[1:] else stacks[0]
    if spec.shape is None:
        return stack
    fixed = [size for size in spec.shape[1:] if isinstance(size, int)]
    is_flat = stack.ndim < min(len(spec.shape), 3) and len(fixed) == len(spec.shape) - 1
    if is_flat and stack.size == len(rows) * math.prod(fixed):
        return stack.reshape(len(rows), *fixed)
    if stack.ndim - len(spec.shape) not in (0, 1):
        raise InputError(f"a cell of the shape {show(stack.shape[1:])} does not fit the input {spec}")
    return stack


def _convert(spec: TensorSpec, stack: Array) -> Array:
    """A table keeps a number in whatever type holds it. What cannot be converted, the model will refuse."""
    assert spec.dtype is not None
    if spec.dtype == STRING or stack.dtype.kind not in "biuf" or stack.dtype.kind == spec.dtype.kind:
        return stack
    if is_float(spec.dtype):
        return stack.astype(np.float64)
    with np.errstate(invalid="ignore"):
        converted = stack.astype(spec.dtype)
    return converted if (converted == stack).all() else stack


def _labels(table: Any, row: int) -> str:
    """The first few plain values of a row, by which its owner may know it."""
    if isinstance(table, Mapping):
        cells = {name: column[row] for name, column in table.items()}
    else:
        plain = (pair for pair in zip(table.schema, table.columns) if not pa.types.is_nested(pair[0].type))
        cells = {field.name: column[row].as_py() for field, column in plain}
    shown = [f"{name}={cell!s:.40}" for name, cell in cells.items() if isinstance(cell, str | Integral)]
    return f" ({', '.join(shown[:LABELS_SHOWN])})" if shown else ""
