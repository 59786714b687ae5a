"""Makes up inputs that a model accepts, from what the compiler learns about it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from graphkiln import ops
from graphkiln.cli.sizes import satisfy
from graphkiln.errors import InputError, ModelError
from graphkiln.frontends.onnx import Imported, Source, import_model
from graphkiln.ir.condition import Condition, less_equal
from graphkiln.ir.module import Input, Module
from graphkiln.ir.shape_env import FeedsNeeded
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.size import Size, Symbol, evaluate, symbols_of
from graphkiln.ir.types import STRING, Array, extremes, is_float
from graphkiln.runtime.feeds import to_array

USUAL_LENGTH = 32
"""The length of an open axis other than the first. Image models divide by powers of two up to this."""
GUESSES = (USUAL_LENGTH, USUAL_LENGTH), (1, USUAL_LENGTH), (1, 256), (1, 1024)
"""Lengths for the axes in the middle, and for the last."""


def make_up(source: Source, specs: Sequence[TensorSpec]) -> dict[str, Array]:
    """The same arrays every time.

    Floats lie between 0 and 1, where logarithms and roots are defined. Integers that index a table are
    spread over it. Other integers are 1, which will do for a mask, a length or a divisor.
    """
    shapes = {spec.name: _usual_shape(spec) for spec in specs}
    try:
        imported = import_model(source, specs)
    except FeedsNeeded:
        return _first_accepted(source, specs)
    values = _accepted_sizes(imported, shapes)
    for name, shape in imported.shapes.items():
        if shape:  # Else the input is a scalar, or a container whose tensors keep their usual shape.
            shapes[name] = tuple(evaluate(size, lambda symbol: values[symbol.name]) for size in shape)
    limits: dict[str, int] = {}
    for name, length in _indexed_lengths(imported.module):
        if _speaks_of_inputs(length):
            limit = evaluate(length, lambda symbol: values[symbol.name])
            limits[name] = min(limit, limits.get(name, limit))
    return _arrays(specs, shapes, limits)


def _first_accepted(source: Source, specs: Sequence[TensorSpec]) -> dict[str, Array]:
    """The compiler can tell nothing of some models until it has seen inputs, so it is shown a few."""
    for lengths in GUESSES:
        feeds = _arrays(specs, {spec.name: _usual_shape(spec, *lengths) for spec in specs}, {})
        with suppress(InputError, ModelError):
            import_model(source, specs, [to_array(spec, feeds[spec.name]) for spec in specs])
            return feeds
    return _arrays(specs, {spec.name: _usual_shape(spec) for spec in specs}, {})


def _arrays(
    specs: Sequence[TensorSpec], shapes: Mapping[str, tuple[int, ...]], limits: Mapping[str, int]
) -> dict[str, Array]:
    generator = np.random.default_rng(0)
    return {spec.name: _contents(generator, spec, shapes[spec.name], limits.get(spec.name)) for spec in specs}


def _usual_shape(spec: TensorSpec, middle: int = USUAL_LENGTH, last: int = USUAL_LENGTH) -> tuple[int, ...]:
    if "map" in spec.containers:
        return (0,)
    if spec.shape is None:
        raise InputError(
            f"the rank of the input {spec.name!r} is open: give a file, or its shape with --input-dim"
        )
    lengths = [1, *[middle] * (len(spec.shape) - 2), last]
    return tuple(size if isinstance(size, int) else length for size, length in zip(spec.shape, lengths))


def _accepted_sizes(imported: Imported, usual: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """A value for each input symbol that is near its usual one, and passes the guards."""
    pairs = (pair for name, shape in imported.shapes.items() for pair in zip(shape, usual[name]))
    start = {size.name: length for size, length in pairs if isinstance(size, Symbol)}
    guards = [guard.condition for guard in imported.shape_env.guards]
    wishes = [wish for wish in dict.fromkeys(_wishes(imported.module)) if _speaks_of_inputs(wish.slack)]
    return satisfy(guards, satisfy(guards + wishes, start))


def _wishes(module: Module) -> Iterator[Condition]:
    """That no tensor is empty, and that every branch can run. A model need not allow all of that."""
    for instruction in module.walk():
        if isinstance(instruction.op, ops.Check):
            yield instruction.op.condition
        for result in instruction.results:
            yield from (less_equal(1, size) for size in result.shape if not isinstance(size, int))


def _speaks_of_inputs(size: Size) -> bool:
    return all(symbol.kind == "input" for symbol in symbols_of(size))


def _indexed_lengths(module: Module) -> Iterator[tuple[str, Size]]:
    """Each input that is used as an index, with the length of the axis that it indexes."""
    for instruction in module.instructions:
        if isinstance(instruction.op, ops.Gather | ops.Scatter):
            axes = zip(instruction.op.axes, instruction.args[0].shape)
            lengths = [length for axis, length in axes if axis is None]
            for index, length in zip(instruction.args[-len(lengths) :], lengths):
                while isinstance(index.op, ops.View | ops.Cast):
                    index = index.args[0]
                if isinstance(index.op, Input):
                    yield index.op.name, length


def _contents(
    generator: np.random.Generator, spec: TensorSpec, shape: tuple[int, ...], limit: int | None
) -> Array:
    assert spec.dtype is not None
    if math.prod(shape) >= 2**59:
        raise InputError(f"the input {spec} is too large to make up")
    if spec.dtype == STRING:
        return np.full(shape, "1", STRING)
    if is_float(spec.dtype):
        return generator.random(shape, np.float32).astype(spec.dtype, copy=False)
    if limit:
        return generator.integers(0, min(limit, int(extremes(spec.dtype)[1]) + 1), shape).astype(spec.dtype)
    return np.ones(shape, spec.dtype)
