"""The frame of a saved file: a header, a body of sections, an index in JSON and a footer.

docs/saved-models.md gives the layout. Every later release must read what this one writes.
"""

import hashlib
import json
import struct
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO, TypeAlias

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.storage.bulk import in_chunks
from graphkiln.storage.files import SAVED_MAGIC, Blob
from graphkiln.system.parallel import in_parallel

VERSION = 1
HEADER = struct.Struct("<8sQ")
FOOTER = struct.Struct("<Q32s")
ALIGNMENT = 64
CHUNK = 2 << 20
"""Each checksum covers this many bytes, so that threads can share the checking."""

Section: TypeAlias = tuple[int, int]
"""The offsets at which a section starts and stops."""


class Writer:
    def __init__(self) -> None:
        self._blobs, self._size = [Blob(HEADER.pack(SAVED_MAGIC, VERSION))], HEADER.size

    def add(self, section: Blob) -> Section:
        padding = bytes(-self._size % ALIGNMENT)
        start = self._size + len(padding)
        self._blobs += [Blob(padding), section]
        self._size = start + len(section.contents)
        return start, self._size

    def write(self, file: BinaryIO, index: dict[str, object]) -> None:
        checksums = []
        pieces = (piece for blob in self._blobs for piece in blob.pieces())
        for chunk in filter(len, in_chunks(pieces, CHUNK)):
            file.write(chunk)
            checksums.append(zlib.crc32(chunk))
        text = json.dumps(index | {"crc32": checksums}).encode()
        file.write(text + FOOTER.pack(len(text), hashlib.sha256(text).digest()))


class Reader:
    """Checks every byte of the file."""

    def __init__(self, file: Blob, description: str, threads: int) -> None:
        self._description, contents = description, file.contents
        if not SAVED_MAGIC.startswith(contents[: len(SAVED_MAGIC)]):
            raise ModelError(f"{description} is not a saved model. Give an ONNX model to `gk.compile`")
        if len(contents) < HEADER.size + FOOTER.size:
            raise self.damage("it is cut short")
        _, version = HEADER.unpack_from(contents)
        if version > VERSION:
            raise UnsupportedError(
                f"{description} has format version {version}, but this graphkiln reads only up to {VERSION}. "
                "Upgrade to a newer release"
            )
        length, digest = FOOTER.unpack(contents[-FOOTER.size :])
        body_size = len(contents) - FOOTER.size - length
        if body_size < HEADER.size or hashlib.sha256(contents[body_size : -FOOTER.size]).digest() != digest:
            raise self.damage("it is cut short, or its index fails its checksum")
        self._body = file.part(0, body_size)
        try:
            self.index: Any = json.loads(bytes(contents[body_size : -FOOTER.size]))
        except (ValueError, RecursionError):
            raise self.damage("its index is not JSON") from None
        checksums = in_parallel([partial(_checksum, chunk) for chunk in self._chunks()], threads)
        if not isinstance(self.index, dict) or checksums != self.index.get("crc32"):
            raise self.damage("its contents fail their checksums")

    def section(self, span: object) -> Blob:
        match span:
            case [int(start), int(stop)] if 0 <= start <= stop <= len(self._body.contents):
                return self._body.part(start, stop)
        raise self.damage("its index names a section that it does not hold")

    def damage(self, problem: str) -> ModelError:
        return ModelError(f"{self._description} is damaged: {problem}")

    def _chunks(self) -> Iterator[Blob]:
        return (self._body.part(start, start + CHUNK) for start in range(0, len(self._body.contents), CHUNK))


def _checksum(chunk: Blob) -> int:
    checksum = zlib.crc32(chunk.contents)
    chunk.release()
    return checksum
