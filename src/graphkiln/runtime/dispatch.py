"""Binds the feeds of a call to a variant. This is all of a `Model` that the rest of the package may use."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graphkiln.errors import needs_memory
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.types import STRING, UINT64, Array
from graphkiln.runtime.artifact import Variant
from graphkiln.runtime.feeds import check_shape, fed_inputs, holds_only_strings, layout_of, to_array
from graphkiln.runtime.options import Options
from graphkiln.runtime.saved import SavedVariants
from graphkiln.runtime.variants import Variants
from graphkiln.storage.files import ModelFiles
from graphkiln.system.forks import new_lock
from graphkiln.targets import open_backend

REMEMBERED_LAYOUTS = 256

BoundCall = tuple[Variant, list[Array], dict[str, int]]
"""The variant that serves a call, its inputs, and the value of each of its input symbols."""


class _Route(NamedTuple):
    """What one call found out, for later calls whose feeds have the same layout."""

    variant: Variant
    sizes: dict[str, int]
    names: list[str]
    """Of the inputs, in order."""
    to_convert: list[tuple[int, TensorSpec]]
    """Such feeds cannot be used just as they are."""
    texts: list[tuple[int, TensorSpec]]
    """These can, if their objects are all strings."""
    may_speculate: bool
    """Whether a run can be given up midway, and leave no trace."""


class Dispatcher:
    """Any number of threads may use it at once."""

    def __init__(self, files: ModelFiles, options: Options, saved: SavedVariants | None = None) -> None:
        self.files, self.options = files, options
        self._runs = itertools.count()
        self._routes: dict[object, _Route] = {}
        lock = new_lock()
        with lock, needs_memory("compiling the model"):
            self.backend = open_backend(options)
            self.variants = Variants(files, options, self.backend, lock)
            if saved is None:
                self.signature = self.variants.start()
            else:
                self.signature = saved.signature
                for artifact in saved.artifacts:
                    self.variants.add(Variant(artifact, self.backend))

    def bind(self, feeds: Mapping[str, Any], speculating: bool = False) -> BoundCall:
        """Check and convert the feeds. This compiles a variant if none serves them.

        A speculating caller gets the variant that last served such feeds, whatever they hold. Its run raises
        an `InputError` where a value guard would have failed, and the caller must then bind again.
        """
        feeds = self.backend.borrow_feeds(feeds)
        layout = layout_of(feeds)
        route = self._routes.get(layout)
        if route is None:
            arrays = [self._convert(spec, feeds.get(spec.name)) for spec in fed_inputs(self.signature, feeds)]
        else:
            arrays = [*map(feeds.get, route.names)]
            for position, spec in route.to_convert:
                arrays[position] = self._convert(spec, arrays[position])
            for position, spec in route.texts:
                if not holds_only_strings(arrays[position]):
                    arrays[position] = self._convert(spec, arrays[position])
        if route is None or not (
            (speculating and route.may_speculate) or route.variant.accepts_contents(arrays, route.sizes)
        ):
            route = self._find_route(feeds, arrays, layout)
        variant, sizes = route.variant, route.sizes
        if variant.is_random:
            seed = self.options.seed  # One that was drawn only once would be the same in every forked child.
            seed = int.from_bytes(os.urandom(8)) if seed is None else int(seed) % 2**64
            arrays.append(np.array([seed, next(self._runs)], UINT64))
        return variant, arrays, sizes

    def repeater(self, feeds: Mapping[str, Array]) -> Callable[[Sequence[Array | None]], list[Any]]:
        """A function that runs the model on whatever these arrays hold by then. It checks them only now.

        It takes what `Executable.run` does for `into`.
        """

        def bind_and_run(into: Sequence[Array | None]) -> list[Any]:
            variant, arrays, sizes = self.bind(feeds)
            return variant.run(arrays, sizes, into)

        variant, arrays, sizes = self.bind(feeds)
        if variant.artifact.value_guards or {*map(id, arrays)} != {*map(id, feeds.values())}:
            return bind_and_run
        return partial(variant.run, arrays, sizes)

    def _convert(self, spec: TensorSpec, feed: Any) -> Any:
        return feed if self.backend.is_on_device(spec, feed) else to_array(spec, feed)

    def _find_route(self, feeds: Mapping[str, Any], arrays: Sequence[Array], layout: object) -> _Route:
        specs = fed_inputs(self.signature, feeds)
        for spec, array in zip(specs, arrays):
            check_shape(spec, array.shape)
        to_convert, texts = [], []
        for position, (spec, x) in enumerate(zip(specs, arrays)):
            if x is not feeds.get(spec.name):
                to_convert.append((position, spec))
            elif x.dtype == STRING:
                texts.append((position, spec))
        before = self.variants.count
        variant, sizes = self.variants.select(specs, arrays)
        may_speculate = not (variant.is_random or self.options.donations)
        route = _Route(variant, sizes, [spec.name for spec in specs], to_convert, texts, may_speculate)
        if self.variants.count != before or len(self._routes) >= REMEMBERED_LAYOUTS:
            self._routes.clear()  # A route would keep alive a variant that has been dropped.
        if layout is not None:
            self._routes[layout] = route
        return route
