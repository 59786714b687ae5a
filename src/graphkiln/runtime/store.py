"""The artifacts of one model in the cache. It knows no compiler."""

import functools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from graphkiln.errors import Error
from graphkiln.ir.immutable import immutable
from graphkiln.ir.signature import Signature
from graphkiln.ir.types import UINT8, Array
from graphkiln.runtime import codec
from graphkiln.runtime.artifact import Artifact
from graphkiln.runtime.options import Options
from graphkiln.storage import cache
from graphkiln.storage.cache import CachedWeights
from graphkiln.storage.files import LARGE, Blob, ModelFiles
from graphkiln.storage.sources import SourceDigest
from graphkiln.system.parallel import meanwhile
from graphkiln.targets.base import Backend
from graphkiln.targets.weights import Weights, join

SLOTS = 16
"""The cache holds this many variants of a model, besides the general one."""
_DEPENDENCY = re.compile(r"(llvmlite|ml_dtypes|numpy|onnx|onnx_weekly)-.+\.(dist|egg)-info")

Slot = int | Literal["general"]
Stored = Artifact | Literal["needs feeds"]
"""The text stands for the general variant of a model that has none."""


@immutable
class Manifest:
    """What has to be known of a model before a variant of it can be looked for."""

    signature: Signature
    data_locations: list[str]


class ArtifactStore:
    """Where a model is not worth caching, it finds nothing and keeps nothing."""

    def __init__(self, files: ModelFiles, options: Options, backend: Backend) -> None:
        self._files, self._options, self._backend = files, options, backend
        self.is_enabled = backend.generates_code and _is_worth_caching(files, options)
        self._model: list[object] = []
        """All that is fixed about this model and decides its variants, but for its external data."""
        self._is_new = False
        self._data: list[Blob] = []
        self._hasher: threading.Thread | None = None
        self._mapped: dict[CachedWeights, Array] = {}

    def open(self, read_manifest: Callable[[], Manifest]) -> Signature:
        """This comes before any `get` or `put`. `read_manifest` is called only if the cache lacks it."""
        if not self.is_enabled:
            return read_manifest().signature
        options = replace(
            self._options, dims=dict(self._options.dims), threads=1, seed=0, device=None, progress=None
        )
        identity = [release(), _dependencies(), options, self._files.model.digest]
        _our_source().remember()
        name = cache.name_for("manifest", identity)
        manifest: Manifest | None = _read(name)
        self._is_new = manifest is None
        if manifest is None:
            manifest = read_manifest()
            self._write(name, manifest)
        self._model, self._data = identity, [self._files.data[each] for each in manifest.data_locations]
        return manifest.signature

    def hash_meanwhile(self, after: threading.Thread | None) -> None:
        """A new model has nothing to look up, so its digests are not needed until its weights are written."""

        def hash_data() -> None:
            if after:
                after.join()
            with suppress(Error):  # Whoever needs the digest will meet it again.
                _digests(self._data)

        if self._is_new and self._data:
            self._hasher = meanwhile(hash_data, daemon=True)

    def _identity(self) -> list[object]:
        assert self._model, "the store has not been opened"
        self._await_hasher()
        return [*self._model, *_digests(self._data)]

    def _await_hasher(self) -> None:
        if self._hasher:
            self._hasher.join()
            self._hasher = None

    @property
    def needs_opening(self) -> bool:
        return self.is_enabled and not self._model

    def get(self, slot: Slot) -> Stored | None:
        stored: Stored | None = _read(self._name(slot)) if self.is_enabled and not self._hasher else None
        return stored

    def put(self, slot: Slot, item: Stored) -> None:
        weights = item.weights if isinstance(item, Artifact) else []
        if self.is_enabled and all(isinstance(each, CachedWeights) for each in weights):
            self._write(self._name(slot), item)

    def weight_sink(self, weights: Weights) -> CachedWeights | Array:
        """Weights that go straight to the cache are in memory once, and just as a warm start finds them."""

        def pieces(is_last_time: bool = False) -> Iterator[memoryview]:
            unreleased = 0
            for piece in weights.pieces(is_last_time):
                yield piece
                if (unreleased := unreleased + len(piece)) >= 8 * LARGE:
                    self._files.release()
                    unreleased = 0

        written = None
        if self.is_enabled:
            owner = repr(self._identity())
            written = cache.write_weights(owner, weights.size, pieces(), self._options.thread_count)
        if written is None:
            with self._files.releasing():
                return join(weights.size, pieces(is_last_time=True))
        cached, mapping = written
        self._mapped[cached] = np.frombuffer(mapping.contents, UINT8)
        return cached

    def with_mapped_weights(self, artifact: Artifact) -> Artifact | None:
        """None if the cache has lost any of them."""
        for cached in artifact.weights:
            if isinstance(cached, CachedWeights) and cached not in self._mapped:
                if (mapping := cache.read_weights(cached)) is None:
                    return None
                self._mapped[cached] = np.frombuffer(mapping.contents, UINT8)
        return artifact.with_weights(
            lambda each: self._mapped[each] if isinstance(each, CachedWeights) else each
        )

    def end_request(self) -> None:
        """From now on, each mapping lasts only as long as a variant that uses it."""
        self._mapped = {}
        self._await_hasher()

    def _name(self, slot: Slot) -> str:
        switches = sorted(item for item in os.environ.items() if _is_switch(item[0]))
        machine = self._backend.describe(), self._backend.tuning()
        return cache.name_for("variant", self._identity(), switches, machine, slot)

    def _write(self, name: str, item: object) -> None:
        self._files.check_unchanged()
        with suppress(codec.Unwritable):
            cache.write(name, codec.encode(item))


def _digests(blobs: list[Blob]) -> list[bytes]:
    return [blob.digest for blob in blobs]


def _read(name: str) -> Any:
    text = cache.read(name)
    return None if text is None else codec.decode(text)


def _is_worth_caching(files: ModelFiles, options: Options) -> bool:
    """Small models that exist only in memory are mostly made by the thousand, and never seen again."""
    is_lasting = files.data.model_path is not None or files.size >= LARGE
    return (
        cache.capacity() > 0 and is_lasting and not options.throwaway and not os.environ.get("GRAPHKILN_DUMP")
    )


def _is_switch(variable: str) -> bool:
    return variable.startswith("GRAPHKILN_") and not variable.startswith("GRAPHKILN_CACHE")


def release() -> str:
    """A digest of our source."""
    return _our_source().digest.hex()


@functools.cache
def _our_source() -> SourceDigest:
    return SourceDigest(Path(__file__).parents[1])


@functools.cache
def _dependencies() -> list[str]:
    """The versions of the packages that have a say in what we compile, as their records' names give them.

    `importlib.metadata` would take a tenth of a warm start to say the same.
    """
    names: list[str] = []
    for folder in sys.path:
        with suppress(OSError):
            names += sorted(filter(_DEPENDENCY.fullmatch, os.listdir(folder or os.curdir)))
    return [*dict.fromkeys(names)]
