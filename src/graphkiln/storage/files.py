"""The bytes of a model and of its external data. They can be opened and told apart without `onnx`."""

from __future__ import annotations

import hashlib
import os
import re
import stat
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

from graphkiln.errors import InputError, ModelError
from graphkiln.ir.immutable import immutable, unique
from graphkiln.storage import cache, hub, links
from graphkiln.system.files import change_time, create_locked, open_to_read, remove_unlocked, replace_file
from graphkiln.system.mapping import FileMapping
from graphkiln.system.parallel import meanwhile

LARGE = 1 << 20
"""A file of this many bytes is mapped, and a smaller one is read."""
SETTLED_NANOSECONDS = 2 * 10**9
"""File times are coarse. Until a file is this old, another write might leave them as they are."""
SWEEP_SECONDS = 0.02

SAVED_MAGIC = b"\x89KILN\r\n\0"

_DRAFT_PREFIX = ".graphkiln-"
_LFS_POINTER = rb"version https://git-lfs"
_IMPOSTORS = {
    _LFS_POINTER: "a Git LFS pointer. Fetch the real file with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|\?xml)": "a web page. Download the raw file instead",
    rb"PK\x03\x04.*data\.pkl|\x80[\x02-\x05]": "a PyTorch checkpoint or another pickle. Export it to ONNX",
    rb"PK\x03\x04|\x1f\x8b\x08": "an archive. Unpack it first",
    rb'.{4}\0{4}\{"': "a safetensors file, which holds weights but no graph. Export the model to ONNX",
    rb"GGUF": "a GGUF file. Get the model's ONNX export instead",
    re.escape(SAVED_MAGIC): "a saved model. Open it with `gk.load`",
}
"""How files begin that are often taken for ONNX models."""


class Stamp(NamedTuple):
    device: int
    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, file: Path | int) -> Stamp:
        status = os.stat(file)
        changed = change_time(file, status)
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, changed)


def has_settled(changed: int) -> bool:
    return time.time_ns() - changed > SETTLED_NANOSECONDS


class Blob:
    """Bytes in memory."""

    def __init__(self, contents: bytes | memoryview) -> None:
        self.contents = contents

    def __reduce__(self) -> tuple[object, ...]:
        return Blob, (bytes(self.contents),)

    @property
    def size(self) -> int:
        return len(self.contents)

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.contents).digest()

    def part(self, start: int, stop: int) -> Blob:
        return Blob(memoryview(self.contents)[start:stop])

    def pieces(self) -> Iterator[memoryview]:
        """The contents, of which only the piece in hand need be in memory."""
        for start in range(0, len(self.contents), 16 * LARGE):
            piece = self.part(start, start + 16 * LARGE)
            yield memoryview(piece.contents)
            piece.release()

    def check_unchanged(self) -> None:
        pass

    def release(self) -> None:
        """Give back the memory that reading the contents took, if they can be read again."""


@unique
class MappedFile(Blob):
    """A mapping costs no memory, and lasts when its file is deleted or replaced. Only a write changes it."""

    path: Path
    stamp: Stamp
    is_settled: bool
    mapping: FileMapping
    start: int
    contents: memoryview

    @classmethod
    def of(cls, path: Path, file: BinaryIO) -> MappedFile:
        stamp, mapping = Stamp.of(file.fileno()), FileMapping(file)
        return cls(path, stamp, has_settled(stamp.changed), mapping, 0, mapping.contents)

    @cached_property
    def digest(self) -> bytes:
        """The cache remembers it by the file's stamp, so that a warm start need not read the file."""
        name = cache.name_for("digest", str(self.path), self.stamp, self.start, len(self.contents))
        digest = cache.read(name)
        if digest is None:
            self.check_unchanged()
            digest = self._hash()
            self.check_unchanged()  # A compilation may have read the file meanwhile.
            if self.is_settled:
                cache.write(name, digest)
        return digest

    def part(self, start: int, stop: int) -> MappedFile:
        return replace(self, start=self.start + start, contents=self.contents[start:stop])

    def check_unchanged(self) -> None:
        """Only if the earlier digest is known can a file that was merely touched be told apart."""
        with suppress(OSError):
            now, then = Stamp.of(self.path), self.stamp
            if now == then or (now.device, now.inode) != (then.device, then.inode):
                return
            if now.size != then.size or (
                self._hash() != self.digest if "digest" in vars(self) else now.modified != then.modified
            ):
                raise ModelError(f"'{self.path}' has changed since it was opened. Open it again")

    def release(self) -> None:
        self.mapping.release(self.start, self.start + len(self.contents))

    def _hash(self) -> bytes:
        digest = hashlib.sha256()
        for piece in self.pieces():
            digest.update(piece)
        return digest.digest()


def open_file(path: Path, description: str) -> Blob:
    try:
        with open_to_read(path) as file:
            is_large = os.fstat(file.fileno()).st_size >= LARGE
            return MappedFile.of(path, file) if is_large else Blob(file.read())
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ModelError(f"cannot read {description}: {reason}") from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of any at this path only once all of it is on the disk."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"cannot write '{path}': it is not a plain file")
        _remove_abandoned_drafts(path.parent)
        with _draft(path.parent) as file:
            with suppress(OSError):
                os.chmod(file.name, stat.S_IMODE(path.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
            replace_file(Path(file.name), path, aside=_draft_path(path.parent))
    except OSError as error:
        raise InputError(f"cannot write '{path}': {error.strerror}") from None


@contextmanager
def _draft(folder: Path) -> Iterator[BinaryIO]:
    """A hidden file that is locked for as long as its writer lives, and removed unless it is renamed."""
    while True:
        draft = _draft_path(folder)
        try:
            with create_locked(draft) as file:
                if draft.exists():  # Another writer may have removed it before it was locked.
                    yield file
                    return
        finally:
            with suppress(OSError):
                draft.unlink()


def _draft_path(folder: Path) -> Path:
    return folder / f"{_DRAFT_PREFIX}{os.urandom(8).hex()}"


def _remove_abandoned_drafts(folder: Path) -> None:
    """A process that is killed leaves its draft behind, but loses its lock."""
    for draft in folder.glob(_DRAFT_PREFIX + "[0-9a-f]" * 16):
        with suppress(OSError):
            if draft.is_file():
                remove_unlocked(draft)


class ExternalData:
    """The files beside a model's own, if it has one. Each is opened once, when it is first asked for."""

    def __init__(self, model_path: Path | None, opened: Mapping[str, Blob] = {}) -> None:
        self.model_path, self.opened = model_path, dict(opened)

    def __getitem__(self, location: str) -> Blob:
        if location not in self.opened:
            path = self._locate(location)
            if not os.path.isfile(path):
                raise ModelError(f"its external data '{path}' is missing. Copy that along with the model")
            blob = open_file(path, f"'{path}'")
            if re.match(_LFS_POINTER, blob.contents):
                raise ModelError(f"'{path}' is {_IMPOSTORS[_LFS_POINTER]}")
            self.opened[location] = blob
        return self.opened[location]

    def _locate(self, location: str) -> Path:
        if self.model_path is None:
            raise ModelError(f"the model keeps data in {location!r}, so it must be given by its path")
        if "\0" in location or Path(location).anchor or ".." in Path(location).parts:
            raise ModelError(f"the external data {location!r} is not inside the model's folder")
        file = self.model_path.parent / location
        if not links.belongs_to(file, self.model_path):
            raise ModelError(f"the external data {location!r} is a link that leads out of the model's folder")
        return file


class HubData(ExternalData):
    """Those of a model on the Hub. Each is downloaded when it is first asked for."""

    def __init__(self, address: str) -> None:
        self._remote = hub.HubFile.at(address)
        self.downloaded = self._remote.download()
        super().__init__(self.downloaded)

    def _locate(self, location: str) -> Path:
        self._remote.beside(self.downloaded, location).download()
        return super()._locate(location)


@immutable
class ModelFiles:
    """A serialised `ModelProto`, and what it refers to. Every variant of a model starts from this."""

    model: Blob
    data: ExternalData
    description: str = "the model"

    def __post_init__(self) -> None:
        for pattern, nature in _IMPOSTORS.items():
            if re.match(pattern, self.model.contents[:1024], re.DOTALL):
                raise ModelError(f"{self.description} is not an ONNX model, but {nature}")

    @classmethod
    def open(cls, model: object) -> ModelFiles:
        if isinstance(model, str) and model.startswith(hub.SCHEME):
            data = HubData(model)
            return cls(open_file(data.downloaded, f"'{model}'"), data, f"'{model}'")
        if isinstance(model, str | os.PathLike):
            path = Path(model).absolute()
            return cls(open_file(path, f"'{model}'"), ExternalData(path), f"'{model}'")
        if not isinstance(model, bytes | bytearray | memoryview):
            from onnx import ModelProto

            if not isinstance(model, ModelProto):
                raise ModelError(f"a model must be a path, bytes or a ModelProto, not {type(model).__name__}")
            model = model.SerializeToString()
        return cls(Blob(bytes(model)), ExternalData(None))  # A copy, since the caller may change theirs.

    @property
    def blobs(self) -> list[Blob]:
        return [self.model, *self.data.opened.values()]

    @property
    def size(self) -> int:
        return sum(blob.size for blob in self.blobs)

    def check_unchanged(self) -> None:
        for blob in self.blobs:
            blob.check_unchanged()

    def release(self) -> None:
        for blob in self.blobs:
            blob.release()

    @contextmanager
    def releasing(self) -> Iterator[None]:
        """Release them all the while, so that a weight that is copied is not in memory twice."""
        is_done = threading.Event()

        def sweep() -> None:
            while not is_done.wait(SWEEP_SECONDS):
                self.release()

        if self.size >= 64 * LARGE:
            meanwhile(sweep, daemon=True)
        try:
            yield
        finally:
            is_done.set()
