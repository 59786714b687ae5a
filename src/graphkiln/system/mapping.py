"""Maps files into memory without keeping them open, and protects pages.

Until Python 3.13, each `mmap.mmap` holds a file descriptor, and most processes may have only 1,024.
"""

import ctypes
import mmap
import os
import re
import sys
import weakref
from pathlib import Path
from typing import BinaryIO, Literal

from graphkiln.system import calls

PAGE_BYTES = mmap.PAGESIZE
CAN_PREFAULT = sys.platform == "linux"


class FileMapping:
    """A whole file, read-only. It stays mapped until no view of `contents` is left."""

    def __init__(self, file: BinaryIO) -> None:
        size = os.fstat(file.fileno()).st_size
        self._address = calls.map_file(file.fileno(), size)
        pages = (ctypes.c_ubyte * size).from_address(self._address)
        # A daemon thread may still read the pages while the interpreter exits.
        weakref.finalize(pages, calls.unmap_file, self._address, size).atexit = False
        self.contents = memoryview(pages).cast("B").toreadonly()

    def release(self, start: int, stop: int) -> None:
        """Take these bytes out of resident memory, until they are next read."""
        start, stop = start - start % PAGE_BYTES, min(stop, len(self.contents))
        if start < stop:
            calls.release_pages(self._address + start, stop - start)

    def prefault(self, start: int, stop: int) -> None:
        """Have the page cache hold these bytes, from the start of a page. They do not stay resident here."""
        if sys.platform == "linux":
            calls.populate_pages(self._address + start, min(stop, len(self.contents)) - start)
            self.release(start, stop)


def fresh_pages(size: int) -> mmap.mmap:
    return calls.fresh_pages(size)


def protect(address: int, size: int, access: Literal["none", "read", "write"]) -> bool:
    """Whether the system agreed. Each call may add to the mappings of the process, which are limited."""
    return calls.protect(address, size, access)


def is_private_file(address: int) -> bool:
    """Whether an address is known to lie in a copy-on-write mapping of a file. Only Linux says."""
    if sys.platform != "linux":
        return False
    mappings = re.findall(rb"(?m)^(\w+)-(\w+) ...p \S+ \S+ [1-9]", Path("/proc/self/maps").read_bytes())
    return any(int(start, 16) <= address < int(stop, 16) for start, stop in mappings)
