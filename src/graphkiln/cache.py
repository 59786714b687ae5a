"""The folder in which work is kept from one process to the next.

An entry is a file that is named after a digest of all that decides its contents, so it is never out of date.
It appears all at once, and is checked whenever it is read. Nothing here fails: an entry that is damaged or
cannot be written is an entry that is missing.
"""

import hashlib
import math
import mmap
import os
import re
import secrets
import stat
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import platformdirs

from graphkiln.errors import InputError

DEFAULT_MEGABYTES = 8000
MOST_ENTRIES = 20_000
ABANDONED_SECONDS = 3600
"""An entry that has been unfinished for this long was left by a process that died."""
HUGE_PAGE = 2 << 20

_OUR_NAMES = re.compile(r"graphkiln-(?P<kind>[a-z]+)-[0-9a-f]{64}(?P<unfinished>\.[0-9a-f]{16})?")
_untrimmed_bytes = math.inf


def folder() -> Path:
    return Path(os.environ.get("GRAPHKILN_CACHE") or platformdirs.user_cache_dir("graphkiln"))


def capacity() -> int:
    """In bytes."""
    megabytes = os.environ.get("GRAPHKILN_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise InputError(f"GRAPHKILN_CACHE_MB must be a whole number of megabytes, not {megabytes!r}")
    return int(megabytes) * 10**6


def name_for(kind: str, *parts: object) -> str:
    """The name of the entry whose contents these parts decide. The `repr` of each must say all about it."""
    return f"graphkiln-{kind}-{hashlib.sha256(ascii(parts).encode()).hexdigest()}"


# ---------------------------------------------------------------- small entries, which are read


def read(name: str) -> bytes | None:
    with suppress(OSError), _opened(name) as file:
        checksum, contents = file.read(hashlib.sha256().digest_size), file.read()
        if checksum == _checksum(name, contents):
            return contents
    return None


def write(name: str, contents: bytes) -> None:
    with suppress(OSError), _draft(name, len(contents)) as file:
        file.write(_checksum(name, contents) + contents)
        _publish(file, name)


def _checksum(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


# ---------------------------------------------------------------- blocks, which are mapped


@dataclass(frozen=True)
class Block:
    """Says which block is meant. Blocks of one owner that have the same contents are one entry."""

    owner: str
    size: int
    checksum: int

    @property
    def name(self) -> str:
        return name_for("weights", self)


def write_block(owner: str, size: int, pieces: Iterable[memoryview]) -> tuple[Block, mmap.mmap] | None:
    """Store bytes that are made a piece at a time, and map them."""
    block = Block(owner, size, 0)
    with suppress(OSError), _draft(block.name, size) as file:
        for page in in_chunks(pieces, HUGE_PAGE):
            file.write(page)
            block = replace(block, checksum=zlib.crc32(page, block.checksum))
        _publish(file, block.name)
        return block, map_file(file)
    return None


def read_block(block: Block) -> mmap.mmap | None:
    with suppress(OSError, ValueError), _opened(block.name) as file:
        mapping, checksum = map_file(file), 0
        for start in range(0, len(mapping), HUGE_PAGE):
            checksum = zlib.crc32(memoryview(mapping)[start : start + HUGE_PAGE], checksum)
            mapping.madvise(mmap.MADV_DONTNEED, start, HUGE_PAGE)  # Only what a run reads need be resident.
        if (len(mapping), checksum) == (block.size, block.checksum):
            return mapping
    return None


def in_chunks(pieces: Iterable[memoryview], size: int) -> Iterator[memoryview]:
    """The same bytes, cut anew. Linux can keep a file in huge pages only if it is written in whole ones."""
    chunk, filled = memoryview(bytearray(size)), 0
    for piece in pieces:
        while part := piece[: size - filled]:
            chunk[filled : filled + len(part)] = part
            piece, filled = piece[len(part) :], (filled + len(part)) % size
            if not filled:
                yield chunk
    yield chunk[:filled]


def map_file(file: BinaryIO) -> mmap.mmap:
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with suppress(OSError, AttributeError):  # Not every system has huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


# ---------------------------------------------------------------- files


@contextmanager
def _opened(name: str) -> Iterator[BinaryIO]:
    """Entries hold native code, so one that another user could have written is refused."""
    with (folder() / name).open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(name)
        with suppress(OSError):
            os.utime(file.fileno())  # It is now the last to be dropped.
        yield file


@contextmanager
def _draft(name: str, size: int) -> Iterator[BinaryIO]:
    """A new private file, which is removed again unless it is published."""
    global _untrimmed_bytes
    if size > capacity():
        raise OSError(f"{name} is larger than the cache")
    folder().mkdir(0o700, parents=True, exist_ok=True)
    _untrimmed_bytes += size
    if _untrimmed_bytes > min(capacity() // 100, 10**6):  # Listing the folder for every kernel would be slow.
        _untrimmed_bytes = 0
        _trim(capacity() - size)
    path = folder() / f"{name}.{secrets.token_hex(8)}"
    try:
        with open(path, "x+b", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            yield file
    finally:
        path.unlink(missing_ok=True)


def _publish(draft: BinaryIO, name: str) -> None:
    draft.flush()
    os.replace(draft.name, folder() / name)


# ---------------------------------------------------------------- upkeep


class Entry(NamedTuple):
    last_used: float
    path: Path
    kind: str
    size: int


def entries() -> list[Entry]:
    """The most recently used comes first. Whatever else the folder holds is none of our business."""
    found = []
    with suppress(OSError):
        for item in os.scandir(folder()):
            if (match := _OUR_NAMES.fullmatch(item.name)) and item.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    status, kind = item.stat(), "unfinished" if match["unfinished"] else match["kind"]
                    found.append(Entry(status.st_mtime, Path(item), kind, status.st_size))
    return sorted(found, reverse=True)


def _trim(room: int) -> None:
    for number, entry in enumerate(entries()):
        room -= entry.size
        is_abandoned = entry.kind == "unfinished" and time.time() - entry.last_used > ABANDONED_SECONDS
        if room < 0 or number >= MOST_ENTRIES or is_abandoned:
            with suppress(OSError):
                entry.path.unlink()
