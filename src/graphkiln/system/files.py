"""Files that can be renamed, replaced and removed while they are open, and who may write to them."""

import os
from pathlib import Path
from typing import BinaryIO

from graphkiln.system import calls


def open_to_read(path: Path) -> BinaryIO:
    return open(path, "rb", opener=lambda *_: calls.open_to_read(path))


def create_locked(path: Path, permissions: int = 0o666) -> BinaryIO:
    """A new file, which is locked until it is closed, or this process ends in any way."""
    return open(path, "x+b", opener=lambda *_: calls.create_locked(path, permissions))


def remove_unlocked(path: Path) -> None:
    """Raises `OSError` if the file's writer still has it locked."""
    calls.remove_unlocked(path)


def replace_file(source: Path, destination: Path, aside: Path) -> None:
    """Where a file in use cannot be removed, the old one is left under the name `aside`."""
    calls.replace_file(source, destination, aside)


def change_time(file: Path | str | int, status: os.stat_result) -> int:
    """In nanoseconds. Unlike the time of modification, copying or unpacking does not set it back."""
    return calls.change_time(file, status)


is_ours, others_may_write = calls.is_ours, calls.others_may_write
