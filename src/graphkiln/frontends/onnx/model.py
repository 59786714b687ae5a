"""Imports a whole model, as one variant: a module, and the guards under which it is right."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from graphkiln.errors import InputError, ModelError
from graphkiln.frontends.onnx.graph import GraphImporter
from graphkiln.frontends.onnx.requirements import require_stated
from graphkiln.frontends.onnx.source import Source
from graphkiln.ir.condition import equal
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Module, Value
from graphkiln.ir.shape_env import Example, FeedsNeeded, ShapeEnv, SizeConflict
from graphkiln.ir.signature import TensorSpec, sizes_of
from graphkiln.ir.size import Shape, Size, Symbol
from graphkiln.ir.types import UINT64, Array, BoxType, TensorType, shape_problem
from graphkiln.ops import Builder
from graphkiln.ops.recorder import Context
from graphkiln.ops.sequences import Ranks


@immutable
class Imported:
    module: Module
    shape_env: ShapeEnv
    shapes: Mapping[str, Shape]
    """The inputs of the module, each with a symbol of its own for every axis whose length may vary."""

    @property
    def is_random(self) -> bool:
        """Whether the module has one more input, for the entropy that `Node.entropy` describes."""
        return len(self.module.inputs) > len(self.shapes)


def import_model(
    source: Source,
    inputs: Sequence[TensorSpec],
    feeds: Sequence[Array] | None = None,
    broadcasts_at_run_time: bool = False,
) -> Imported:
    """Import for the inputs in general, or for calls like the one with these feeds.

    Without feeds this raises `FeedsNeeded` if there is no sensible general case.
    """
    shapes, namesakes = _name_sizes(inputs, feeds)
    shape_env = ShapeEnv(
        None if feeds is None else Example(feeds, sizes_of(shapes, feeds)), broadcasts_at_run_time
    )
    for symbol, namesake in namesakes:
        # Sizes of one name are meant to be equal, but files get that wrong, so it is only assumed.
        if not broadcasts_at_run_time and shape_env.possible(equal(symbol, namesake)):
            shape_env.assume(equal(symbol, namesake))
    b = Builder(Context(shape_env))
    values = {spec.name: _add_input(b, spec, shapes[spec.name]) for spec in inputs}

    @cache
    def entropy() -> Value:
        return b.input("entropy", TensorType(UINT64, (2,)))

    try:
        require_stated(b, source.proto, values)
        outputs = GraphImporter(source, entropy).record(b, values)
    except SizeConflict:
        if shape_env.guessed:
            raise FeedsNeeded from None
        raise
    for value_guard in shape_env.value_guards:
        for each in *value_guard.entry, value_guard:
            b.refresh(each.module)
    shape_env.example = None  # A variant must not keep a caller's arrays alive.
    return Imported(b.finish(outputs), shape_env, shapes)


def _add_input(b: Builder, spec: TensorSpec, shape: Shape) -> Value:
    assert spec.dtype is not None
    if problem := shape_problem(shape):
        raise (InputError if spec.shape is None else ModelError)(f"the input {spec.name!r}: {problem}")
    if not spec.containers:
        return b.input(spec.name, TensorType(spec.dtype, shape))
    type_ = BoxType(containers=spec.containers, element=spec.dtype)
    boxed = b.input(spec.name, type_)
    if "map" not in spec.containers:
        # Files rarely declare the ranks within a sequence, or declare them wrongly, so the feed decides.
        ranks = np.flatnonzero(b.known(b.emit(Ranks(), boxed)))
        boxed.type = type_.admitting(*([None] * rank for rank in ranks))
    return boxed


def _name_sizes(
    inputs: Sequence[TensorSpec], feeds: Sequence[Array] | None
) -> tuple[dict[str, Shape], list[tuple[Symbol, Symbol]]]:
    """The shape of each input, and the pairs of symbols to which the file gives one name."""
    symbols: dict[str, Symbol] = {}
    shapes: dict[str, Shape] = {}
    namesakes = []
    for position, spec in enumerate(inputs):
        if spec.containers:
            shapes[spec.name] = ()
            continue
        if spec.shape is None and feeds is None:
            raise FeedsNeeded
        declared = spec.shape if feeds is None or spec.shape is not None else (None,) * feeds[position].ndim
        shape: list[Size] = []
        for axis, size in enumerate(declared or ()):
            if isinstance(size, int):
                shape.append(size)
                continue
            meant = size if size and size[0].isalnum() else None  # Not `?` or `-1`, and no data symbol.
            name = meant if meant and meant not in symbols else f"{spec.name}.{axis}".lstrip("$")
            while name in symbols:
                name += "'"
            shape.append(symbols.setdefault(name, Symbol(name)))
            if meant and name != meant:
                namesakes.append((symbols[name], symbols[meant]))
        shapes[spec.name] = tuple(shape)
    return shapes, namesakes
