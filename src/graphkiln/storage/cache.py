"""The folder in which work is kept from one process to the next.

An entry is a file that is named after a digest of all that decides its contents, so it is never out of date.
It appears all at once, and is checked whenever it is read. Nothing here fails: an entry that is damaged or
cannot be written is an entry that is missing.
"""

import hashlib
import math
import os
import re
import time
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

from graphkiln.errors import InputError
from graphkiln.ir.immutable import immutable
from graphkiln.storage.bulk import HUGE_PAGE, fill
from graphkiln.system.files import create_locked, is_ours, open_to_read, others_may_write, replace_file
from graphkiln.system.mapping import FileMapping

DEFAULT_MEGABYTES = 8000
MAX_ENTRIES = 20_000
ABANDONED_SECONDS = 3600
"""An entry that has been unfinished for this long was left by a process that died."""

_OUR_NAMES = re.compile(r"graphkiln-(?P<kind>[a-z]+)-[0-9a-f]{64}(?P<unfinished>\.[0-9a-f]{16})?")
_untrimmed_bytes = math.inf
_warned: dict[Path, object] = {}
"""The folders about which there has been a warning."""


def folder() -> Path:
    """A variable that no shell has set, as in a Dockerfile, may still start with a tilde."""
    return Path(os.path.expanduser(os.environ.get("GRAPHKILN_CACHE") or _usual_folder()))


def _usual_folder() -> str:
    import platformdirs  # It brings `tempfile` and `shutil` along, which a warm start has no other use for.

    return platformdirs.user_cache_dir("graphkiln")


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


@immutable
class CachedWeights:
    """Says which block is meant. Blocks of one owner that have the same contents are one entry."""

    owner: str
    size: int
    checksum: int

    @property
    def name(self) -> str:
        return name_for("weights", self)


def write_weights(
    owner: str, size: int, pieces: Iterable[memoryview], threads: int = 1
) -> tuple[CachedWeights, FileMapping] | None:
    """Store bytes that are made a piece at a time, and map them."""
    weights = CachedWeights(owner, size, 0)
    with suppress(OSError), _draft(weights.name, size) as file:
        weights = replace(weights, checksum=fill(file, size, pieces, threads))
        _publish(file, weights.name)
        return weights, FileMapping(file)
    return None


def read_weights(weights: CachedWeights) -> FileMapping | None:
    with suppress(OSError), _opened(weights.name) as file:
        mapping, checksum = FileMapping(file), 0
        for start in range(0, len(mapping.contents), HUGE_PAGE):
            checksum = zlib.crc32(mapping.contents[start : start + HUGE_PAGE], checksum)
            mapping.release(start, start + HUGE_PAGE)  # Only what a run reads need be resident.
        if (len(mapping.contents), checksum) == (weights.size, weights.checksum):
            return mapping
    return None


# ---------------------------------------------------------------- files


@contextmanager
def _opened(name: str) -> Iterator[BinaryIO]:
    """Entries hold native code, so one that another user could have written is refused."""
    with _reporting_owner(folder() / name), open_to_read(folder() / name) as file:
        status = os.fstat(file.fileno())
        if not is_ours(status):
            raise PermissionError(name)
        if others_may_write(status):
            _warn_once("other users may write to its entries", "run `chmod -R go-w` on it")
            raise PermissionError(name)
        with suppress(OSError):
            os.utime(file.name)  # It is now the last to be dropped.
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
    path = _unfinished(name)
    try:
        with _reporting_owner(folder() / name), create_locked(path, 0o600) as file:
            yield file
    finally:
        path.unlink(missing_ok=True)


def _publish(draft: BinaryIO, name: str) -> None:
    draft.flush()
    replace_file(Path(draft.name), folder() / name, aside=_unfinished(name))


def _unfinished(name: str) -> Path:
    return folder() / f"{name}.{os.urandom(8).hex()}"


@contextmanager
def _reporting_owner(path: Path) -> Iterator[None]:
    """Warn if access is denied, and the nearest part of the path that can be seen is another user's."""
    try:
        yield
    except PermissionError:
        nearest = next(part for part in (path, *path.parents) if os.path.exists(part))
        if not is_ours(status := nearest.stat()):
            _warn_once(
                f"'{nearest}' belongs to another user (uid {status.st_uid})",
                "change its owner with `chown -R`",
            )
        raise


def _warn_once(cause: str, remedy: str) -> None:
    if _warned.setdefault(folder(), ours := object()) is ours:  # Of several threads, only one finds its own.
        warnings.warn(
            f"entries of the cache '{folder()}' are ignored, because {cause}. Models will take longer to "
            f"start. Set GRAPHKILN_CACHE to a folder of your own, or {remedy}",
            stacklevel=1,
        )


# ---------------------------------------------------------------- upkeep


class Entry(NamedTuple):
    last_used: float
    path: Path
    kind: str
    size: int


def entries() -> list[Entry]:
    """The most recently used comes first. Whatever else the folder holds is none of our business."""
    found = []
    with suppress(OSError), _reporting_owner(folder()):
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
        if room < 0 or number >= MAX_ENTRIES or is_abandoned:
            with suppress(OSError):
                entry.path.unlink()
