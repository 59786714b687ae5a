"""What a saved file holds: a source part for every release, and a compiled part for just one."""

import os
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.immutable import immutable
from graphkiln.ir.signature import Signature
from graphkiln.ir.types import UINT8, Array
from graphkiln.runtime import codec
from graphkiln.runtime.artifact import Artifact
from graphkiln.runtime.options import Options
from graphkiln.runtime.store import release
from graphkiln.storage.container import Reader, Section, Writer
from graphkiln.storage.files import Blob, ExternalData, ModelFiles, open_file, replacing
from graphkiln.targets import open_backend
from graphkiln.targets.base import Backend
from graphkiln.targets.memory import CACHE_LINE, address_of
from graphkiln.targets.weights import join


@immutable
class SavedVariants:
    signature: Signature
    artifacts: list[Artifact]


def write_saved(
    path: str | os.PathLike[str],
    files: ModelFiles,
    options: Options,
    backend: Backend,
    compiled: SavedVariants,
) -> None:
    files.check_unchanged()
    writer = Writer()
    index: dict[str, object] = {
        "model": writer.add(files.model),
        "data": {location: writer.add(blob) for location, blob in files.data.opened.items()},
        "options": {
            "target": options.target,
            "precision": options.precision,
            "dims": {name: int(size) for name, size in options.dims.items()},
            "seed": None if options.seed is None else int(options.seed) % 2**64,
        },
    }
    if backend.generates_code:
        with suppress(codec.Unwritable):
            index["compiled"] = _add_compiled(writer, compiled, backend)
    with replacing(_to_path(path)) as file:
        writer.write(file, index)
        files.check_unchanged()


def _add_compiled(writer: Writer, compiled: SavedVariants, backend: Backend) -> dict[str, object]:
    spans: dict[bytes, Section] = {}

    def store(weights: Array) -> Section:
        """Most variants pack their weights alike."""
        blob = Blob(weights.data)
        if blob.digest not in spans:
            spans[blob.digest] = writer.add(blob)
        return spans[blob.digest]

    stored = replace(compiled, artifacts=[each.with_weights(store) for each in compiled.artifacts])
    code = writer.add(Blob(codec.encode(stored)))
    return {"release": release(), "processor": backend.describe(), "code": code}


def read_saved(
    path: str | os.PathLike[str], threads: int | None, with_code: bool = True, device: int | None = None
) -> tuple[ModelFiles, Options, SavedVariants | None]:
    description, options = f"'{path}'", Options(threads=threads)
    reader = Reader(open_file(_to_path(path), description), description, options.thread_count)
    match reader.index:
        case {
            "model": model,
            "data": dict(data),
            "options": {"target": target, "precision": precision, "dims": dims, "seed": seed},
        }:
            opened = {location: reader.section(span) for location, span in data.items()}
            files = ModelFiles(reader.section(model), ExternalData(None, opened), description)
            options = replace(
                options, target=target, precision=precision, dims=dims, seed=seed, device=device
            )
        case _:
            raise reader.damage("its index does not describe a model")
    match reader.index.get("compiled") if with_code else None:
        case None:
            return files, options, None
        case {"release": theirs, "processor": processor, "code": code} if theirs == release():
            if processor == open_backend(options).describe():
                return files, options, _read_compiled(reader, code)
            origin = f"for another processor ({processor})"
        case _:
            origin = "by another release of graphkiln"
    warnings.warn(
        f"{description} was compiled {origin}, so it is recompiled from the source that it holds. "
        "Save it again to avoid this",
        stacklevel=3,
    )
    return files, options, None


def _read_compiled(reader: Reader, code: object) -> SavedVariants:
    def fetch(span: Section) -> Array:
        weights = np.frombuffer(reader.section(span).contents, UINT8)
        is_aligned = address_of(weights) % CACHE_LINE == 0  # A small file is read, not mapped.
        return weights if is_aligned else join(weights.size, [weights.data])

    try:
        stored: SavedVariants = codec.decode(bytes(reader.section(code).contents))
    except ValueError:
        raise reader.damage("its compiled part cannot be read") from None
    return replace(stored, artifacts=[each.with_weights(fetch) for each in stored.artifacts])


def _to_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InputError(f"a saved model needs a path, not {path!r:.80}")
    return Path(path).absolute()
