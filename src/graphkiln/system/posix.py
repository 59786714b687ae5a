"""The system calls of Linux and macOS. `windows` has the same names."""

import ctypes
import fcntl
import mmap
import os
import shlex
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
libc.mmap.restype = ctypes.c_ssize_t
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

LIBRARIES = (libc,)
"""Where generated code finds the functions that it calls. This one is all that Python is linked to."""

_MADV_POPULATE_READ = 22
_PROTECTIONS = {"none": 0, "read": mmap.PROT_READ, "write": mmap.PROT_READ | mmap.PROT_WRITE}


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


# ---------------------------------------------------------------- pages


def map_file(descriptor: int, size: int) -> int:
    address = _checked(libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0))
    if hasattr(mmap, "MADV_HUGEPAGE"):
        libc.madvise(address, size, mmap.MADV_HUGEPAGE)
    return address


def unmap_file(address: int, size: int) -> None:
    libc.munmap(address, size)


def release_pages(address: int, size: int) -> None:
    libc.madvise(address, size, mmap.MADV_DONTNEED)


def populate_pages(address: int, size: int) -> None:
    """For Linux 5.14 and later. Unlike a read, it fails without a signal if the file system is full."""
    libc.madvise(address, size, _MADV_POPULATE_READ)


def fresh_pages(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def protect(address: int, size: int, access: str) -> bool:
    return not libc.mprotect(address, size, _PROTECTIONS[access])


def allocate_code(size: int) -> int:
    return _checked(libc.mmap(None, size, _PROTECTIONS["write"], mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0))


def make_executable(address: int, size: int) -> None:
    """On Arm, Linux also brings the instruction cache up to date."""
    _checked(libc.mprotect(address, size, mmap.PROT_READ | mmap.PROT_EXEC))


free_code = unmap_file


# ---------------------------------------------------------------- files


def open_to_read(path: Path) -> int:
    return os.open(path, os.O_RDONLY)


def create_locked(path: Path, permissions: int) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, permissions)
    with suppress(OSError):  # Where there are no locks, no file is taken for unlocked either.
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor


def remove_unlocked(path: Path) -> None:
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        path.unlink()


def replace_file(source: Path, destination: Path, aside: Path) -> None:
    os.replace(source, destination)


def change_time(file: Path | str | int, status: os.stat_result) -> int:
    return status.st_ctime_ns


def is_ours(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid()


def others_may_write(status: os.stat_result) -> bool:
    return bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


# ---------------------------------------------------------------- threads and processes

at_fork = os.register_at_fork
command_line = shlex.join


def replace_process(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    os.execvpe(command[0], list(command), environment)
