"""Tells one state of a package's source from another, wherever it is installed."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from graphkiln.storage import cache
from graphkiln.storage.files import has_settled
from graphkiln.system.files import change_time


class SourceDigest:
    """As for a model's file, the cache can keep its digest by the files' times, so that they are not read."""

    def __init__(self, package: Path) -> None:
        stamps = sorted(_stamps(str(package)))
        self._name = cache.name_for("digest", stamps)
        known = cache.read(self._name)
        self._is_worth_keeping = not known and has_settled(max(changed for *_, changed in stamps))
        self.digest = known or _hash(str(package), [path for path, *_ in stamps])

    def remember(self) -> None:
        if self._is_worth_keeping:
            self._is_worth_keeping = False
            cache.write(self._name, self.digest)


def _hash(package: str, paths: list[str]) -> bytes:
    digest = hashlib.sha256()
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            text = file.read()
        digest.update(f"{path.removeprefix(package)} {len(text)}\n".encode() + text)
    return digest.digest()


def _stamps(folder: str) -> Iterator[tuple[str, int, int, int, int]]:
    for item in os.scandir(folder):
        if item.name.endswith(".py"):
            status = item.stat()
            yield item.path, status.st_ino, status.st_size, status.st_mtime_ns, change_time(item.path, status)
        elif item.name != "__pycache__" and item.is_dir():
            yield from _stamps(item.path)
