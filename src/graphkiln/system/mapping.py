"""Maps files into memory without keeping them open, and protects pages.

Until Python 3.13, each `mmap.mmap` holds a file descriptor, and most processes may have only 1,024.
"""

import ctypes
import mmap
import os
import weakref
from typing import BinaryIO, Literal

PAGE_BYTES = mmap.PAGESIZE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = _libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class FileMapping:
    """A whole file, read-only. It stays mapped until no view of `contents` is left."""

    def __init__(self, file: BinaryIO) -> None:
        size = os.fstat(file.fileno()).st_size
        self._address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if self._address == -1:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        pages = (ctypes.c_ubyte * size).from_address(self._address)
        # A daemon thread may still read the pages while the interpreter exits.
        weakref.finalize(pages, _libc.munmap, self._address, size).atexit = False
        self.contents = memoryview(pages).cast("B").toreadonly()
        if hasattr(mmap, "MADV_HUGEPAGE"):
            _libc.madvise(self._address, size, mmap.MADV_HUGEPAGE)

    def release(self, start: int, stop: int) -> None:
        """Take these bytes out of resident memory, until they are next read."""
        start, stop = start - start % PAGE_BYTES, min(stop, len(self.contents))
        if start < stop:
            _libc.madvise(self._address + start, stop - start, mmap.MADV_DONTNEED)


def fresh_pages(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def protect(address: int, size: int, access: Literal["none", "read", "write"]) -> bool:
    """Whether the system agreed. Each call may add to the mappings of the process, which are limited."""
    flags = {"none": 0, "read": mmap.PROT_READ, "write": mmap.PROT_READ | mmap.PROT_WRITE}[access]
    return not _libc.mprotect(address, size, flags)
