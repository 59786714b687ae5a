"""Where the variants of a model come from: the cache if it has them, and else the compiler.

The compiler is imported only when it is needed, since that alone takes longer than a whole warm start.
"""

from __future__ import annotations

import functools
import gc
import hashlib
import importlib.metadata
import os
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphkiln import cache
from graphkiln.files import LARGE, ModelFiles
from graphkiln.ir.facts import FeedsNeeded
from graphkiln.ir.module import Module
from graphkiln.ir.signature import Signature, TensorSpec
from graphkiln.ir.types import UINT8, Array
from graphkiln.runtime import codec
from graphkiln.runtime.options import Options
from graphkiln.runtime.variant import Contract, Variant
from graphkiln.targets import Executable
from graphkiln.targets.cpu import CpuExecutable
from graphkiln.targets.cpu.image import Image
from graphkiln.targets.cpu.isa import chosen_isa
from graphkiln.targets.cpu.weights import Weights, join
from graphkiln.targets.ref import Reference

if TYPE_CHECKING:
    from graphkiln.importer import Source

SLOTS = 16
"""The cache has room for this many variants of a model, besides the general one."""


@dataclass(frozen=True)
class Outline:
    """What has to be known of a model before a variant of it can be looked for."""

    signature: Signature
    data_locations: list[str]


@dataclass(frozen=True)
class Code:
    image: Image
    weights: cache.Block


@dataclass(frozen=True)
class StoredVariant:
    contract: Contract
    """Without its probes, which have to be started too."""
    code: Code
    probes: list[tuple[Code | Module, Array]]


class Supply:
    """Between two requests it holds only the model's files. It serves one request at a time."""

    def __init__(self, files: ModelFiles, options: Options) -> None:
        files.check_unchanged()
        self._files, self._options, self._threads = files, options, options.thread_count()
        self._source: Source | None = None
        self._is_cached = _is_worth_caching(files, options)
        self._identity: list[object] = []
        self.signature = self._identify() if self._is_cached else self._outline().signature

    def _identify(self) -> Signature:
        """Collect all that is fixed about this model and decides its variants."""
        options = replace(self._options, dims=dict(self._options.dims), threads=1, seed=0, progress=None)
        self._identity += [_release(), options, self._files.model.digest]
        name = cache.name_for("outline", self._identity)
        outline: Outline | None = self._recall(name)
        if outline is None:
            self._remember(name, outline := self._outline())
        self._identity += [self._files.data[location].digest for location in outline.data_locations]
        return outline.signature

    def general_variant(self) -> Variant | None:
        """The one for the inputs as the model declares them, if there is such a one."""
        name = self._name("general")
        stored = self._recall(name)
        if stored == "needs feeds":
            return None
        try:
            return self._load(stored) or self._compile(name, self.signature.inputs, None)
        except FeedsNeeded:
            self._remember(name, "needs feeds")
            return None

    def variant_for(self, specs: Sequence[TensorSpec], feeds: Sequence[Array]) -> Variant:
        for slot in range(SLOTS):
            name = self._name(slot)
            if (variant := self._load(self._recall(name))) is None:
                return self._compile(name, specs, feeds)
            if variant.contract.admit(specs, feeds) is not None:
                return variant
        return self._compile(self._name(random.SystemRandom().randrange(SLOTS)), specs, feeds)

    # ------------------------------------------------------------ from the cache

    def _name(self, slot: object) -> str:
        if not self._is_cached:
            return ""
        switches = sorted(item for item in os.environ.items() if _is_switch(item[0]))
        return cache.name_for("variant", self._identity, switches, chosen_isa(), slot)

    def _recall(self, name: str) -> Any:
        text = cache.read(name) if self._is_cached else None
        return None if text is None else codec.decode(text)

    def _remember(self, name: str, item: object) -> None:
        if self._is_cached:
            self._files.check_unchanged()
            with suppress(codec.Unwritable):
                cache.write(name, codec.encode(item))

    def _load(self, stored: StoredVariant | None) -> Variant | None:
        if stored is None:
            return None
        executable = self._revive(stored.code, self._donated(stored.contract))
        probes = [(found, expected) for code, expected in stored.probes if (found := self._revive(code))]
        if executable is None or len(probes) < len(stored.probes):
            return None
        self._source = None
        return Variant(replace(stored.contract, probes=probes), executable)

    def _revive(self, code: Code | Module, donated: Collection[int] = ()) -> Executable | None:
        """None if the cache has lost the weights."""
        if isinstance(code, Module):
            return Reference(code)
        if (mapping := cache.read_block(code.weights)) is None:
            return None
        return CpuExecutable(code.image, np.frombuffer(mapping, UINT8), self._threads, donated)

    def _donated(self, contract: Contract) -> list[int]:
        return [n for n, spec in enumerate(contract.outputs) if spec.name in self._options.donations]

    # ------------------------------------------------------------ from the compiler

    def _parsed(self) -> Source:
        from graphkiln.runtime.program import parse_source

        self._source = self._source or parse_source(self._files)
        return self._source

    def _outline(self) -> Outline:
        from graphkiln.importer import read_signature

        source = self._parsed()
        source.open_data()
        return Outline(read_signature(source.proto.graph, self._options.dims), list(source.data.opened))

    def _compile(self, name: str, specs: Sequence[TensorSpec], feeds: Sequence[Array] | None) -> Variant:
        try:
            return self._build(name, specs, feeds)
        finally:
            self._source = None
            self._files.release()
            if sum(len(blob.contents) for blob in self._files.blobs) >= 4 * LARGE:
                gc.collect()  # A module is full of cycles, and holds copies of the weights.

    def _build(self, name: str, specs: Sequence[TensorSpec], feeds: Sequence[Array] | None) -> Variant:
        from graphkiln.importer import import_model
        from graphkiln.runtime.program import inferred_outputs

        imported = import_model(self._parsed(), specs, feeds)
        self._source = None
        facts, outputs = imported.facts, inferred_outputs(self.signature.outputs, imported)
        contract = Contract(dict(imported.shapes), facts.guards, outputs, imported.is_random)
        donations = {
            number: list(imported.shapes).index(self._options.donations[outputs[number].name])
            for number in self._donated(contract)
        }
        executable, code = self._translate(imported.module, donations)
        probes, stored_probes = [], []
        for probe in facts.probes:
            module = probe.module
            runner, kept = self._translate(module, {}) if _is_heavy(module) else (Reference(module), module)
            probes.append((runner, probe.expected))
            stored_probes += [(kept, probe.expected)] if kept else []
        if code is not None and len(stored_probes) == len(probes):
            self._remember(name, StoredVariant(contract, code, stored_probes))
        return Variant(replace(contract, probes=probes), executable)

    def _translate(self, module: Module, donations: Mapping[int, int]) -> tuple[Executable, Code | None]:
        """The module made runnable, and what a warm start needs of it if the cache took its weights."""
        from graphkiln.passes import lower
        from graphkiln.targets.cpu.compiler import compile_module

        if self._options.target == "ref":
            return Reference(module), None
        image, (block, weights) = compile_module(
            lower(module), donations, self._house, self._threads, self._options.progress
        )
        executable = CpuExecutable(image, weights, self._threads, list(donations))
        return executable, None if block is None else Code(image, block)

    def _house(self, weights: Weights) -> tuple[cache.Block | None, Array]:
        """Weights that go straight to the cache are in memory once, and just as a warm start finds them."""

        def pieces() -> Iterator[memoryview]:
            for piece in weights.pieces():
                yield piece
                self._files.release()

        if self._is_cached and (written := cache.write_block(repr(self._identity), weights.size, pieces())):
            return written[0], np.frombuffer(written[1], UINT8)
        return None, join(weights.size, pieces())


def _is_heavy(probe: Module) -> bool:
    """Most probes read a few numbers, which is not worth a compilation. Some run half the model."""
    from graphkiln.ops import Attention, Conv, Loop, MatMul

    return any(isinstance(instruction.op, MatMul | Conv | Attention | Loop) for instruction in probe.walk())


def _is_worth_caching(files: ModelFiles, options: Options) -> bool:
    """Small models that exist only in memory are mostly made by the thousand, and never seen again."""
    is_lasting = files.data.model_path is not None or len(files.model.contents) >= LARGE
    is_wanted = cache.capacity() > 0 and not os.environ.get("GRAPHKILN_DUMP")
    return is_lasting and is_wanted and options.target == "cpu"


def _is_switch(variable: str) -> bool:
    return variable.startswith("GRAPHKILN_") and not variable.startswith("GRAPHKILN_CACHE")


@functools.cache
def _release() -> str:
    """A digest of our source, and of the versions of the packages that have a say in what it compiles."""
    package = Path(cache.__file__).parent
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(f"{path.relative_to(package)} {path.stat().st_size}\n".encode() + path.read_bytes())
    for name in "llvmlite", "ml_dtypes", "numpy", "onnx":
        digest.update(f"{name} {importlib.metadata.version(name)}\n".encode())
    return digest.hexdigest()
