"""Where the variants of a model come from: the cache if it has them, and else the compiler.

The compiler is imported only when it is needed, since that alone takes longer than a whole warm start.
"""

from __future__ import annotations

import functools
import gc
import hashlib
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphkiln.ir.facts import FeedsNeeded
from graphkiln.ir.signature import Signature, TensorSpec
from graphkiln.ir.types import UINT8, Array
from graphkiln.runtime import codec
from graphkiln.runtime.options import Options
from graphkiln.runtime.variant import Blueprint, Variant
from graphkiln.storage import cache
from graphkiln.storage.files import LARGE, ModelFiles
from graphkiln.targets.cpu.host import host_target
from graphkiln.targets.weights import Weights, join

if TYPE_CHECKING:
    from graphkiln.runtime.compiler import Compiler

SLOTS = 16
"""The cache has room for this many variants of a model, besides the general one."""
NEEDS_FEEDS = "needs feeds"
"""Stands in the cache for the general variant of a model that has none."""


@dataclass(frozen=True)
class Outline:
    """What has to be known of a model before a variant of it can be looked for."""

    signature: Signature
    data_locations: list[str]


class Supply:
    """Between two requests it holds only the model's files. It serves one request at a time."""

    def __init__(self, files: ModelFiles, options: Options) -> None:
        files.check_unchanged()
        self._files, self._options = files, options
        self._machine = describe_machine(options) if options.target == "gpu" else None
        self._is_cached = _is_worth_caching(files, options)
        self._identity: list[object] = []
        """All that is fixed about this model and decides its variants, once that has been needed."""
        self._compiler: Compiler | None = None
        self._blocks: dict[cache.Block, Array] = {}
        """Those that have been mapped for the request in hand."""

    def signature(self) -> Signature:
        return self._identify() if self._is_cached else self._open_compiler().signature

    def general_variant(self, inputs: Sequence[TensorSpec]) -> Variant | None:
        """The one for the inputs as the model declares them, if there is such a one."""
        with self._request():
            name = self._name("general")
            blueprint = self._recall(name)
            if blueprint == NEEDS_FEEDS:
                return None
            if blueprint is not None and (variant := self._load(blueprint)):
                return variant
            try:
                return self._compile(name, inputs, None)
            except FeedsNeeded:
                self._remember(name, NEEDS_FEEDS)
                return None

    def variant_for(self, specs: Sequence[TensorSpec], feeds: Sequence[Array]) -> Variant:
        """A new one takes the first slot that is empty or damaged, or else any."""
        with self._request():
            for name in map(self._name, range(SLOTS)):
                blueprint: Blueprint | None = self._recall(name)
                if blueprint is None:
                    break
                if (sizes := blueprint.bind(specs, feeds)) is not None:
                    if (variant := self._load(blueprint)) is None:
                        break
                    if variant.accepts_contents(feeds, sizes):
                        return variant
            else:
                name = self._name(secrets.randbelow(SLOTS))
            return self._compile(name, specs, feeds)

    @contextmanager
    def _request(self) -> Iterator[None]:
        try:
            yield
        finally:
            has_compiled, self._compiler, self._blocks = self._compiler is not None, None, {}
            self._files.release()
            if has_compiled and self._files.size >= 4 * LARGE:
                gc.collect()  # A module is full of cycles, and holds copies of the weights.

    # ------------------------------------------------------------ from the cache

    def _identify(self) -> Signature:
        options = replace(self._options, dims=dict(self._options.dims), threads=1, seed=0, progress=None)
        identity = [release(), _dependencies(), options, self._files.model.digest]
        name = cache.name_for("outline", identity)
        outline: Outline | None = self._recall(name)
        if outline is None:
            outline = Outline(self._open_compiler().signature, list(self._files.data.opened))
            self._remember(name, outline)
        self._identity = identity + [self._files.data[location].digest for location in outline.data_locations]
        return outline.signature

    def _name(self, slot: object) -> str:
        if not self._is_cached:
            return ""
        if not self._identity:
            self._identify()
        switches = sorted(item for item in os.environ.items() if _is_switch(item[0]))
        return cache.name_for("variant", self._identity, switches, self._machine or host_target(), slot)

    def _recall(self, name: str) -> Any:
        text = cache.read(name) if self._is_cached else None
        return None if text is None else codec.decode(text)

    def _remember(self, name: str, item: object) -> None:
        if self._is_cached:
            self._files.check_unchanged()
            with suppress(codec.Unwritable):
                cache.write(name, codec.encode(item))

    def _load(self, blueprint: Blueprint) -> Variant | None:
        """None if the cache has lost any of its weights."""
        for block in blueprint.weights:
            if isinstance(block, cache.Block) and block not in self._blocks:
                if (mapping := cache.read_block(block)) is None:
                    return None
                self._blocks[block] = np.frombuffer(mapping, UINT8)
        return self._variant(blueprint)

    def _variant(self, blueprint: Blueprint) -> Variant:
        mapped = blueprint.with_weights(lambda w: self._blocks[w] if isinstance(w, cache.Block) else w)
        return Variant(mapped, self._options.thread_count)

    # ------------------------------------------------------------ from the compiler

    def _open_compiler(self) -> Compiler:
        from graphkiln.runtime.compiler import Compiler

        self._compiler = self._compiler or Compiler(self._files, self._options, self._house)
        return self._compiler

    def _compile(self, name: str, specs: Sequence[TensorSpec], feeds: Sequence[Array] | None) -> Variant:
        blueprint = self._open_compiler().compile(specs, feeds)
        if all(isinstance(weights, cache.Block) for weights in blueprint.weights):
            self._remember(name, blueprint)
        return self._variant(blueprint)

    def _house(self, weights: Weights) -> cache.Block | Array:
        """Weights that go straight to the cache are in memory once, and just as a warm start finds them."""

        def pieces() -> Iterator[memoryview]:
            for piece in weights.pieces():
                yield piece
                self._files.release()

        written = cache.write_block(repr(self._identity), weights.size, pieces()) if self._is_cached else None
        if written is None:
            return join(weights.size, pieces())
        block, mapping = written
        self._blocks[block] = np.frombuffer(mapping, UINT8)
        return block


def describe_machine(options: Options) -> str:
    """What a target's code is made for. Asking for a GPU where there is none fails here."""
    if options.target != "gpu":
        return str(host_target())
    from graphkiln.runtime.gpu import describe_card

    return describe_card(options)


def _is_worth_caching(files: ModelFiles, options: Options) -> bool:
    """Small models that exist only in memory are mostly made by the thousand, and never seen again."""
    is_lasting = files.data.model_path is not None or files.size >= LARGE
    is_wanted = cache.capacity() > 0 and not options.throwaway and not os.environ.get("GRAPHKILN_DUMP")
    return is_lasting and is_wanted and options.target != "ref"


def _is_switch(variable: str) -> bool:
    return variable.startswith("GRAPHKILN_") and not variable.startswith("GRAPHKILN_CACHE")


@functools.cache
def release() -> str:
    """A digest of our source."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(f"{path.relative_to(package)} {path.stat().st_size}\n".encode() + path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _dependencies() -> list[str]:
    """The versions of the packages that have a say in what we compile."""
    from importlib.metadata import version  # A saved model starts without it.

    return [version(name) for name in ("llvmlite", "ml_dtypes", "numpy", "onnx")]
