"""Finds the variant for a call: in memory, else in the store, and else through the pipeline.

The pipeline is imported only when it is needed, since that alone takes longer than a whole warm start.
"""

from __future__ import annotations

import gc
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import TYPE_CHECKING

from graphkiln.errors import InputError
from graphkiln.ir.shape_env import FeedsNeeded, ShapeRefusal
from graphkiln.ir.signature import Signature, TensorSpec
from graphkiln.ir.types import Array
from graphkiln.runtime.artifact import Artifact, Variant
from graphkiln.runtime.options import Options
from graphkiln.runtime.store import SLOTS, ArtifactStore, Manifest, Slot
from graphkiln.storage.files import LARGE, ModelFiles
from graphkiln.system.garbage import only_new_objects, rarer_collections
from graphkiln.system.parallel import shorter_turns
from graphkiln.targets.base import Backend
from graphkiln.targets.weights import Weights

if TYPE_CHECKING:
    from graphkiln.runtime.pipeline import Pipeline

MAX_VARIANTS = 16
"""A model keeps this many variants, and drops the one that it has not needed for longest."""
MAX_BROADCAST_PATTERNS = 6
"""Inputs that may each broadcast would need a variant for every combination. After this many, the next
variant leaves broadcasting to the run."""
MAX_REFUSALS = 256

Selection = tuple[Variant, dict[str, int]]
"""The variant for some feeds, and the value of each of its input symbols."""


class Variants:
    """Any number of threads may select at once. Only those that need a new variant wait for each other."""

    def __init__(self, files: ModelFiles, options: Options, backend: Backend, lock: threading.RLock) -> None:
        files.check_unchanged()
        self._files, self._options, self._backend = files, options, backend
        self._store = ArtifactStore(files, options, backend)
        self._pipeline: Pipeline | None = None
        self._warming: threading.Thread | None = None
        self._while_compiling = ExitStack()
        self._has_garbage = False
        self.loaded: list[Variant] = []
        """The oldest, which is the most specialised, comes first. It is replaced, and never changed."""
        self.count = 0
        """How many there have been."""
        self._clock = itertools.count(1)
        self._lock = lock
        self._refusals: dict[object, str] = {}

    def start(self) -> Signature:
        """Load the variant for the inputs as the model declares them, if there is such a one."""
        with self._request():
            signature = self._open_store()
            stored = self._store.get("general")
            if stored == "needs feeds":
                return signature
            try:
                variant = self._load(stored) if isinstance(stored, Artifact) else None
                self.add(variant or self._compile("general", signature.inputs, None))
            except FeedsNeeded:
                self._store.put("general", "needs feeds")
            return signature

    @property
    def latest(self) -> Variant | None:
        """The one that was needed last. A model that needs feeds has none before its first call."""
        return max(self.loaded, key=attrgetter("last_needed"), default=None)

    def add(self, variant: Variant) -> None:
        variant.last_needed = next(self._clock)
        kept = sorted(self.loaded, key=attrgetter("last_needed"))[-(MAX_VARIANTS - 1) :]
        self.loaded = [*(other for other in self.loaded if other in kept), variant]
        self.count += 1

    def select(self, specs: Sequence[TensorSpec], feeds: Sequence[Array]) -> Selection:
        if found := self._find_loaded(specs, feeds):
            return found
        shapes = tuple((spec.name, feed.shape) for spec, feed in zip(specs, feeds))
        if complaint := self._refusals.get(shapes):
            raise InputError(complaint)
        with self._request():
            if found := self._find_loaded(specs, feeds):  # Another caller may have added it meanwhile.
                return found
            try:
                self.add(variant := self._fetch_or_compile(specs, feeds))
            except ShapeRefusal as refusal:
                if len(self._refusals) >= MAX_REFUSALS:
                    self._refusals.clear()
                self._refusals[shapes] = str(refusal)
                raise InputError(str(refusal)) from None
        sizes = variant.bind(specs, feeds)
        assert sizes is not None, "a variant refuses the feeds that it was compiled for"
        return variant, sizes

    def _find_loaded(self, specs: Sequence[TensorSpec], feeds: Sequence[Array]) -> Selection | None:
        for variant in self.loaded:
            sizes = variant.bind(specs, feeds)
            if sizes is not None and variant.accepts_contents(feeds, sizes):
                variant.last_needed = next(self._clock)
                return variant, sizes
        return None

    def _fetch_or_compile(self, specs: Sequence[TensorSpec], feeds: Sequence[Array]) -> Variant:
        """A new one takes the first slot that is empty or damaged, or else any."""
        if self._store.needs_opening:  # A saved model has not needed it so far.
            self._open_store()
        for slot in range(SLOTS):
            artifact = self._store.get(slot)
            if not isinstance(artifact, Artifact):
                break
            if (sizes := artifact.bind(specs, feeds)) is not None:
                if (variant := self._load(artifact)) is None:
                    break
                if variant.accepts_contents(feeds, sizes):
                    return variant
        else:
            slot = os.urandom(1)[0] % SLOTS
        return self._compile(slot, specs, feeds)

    @property
    def _is_large(self) -> bool:
        """External data counts only once it has been opened."""
        return self._files.size >= 4 * LARGE

    @contextmanager
    def _request(self) -> Iterator[None]:
        """One at a time. Afterwards, only the model's files and its loaded variants are held."""
        with self._lock, rarer_collections(), self._while_compiling:
            try:
                yield
            finally:
                self._pipeline = None
                self._store.end_request()
                self._files.release()
                if self._warming:
                    self._warming.join()  # Nothing may write to the cache once the call has returned.
                if self._has_garbage:
                    self._collect()

    def _collect(self, weight_bytes: int = 0) -> None:
        """A module is full of cycles, and holds copies of the weights."""
        self._has_garbage = False
        if self._is_large or weight_bytes >= 64 * LARGE:
            gc.collect()

    def _weight_sink(self, weights: Weights) -> object:
        """Now a collection costs least: the modules are done with, and no kernel has been written."""
        self._collect(weights.size)
        return self._store.weight_sink(weights)

    def _load(self, artifact: Artifact) -> Variant | None:
        mapped = self._store.with_mapped_weights(artifact)
        return None if mapped is None else Variant(mapped, self._backend)

    def _open_pipeline(self) -> Pipeline:
        if self._pipeline is None:
            if self._options.thread_count > 1:
                self._while_compiling.enter_context(shorter_turns())
                if self._store.is_enabled and not self._options.tune:
                    self._warming = self._backend.warm_up()
            from graphkiln.runtime.pipeline import Pipeline

            self._pipeline = Pipeline(self._files, self._options, self._backend, self._weight_sink)
            self._has_garbage = True
            if self._is_large:
                self._while_compiling.enter_context(only_new_objects())
        return self._pipeline

    def _open_store(self) -> Signature:
        """With two threads the work beside the passes takes turns, or it would take their core too."""
        signature, threads = self._store.open(self._read_manifest), self._options.thread_count
        if threads > 1:
            self._store.hash_meanwhile(after=self._warming if threads == 2 else None)
        return signature

    def _read_manifest(self) -> Manifest:
        signature = self._open_pipeline().signature  # That opens the external data too.
        return Manifest(signature, list(self._files.data.opened))

    def _compile(self, slot: Slot, specs: Sequence[TensorSpec], feeds: Sequence[Array] | None) -> Variant:
        patterns = {variant.artifact.broadcast_pattern for variant in self.loaded}
        artifact = self._open_pipeline().compile(specs, feeds, len(patterns) >= MAX_BROADCAST_PATTERNS)
        self._store.put(slot, artifact)
        variant = self._load(artifact)
        assert variant is not None, "the weights were mapped as they were written"
        return variant
