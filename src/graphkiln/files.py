"""The bytes of a model and of its external data. They can be opened and told apart without `onnx`."""

from __future__ import annotations

import hashlib
import mmap
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from graphkiln import cache
from graphkiln.errors import ModelError

LARGE = 1 << 20
"""A file of this many bytes is mapped, and a smaller one is read."""
SETTLED_NANOSECONDS = 2 * 10**9
"""File times are coarse. Until a file is this old, another write might leave them as they are."""


class Stamp(NamedTuple):
    device: int
    inode: int
    size: int
    modified: int
    changed: int
    """Unlike the time of modification, no program can set this one back."""

    @classmethod
    def of(cls, status: os.stat_result) -> Stamp:
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Blob:
    """Bytes in memory."""

    def __init__(self, contents: bytes | mmap.mmap) -> None:
        self.contents = contents

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.contents).digest()

    def check_unchanged(self) -> None:
        pass

    def release(self) -> None:
        """Give back the memory that reading the contents took, if they can be read again."""


class MappedFile(Blob):
    """A mapping costs no memory, and lasts when its file is deleted or replaced. Only a write changes it."""

    contents: mmap.mmap

    def __init__(self, path: Path, descriptor: int) -> None:
        self._path, self._stamp = path, Stamp.of(os.fstat(descriptor))
        self._is_settled = time.time_ns() - self._stamp.changed > SETTLED_NANOSECONDS
        super().__init__(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))

    @cached_property
    def digest(self) -> bytes:
        """The cache remembers it by the file's stamp, so that a warm start need not read the file."""
        name = cache.name_for("digest", str(self._path), self._stamp)
        digest = cache.read(name)
        if digest is None:
            digest = self._hash()
            if self._is_settled:
                cache.write(name, digest)
        return digest

    def check_unchanged(self) -> None:
        with suppress(OSError):
            now, then = Stamp.of(self._path.stat()), self._stamp
            is_touched = now != then and (now.device, now.inode) == (then.device, then.inode)
            if is_touched and (now.size != then.size or self._hash() != self.digest):
                raise ModelError(f"'{self._path}' has changed since it was opened. Compile it again")

    def release(self) -> None:
        self.contents.madvise(mmap.MADV_DONTNEED)

    def _hash(self) -> bytes:
        digest, step = hashlib.sha256(), 16 * LARGE
        for start in range(0, len(self.contents), step):
            digest.update(memoryview(self.contents)[start : start + step])
            self.release()
        return digest.digest()


def _open(path: Path, description: str) -> Blob:
    try:
        with path.open("rb") as file:
            is_large = os.fstat(file.fileno()).st_size >= LARGE
            return MappedFile(path, file.fileno()) if is_large else Blob(file.read())
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ModelError(f"cannot read {description}: {reason}") from None


class ExternalData:
    """The files beside a model's own, if it has one. Each is opened once, when it is first asked for."""

    def __init__(self, model_path: Path | None) -> None:
        self.model_path = model_path
        self.opened: dict[str, Blob] = {}

    def __getitem__(self, location: str) -> Blob:
        if location not in self.opened:
            path = self._locate(location)
            self.opened[location] = _open(path, f"'{path}'")
        return self.opened[location]

    def _locate(self, location: str) -> Path:
        if self.model_path is None:
            raise ModelError(f"the model keeps data in {location!r}, so it must be given by its path")
        if "\0" in location or Path(location).is_absolute() or ".." in Path(location).parts:
            raise ModelError(f"the external data {location!r} is not inside the model's folder")
        file = self.model_path.parent / location
        # In a Hugging Face cache both files are links into one folder of blobs.
        homes = os.path.realpath(self.model_path.parent), Path(os.path.realpath(self.model_path)).parent
        if not any(Path(os.path.realpath(file)).is_relative_to(home) for home in homes):
            raise ModelError(f"the external data {location!r} is a link that leads out of the model's folder")
        return file


@dataclass(frozen=True)
class ModelFiles:
    """A serialised `ModelProto`, and what it refers to. Every variant of a model starts from this."""

    model: Blob
    data: ExternalData
    description: str = "the model"

    @classmethod
    def open(cls, model: object) -> ModelFiles:
        if isinstance(model, str | os.PathLike):
            path = Path(model).absolute()
            return cls(_open(path, f"'{model}'"), ExternalData(path), f"'{model}'")
        if not isinstance(model, bytes | bytearray | memoryview):
            from onnx import ModelProto

            if not isinstance(model, ModelProto):
                raise ModelError(f"a model must be a path, bytes or a ModelProto, not {type(model).__name__}")
            model = model.SerializeToString()
        return cls(Blob(bytes(model)), ExternalData(None))  # A copy, since the caller may change theirs.

    @property
    def blobs(self) -> list[Blob]:
        return [self.model, *self.data.opened.values()]

    def check_unchanged(self) -> None:
        for blob in self.blobs:
            blob.check_unchanged()

    def release(self) -> None:
        for blob in self.blobs:
            blob.release()
