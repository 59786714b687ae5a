"""The system calls of Windows, under the names that `posix` has."""

import sys

assert sys.platform == "win32"

import ctypes
import errno
import mmap
import msvcrt
import os
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_size_t, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR
from pathlib import Path
from typing import Any, NoReturn

GENERIC_READ, GENERIC_WRITE, DELETE = 1 << 31, 1 << 30, 1 << 16
FILE_FLAG_DELETE_ON_CLOSE = 1 << 26
FILE_SHARE_READ, FILE_SHARE_WRITE, FILE_SHARE_DELETE = 1, 2, 4
CREATE_NEW, OPEN_EXISTING = 1, 3
FILE_MAP_READ = 4
MEM_COMMIT, MEM_RESERVE, MEM_RELEASE, PAGE_EXECUTE_READ = 0x1000, 0x2000, 0x8000, 0x20
FILE_BASIC_INFO = 0
RELATION_CACHE, CACHE_INSTRUCTION = 2, 1
JOB_EXTENDED_LIMITS, JOB_SILENT_BREAKAWAY_OK, JOB_KILL_ON_CLOSE = 9, 0x1000, 0x2000
PROCESS_TERMINATE, PROCESS_SET_QUOTA, THIS_PROCESS = 1, 0x100, -1
TICKS_BEFORE_1970 = 116_444_736 * 10**9
"""File times count from 1601, in ticks of 100 ns."""

_PROTECTIONS = {"none": 1, "read": 2, "write": 4}
_SHARE_ALL = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE

libc = ctypes.CDLL("ucrtbase")
_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
LIBRARIES = libc, _kernel, ctypes.WinDLL("ntdll")
"""A search of the whole process might find the maths of msvcrt, an old libc that Windows also loads."""
for _name, _result, *_parameters in [
    ("AssignProcessToJobObject", BOOL, HANDLE, HANDLE),
    ("CloseHandle", BOOL, HANDLE),
    ("CreateFileMappingW", HANDLE, HANDLE, c_void_p, DWORD, DWORD, DWORD, LPCWSTR),
    ("CreateFileW", ctypes.c_ssize_t, LPCWSTR, DWORD, DWORD, c_void_p, DWORD, DWORD, HANDLE),
    ("CreateJobObjectW", HANDLE, c_void_p, LPCWSTR),
    ("FlushInstructionCache", BOOL, HANDLE, c_void_p, c_size_t),
    ("GetFileInformationByHandleEx", BOOL, HANDLE, ctypes.c_int, c_void_p, DWORD),
    ("MapViewOfFile", c_void_p, HANDLE, DWORD, DWORD, DWORD, c_size_t),
    ("OpenProcess", HANDLE, DWORD, BOOL, DWORD),
    ("SetInformationJobObject", BOOL, HANDLE, ctypes.c_int, c_void_p, DWORD),
    ("UnmapViewOfFile", BOOL, c_void_p),
    ("VirtualAlloc", c_void_p, c_void_p, c_size_t, DWORD, DWORD),
    ("VirtualFree", BOOL, c_void_p, c_size_t, DWORD),
    ("VirtualProtect", BOOL, c_void_p, c_size_t, DWORD, c_void_p),
    ("VirtualUnlock", BOOL, c_void_p, c_size_t),
]:
    _function: Any = getattr(_kernel, _name)
    _function.restype, _function.argtypes = _result, _parameters


def _checked(result: int | None) -> int:
    if not result or result == -1:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


@contextmanager
def _closing(handle: int | None) -> Iterator[int]:
    handle = _checked(handle)
    try:
        yield handle
    finally:
        _kernel.CloseHandle(handle)


# ---------------------------------------------------------------- pages


def map_file(descriptor: int, size: int) -> int:
    file = msvcrt.get_osfhandle(descriptor)
    with _closing(_kernel.CreateFileMappingW(file, None, _PROTECTIONS["read"], 0, 0, None)) as section:
        return _checked(_kernel.MapViewOfFile(section, FILE_MAP_READ, 0, 0, size))


def unmap_file(address: int, size: int) -> None:
    _kernel.UnmapViewOfFile(address)


def release_pages(address: int, size: int) -> None:
    _kernel.VirtualUnlock(address, size)  # Pages that were never locked leave the working set.


def fresh_pages(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size)


def protect(address: int, size: int, access: str) -> bool:
    return not size or bool(_kernel.VirtualProtect(address, size, _PROTECTIONS[access], byref(DWORD())))


def allocate_code(size: int) -> int:
    """What `mmap` gives can never be made executable."""
    return _checked(_kernel.VirtualAlloc(None, size, MEM_COMMIT | MEM_RESERVE, _PROTECTIONS["write"]))


def make_executable(address: int, size: int) -> None:
    _checked(_kernel.VirtualProtect(address, size, PAGE_EXECUTE_READ, byref(DWORD())))
    _kernel.FlushInstructionCache(THIS_PROCESS, address, size)


def free_code(address: int, size: int) -> None:
    _kernel.VirtualFree(address, 0, MEM_RELEASE)


def uncommitted_bytes() -> int:
    """What is left of the memory and the page file, within the limit of the process's job."""
    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which begins with its own size
    _checked(_kernel.GlobalMemoryStatusEx(status))
    return int(status[4])


# ---------------------------------------------------------------- files


def _open(path: Path | str, access: int, sharing: int, creation: int, flags: int = 0) -> int:
    """While Python's own `open` has a file, nobody can rename or delete it."""
    if "\0" in str(path):
        raise ValueError("embedded null byte")
    handle: int = _kernel.CreateFileW(str(path), access, sharing, None, creation, flags, None)
    if handle == -1:
        error = ctypes.WinError(ctypes.get_last_error())
        error.filename = str(path)
        if error.errno == errno.ENOENT:
            error.strerror = os.strerror(errno.ENOENT)  # As `open` words it.
        raise error
    return handle


def open_to_read(path: Path) -> int:
    return msvcrt.open_osfhandle(_open(path, GENERIC_READ, _SHARE_ALL, OPEN_EXISTING), os.O_NOINHERIT)


def create_locked(path: Path, permissions: int) -> int:
    """The lock is that nobody else may open it to write. Its permissions come from its folder."""
    handle = _open(path, GENERIC_READ | GENERIC_WRITE, FILE_SHARE_READ | FILE_SHARE_DELETE, CREATE_NEW)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def remove_unlocked(path: Path) -> None:
    _kernel.CloseHandle(_open(path, GENERIC_WRITE, _SHARE_ALL, OPEN_EXISTING))
    path.unlink()


def replace_file(source: Path, destination: Path, aside: Path) -> None:
    """A file that is open or mapped cannot be replaced, but it can be renamed, and go when it is let go."""
    try:
        os.replace(source, destination)
    except PermissionError:
        if not destination.is_file():
            raise
        with suppress(FileNotFoundError):  # Another writer has just done the same.
            os.rename(destination, aside)
        try:
            os.rename(source, destination)
        except FileExistsError:
            source.unlink()  # Another writer came in between, and counts as the later one.
        except OSError:
            os.rename(aside, destination)
            raise
        with suppress(OSError):
            aside.chmod(stat.S_IWRITE)
            _kernel.CloseHandle(_open(aside, DELETE, _SHARE_ALL, OPEN_EXISTING, FILE_FLAG_DELETE_ON_CLOSE))


def change_time(file: Path | str | int, status: os.stat_result) -> int:
    """Here `st_ctime` is when the file was made. NTFS keeps the time of change too, and FAT gives 0."""
    if isinstance(file, int):
        return max(_change_time(msvcrt.get_osfhandle(file)), status.st_mtime_ns)
    with _closing(_open(file, 0, _SHARE_ALL, OPEN_EXISTING)) as handle:
        return max(_change_time(handle), status.st_mtime_ns)


def _change_time(handle: int) -> int:
    info = (ctypes.c_int64 * 5)()  # When it was made, read, written and changed, and its attributes
    _checked(_kernel.GetFileInformationByHandleEx(handle, FILE_BASIC_INFO, info, ctypes.sizeof(info)))
    return 100 * (int(info[3]) - TICKS_BEFORE_1970)


def is_ours(status: os.stat_result) -> bool:
    """`stat` tells nothing of access lists. That of the user's profile keeps others out of the cache."""
    return True


def others_may_write(status: os.stat_result) -> bool:
    return False


# ---------------------------------------------------------------- threads and processes


def at_fork(**hooks: Callable[[], None]) -> None:
    """There are no forks."""


def command_line(words: Sequence[str]) -> str:
    from subprocess import list2cmdline

    return list2cmdline(words)


def replace_process(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """No process can become another. This one waits for a child, and takes it along if it is killed."""
    import shutil
    import signal
    import subprocess

    for number in signal.SIGINT, signal.SIGBREAK:
        signal.signal(number, lambda *_: None)  # The console tells the child too.
    job = _kernel.CreateJobObjectW(None, None)
    limits = (DWORD * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
    limits[4] = JOB_KILL_ON_CLOSE | JOB_SILENT_BREAKAWAY_OK
    _kernel.SetInformationJobObject(job, JOB_EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
    child = subprocess.Popen([shutil.which(command[0]) or command[0], *command[1:]], env=environment)
    _kernel.AssignProcessToJobObject(
        job, _kernel.OpenProcess(PROCESS_TERMINATE | PROCESS_SET_QUOTA, False, child.pid)
    )
    sys.exit(ctypes.c_int32(child.wait()).value)


# ---------------------------------------------------------------- the processor


class _Relation(ctypes.Structure):
    """SYSTEM_LOGICAL_PROCESSOR_INFORMATION, as it describes a cache."""

    _fields_ = (
        ("cores", c_size_t),
        ("relation", ctypes.c_uint64),
        ("level", ctypes.c_uint8),
        ("ways", ctypes.c_uint8),
        ("line", ctypes.c_uint16),
        ("size", DWORD),
        ("kind", ctypes.c_uint64),
    )


def data_caches() -> dict[int, int]:
    size = DWORD()
    _kernel.GetLogicalProcessorInformation(None, byref(size))
    relations = (_Relation * (size.value // ctypes.sizeof(_Relation)))()
    _kernel.GetLogicalProcessorInformation(relations, byref(size))
    return {
        each.level: each.size // each.cores.bit_count()
        for each in relations
        if each.relation == RELATION_CACHE and each.kind != CACHE_INSTRUCTION and each.cores & 1 and each.size
    }
