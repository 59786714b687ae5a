"""Who owns a file, who may write to it, and whether its writer is still alive."""

import fcntl
import os
import stat
from typing import BinaryIO


def is_ours(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid()


def others_may_write(status: os.stat_result) -> bool:
    return bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def lock(file: BinaryIO) -> None:
    """Until the file is closed, or this process ends in any way."""
    fcntl.flock(file, fcntl.LOCK_EX)


def require_unlocked(file: BinaryIO) -> None:
    """Raises `OSError` if another writer has the file locked. None can lock it until it is closed."""
    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
