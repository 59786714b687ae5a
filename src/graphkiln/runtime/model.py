"""A compiled model."""

from __future__ import annotations

import itertools
import os
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from graphkiln.errors import InputError, needs_memory
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.types import STRING, UINT64, Array, dtype_name, show
from graphkiln.runtime import saved
from graphkiln.runtime.feeds import check_shape, fed_inputs, layout_of, to_array
from graphkiln.runtime.options import Options
from graphkiln.runtime.supply import Supply
from graphkiln.runtime.variant import Variant
from graphkiln.storage.files import ModelFiles
from graphkiln.system.forks import new_lock

if TYPE_CHECKING:
    from graphkiln.runtime.program import OnnxSource, Program

MOST_VARIANTS = 16
"""A model keeps this many variants, and drops the one that it has not needed for longest."""

REMEMBERED_LAYOUTS = 256


@dataclass(frozen=True)
class Stats:
    compilations: int
    native_steps: int
    host_steps: int
    arena_bytes: int


class _Route(NamedTuple):
    """What one call found out, for later calls whose feeds have the same layout."""

    variant: Variant
    sizes: dict[str, int]
    ready: list[str] | None
    """The names of the inputs in order, if such feeds can be used just as they are."""


class Model:
    """What `compile` and `load` return. Any number of threads may call `run` at once."""

    def __init__(self, files: ModelFiles, options: Options, compiled: saved.Compiled | None = None) -> None:
        self._files, self._options = files, options
        self._runs = itertools.count()
        self._lock = new_lock()
        self._compilations = 0
        self._variants: list[Variant] = []  # The one that was needed last comes first.
        self._routes: dict[object, _Route] = {}
        with self._lock, needs_memory("compiling the model"):
            self._supply = Supply(files, options)
            self._signature = compiled.signature if compiled else self._supply.signature()
            self._output_names = [spec.name for spec in self._signature.outputs]
            if compiled:
                for blueprint in reversed(compiled.blueprints):
                    self._adopt(Variant(blueprint, options.thread_count))
            elif variant := self._supply.general_variant(self._signature.inputs):
                self._adopt(variant)

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle holds the source, so that it works on any machine. There the cache may have the code."""
        self._files.check_unchanged()
        return Model, (self._files, replace(self._options, progress=None))

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._signature.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._variants[0].outputs if self._variants else self._signature.outputs

    @property
    def stats(self) -> Stats:
        if not self._variants:
            return Stats(0, 0, 0, 0)
        latest = self._variants[0].executable
        return Stats(self._compilations, latest.native_steps, latest.host_steps, latest.arena_bytes)

    def run(
        self,
        feeds: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        into: Mapping[str, Array] | None = None,
    ) -> dict[str, Any]:
        """Run the model, and return its outputs by name, in its own order.

        A sequence is a list of arrays and an empty optional is None, among feeds and outputs alike.
        `outputs` names those to return. `into` gives arrays that some of them are written to.
        """
        try:
            variant, arrays, sizes = self._prepare(feeds)
            if outputs is not None or into is not None:
                return self._run_selected(variant, arrays, sizes, outputs, {} if into is None else into)
            results = variant.run(arrays, sizes, [None] * len(self._output_names))
        except MemoryError as error:
            raise InputError(f"this call needs more memory than there is. {error}") from None
        return dict(zip(self._output_names, results))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `load`, with the model's source and the variants that it has compiled."""
        compiled = saved.Compiled(self._signature, [variant.blueprint for variant in self._variants])
        with new_lock(), needs_memory("saving the model"):
            saved.write(path, self._files, self._options, compiled)

    def _prepare(self, feeds: Mapping[str, Any]) -> tuple[Variant, list[Array], dict[str, int]]:
        """The variant that serves these feeds, its inputs, and the value of each of its input symbols."""
        convert = to_array
        if self._options.target == "gpu":
            from graphkiln.runtime import gpu

            feeds, convert = gpu.borrow_feeds(feeds), gpu.to_array
        layout = layout_of(feeds)
        route = self._routes.get(layout)
        if route is None or route.ready is None:
            arrays = [convert(spec, feeds.get(spec.name)) for spec in fed_inputs(self._signature, feeds)]
        else:
            arrays = [feeds[name] for name in route.ready]
        if route is None or not route.variant.accepts_contents(arrays, route.sizes):
            route = self._find_route(feeds, arrays, layout)
        variant, sizes, _ = route
        if variant.is_random:
            seed = self._options.seed  # One that was drawn only once would be the same in every forked child.
            seed = secrets.randbits(64) if seed is None else int(seed) % 2**64
            arrays.append(np.array([seed, next(self._runs)], UINT64))
        return variant, arrays, sizes

    def _repeater(self, feeds: Mapping[str, Array]) -> Callable[[], list[Any]]:
        """A function that runs the model on whatever these arrays hold by then. It checks them only now."""
        variant, arrays, sizes = self._prepare(feeds)
        if variant.blueprint.probes or {*map(id, arrays)} != {*map(id, feeds.values())}:
            return lambda: list(self.run(feeds).values())
        return partial(variant.run, arrays, sizes, [None] * len(self._output_names))

    def _find_route(self, feeds: Mapping[str, Any], arrays: Sequence[Array], layout: object) -> _Route:
        specs = fed_inputs(self._signature, feeds)
        names = [spec.name for spec in specs]
        is_ready = all(x is feeds.get(name) and x.dtype != STRING for name, x in zip(names, arrays))
        with self._lock:
            route = _Route(*self._select(specs, arrays), names if is_ready else None)
            if len(self._routes) >= REMEMBERED_LAYOUTS:
                self._routes.clear()
            if layout is not None:
                self._routes[layout] = route
        return route

    def _select(self, specs: Sequence[TensorSpec], arrays: Sequence[Array]) -> tuple[Variant, dict[str, int]]:
        for spec, array in zip(specs, arrays):
            check_shape(spec, array.shape)
        for variant in self._variants:
            sizes = variant.bind(specs, arrays)
            if sizes is not None and variant.accepts_contents(arrays, sizes):
                self._variants = [variant, *(other for other in self._variants if other is not variant)]
                return variant, sizes
        self._adopt(variant := self._supply.variant_for(specs, arrays))
        sizes = variant.bind(specs, arrays)
        assert sizes is not None, "a variant refuses the feeds that it was compiled for"
        return variant, sizes

    def _adopt(self, variant: Variant) -> None:
        self._compilations += 1
        self._variants = [variant, *self._variants[: MOST_VARIANTS - 1]]
        self._routes.clear()

    def _run_selected(
        self,
        variant: Variant,
        arrays: list[Array],
        sizes: dict[str, int],
        outputs: Sequence[str] | None,
        into: Mapping[str, Array],
    ) -> dict[str, Array]:
        if (
            isinstance(outputs, str)
            or not isinstance(outputs, Iterable | None)
            or not isinstance(into, Mapping)
        ):
            raise InputError("'outputs' must be a list of names, and 'into' a dict from names to arrays")
        wanted = self._output_names if outputs is None else list(outputs)
        for name in (*wanted, *into):
            if name not in self._output_names:
                raise InputError(f"the model has no output {name!r}; it has {self._output_names}")
        direct = {}
        for name, array in into.items():
            if variant.outputs[self._output_names.index(name)].containers:
                raise InputError(f"the output {name!r} is not a plain tensor, so it cannot go into an array")
            if not isinstance(array, np.ndarray) or not array.flags.writeable:
                raise InputError(f"the output {name!r} can only go into a writable NumPy array")
            on_host = (feed for feed in arrays if isinstance(feed, np.ndarray))
            others = [*on_host, *(other for key, other in into.items() if key != name)]
            if array.flags.carray and not any(np.may_share_memory(array, other) for other in others):
                direct[name] = array
        offered = [direct.pop(name, None) for name in self._output_names]
        results = dict(zip(self._output_names, variant.run(arrays, sizes, offered)))
        for name, array in into.items():
            result = results[name]
            if (result.dtype, result.shape) != (array.dtype, array.shape):
                raise InputError(
                    f"the output {name!r} is {dtype_name(result.dtype)}{show(result.shape)}, "
                    f"so it cannot go into an array of {dtype_name(array.dtype)}{show(array.shape)}"
                )
        for name, array in into.items():
            if results[name] is not array:
                array[...] = results[name]
        return {name: into.get(name, result) for name, result in results.items() if name in wanted}


def compile(
    source: OnnxSource | Program,
    *,
    target: str = "cpu",
    threads: int | None = None,
    precision: str = "fp32",
    dims: Mapping[str, int] | None = None,
    seed: int | None = None,
    arch: str | None = None,
    tune: bool = False,
) -> Model:
    """Compile a model, given as a path, bytes, a `ModelProto` or a `Program`, for every input shape.

    `threads` defaults to the cores that this process may use. `dims` fixes named sizes, and `seed` makes
    the random operators repeatable. For a GPU, `arch` compiles for a card that need not be there, and `tune`
    times each kernel's tiles when it first runs.
    """
    options = Options(target, threads, precision, {} if dims is None else dims, seed, arch, tune)
    with new_lock(), needs_memory("reading the model"):
        files = _files_of(source)
    return Model(files, options)


def _files_of(source: OnnxSource | Program) -> ModelFiles:
    if not isinstance(source, str | os.PathLike | bytes):
        from graphkiln.runtime.program import Program

        if isinstance(source, Program):
            return source._files
    return ModelFiles.open(source)


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Model:
    """Open a file that `Model.save` wrote. It holds native code, so trust it as you would a program.

    If that code is for another processor or from another release, this warns, and compiles the model again.
    """
    with new_lock(), needs_memory("loading the model"):
        files, options, compiled = saved.read(path, threads)
    return Model(files, options, compiled)
