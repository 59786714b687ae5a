"""Finds the variant for a call: in memory, else in the store, and else through the pipeline.

The pipeline is imported only when it is needed, since that alone takes longer than a whole warm start.
"""

from __future__ import annotations

import gc
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from graphkiln.ir.shape_env import FeedsNeeded
from graphkiln.ir.signature import Signature, TensorSpec
from graphkiln.ir.types import Array
from graphkiln.runtime.artifact import Artifact, Variant
from graphkiln.runtime.options import Options
from graphkiln.runtime.store import SLOTS, ArtifactStore, Manifest, Slot
from graphkiln.storage.files import LARGE, ModelFiles
from graphkiln.targets.base import Backend

if TYPE_CHECKING:
    from graphkiln.runtime.pipeline import Pipeline

MAX_VARIANTS = 16
"""A model keeps this many variants, and drops the one that it has not needed for longest."""


class Variants:
    """It serves one request at a time."""

    def __init__(self, files: ModelFiles, options: Options, backend: Backend) -> None:
        files.check_unchanged()
        self._files, self._options, self._backend = files, options, backend
        self._store = ArtifactStore(files, options, backend)
        self._pipeline: Pipeline | None = None
        self.loaded: list[Variant] = []
        """The one that was needed last comes first."""
        self.count = 0
        """How many there have been."""

    def start(self) -> Signature:
        """Load the variant for the inputs as the model declares them, if there is such a one."""
        with self._request():
            signature = self._store.open(self._read_manifest)
            stored = self._store.get("general")
            if stored == "needs feeds":
                return signature
            try:
                variant = self._load(stored) if isinstance(stored, Artifact) else None
                self.add(variant or self._compile("general", signature.inputs, None))
            except FeedsNeeded:
                self._store.put("general", "needs feeds")
            return signature

    def add(self, variant: Variant) -> None:
        self.count += 1
        self.loaded = [variant, *self.loaded[: MAX_VARIANTS - 1]]

    def select(self, specs: Sequence[TensorSpec], feeds: Sequence[Array]) -> tuple[Variant, dict[str, int]]:
        """The variant for these feeds, and the value of each of its input symbols."""
        for variant in self.loaded:
            sizes = variant.bind(specs, feeds)
            if sizes is not None and variant.accepts_contents(feeds, sizes):
                self.loaded = [variant, *(other for other in self.loaded if other is not variant)]
                return variant, sizes
        with self._request():
            self.add(variant := self._fetch_or_compile(specs, feeds))
        sizes = variant.bind(specs, feeds)
        assert sizes is not None, "a variant refuses the feeds that it was compiled for"
        return variant, sizes

    def _fetch_or_compile(self, specs: Sequence[TensorSpec], feeds: Sequence[Array]) -> Variant:
        """A new one takes the first slot that is empty or damaged, or else any."""
        if self._store.needs_opening:  # A saved model has not needed it so far.
            self._store.open(self._read_manifest)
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
            slot = secrets.randbelow(SLOTS)
        return self._compile(slot, specs, feeds)

    @contextmanager
    def _request(self) -> Iterator[None]:
        """Afterwards, only the model's files and its loaded variants are held."""
        try:
            yield
        finally:
            has_compiled = self._pipeline is not None
            self._pipeline = None
            self._store.forget_mappings()
            self._files.release()
            if has_compiled and self._files.size >= 4 * LARGE:
                gc.collect()  # A module is full of cycles, and holds copies of the weights.

    def _load(self, artifact: Artifact) -> Variant | None:
        mapped = self._store.with_mapped_weights(artifact)
        return None if mapped is None else Variant(mapped, self._backend)

    def _open_pipeline(self) -> Pipeline:
        from graphkiln.runtime.pipeline import Pipeline

        if self._pipeline is None:
            self._pipeline = Pipeline(self._files, self._options, self._backend, self._store.weight_sink)
        return self._pipeline

    def _read_manifest(self) -> Manifest:
        signature = self._open_pipeline().signature  # That opens the external data too.
        return Manifest(signature, list(self._files.data.opened))

    def _compile(self, slot: Slot, specs: Sequence[TensorSpec], feeds: Sequence[Array] | None) -> Variant:
        artifact = self._open_pipeline().compile(specs, feeds)
        self._store.put(slot, artifact)
        variant = self._load(artifact)
        assert variant is not None, "the weights were mapped as they were written"
        return variant
