"""Writes a large file so that it can be mapped in huge pages, and with the help of idle cores."""

import os
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import BinaryIO

from graphkiln.system.mapping import CAN_PREFAULT, FileMapping
from graphkiln.system.parallel import in_parallel

HUGE_PAGE = 2 << 20
MAX_WRITERS = 4


def in_chunks(pieces: Iterable[memoryview], size: int) -> Iterator[memoryview]:
    """The same bytes, cut anew. Linux can keep a file in huge pages only if it is written in whole ones."""
    chunk, filled = memoryview(bytearray(size)), 0
    for piece in pieces:
        while part := piece[: size - filled]:
            if len(part) == size:  # It is a whole chunk where it lies.
                piece = piece[size:]
                yield part
                continue
            chunk[filled : filled + len(part)] = part
            piece, filled = piece[len(part) :], (filled + len(part)) % size
            if not filled:
                yield chunk
    yield chunk[:filled]


def fill(file: BinaryIO, size: int, pieces: Iterable[memoryview], threads: int) -> int:
    """Write `size` bytes to an empty file, and return their CRC-32.

    In a virtual machine the first touch of memory can take ten times as long as the write itself. Writes to
    one file take turns, so the other threads only fault its pages in, from the far end.
    """
    untouched, checksum = deque(range(0, size, HUGE_PAGE)), 0

    def write() -> OSError | None:
        """An error is returned, since one that is raised would stop all the jobs around this one."""
        nonlocal checksum
        try:
            for page in in_chunks(pieces, HUGE_PAGE):
                with suppress(IndexError):
                    untouched.popleft()
                file.write(page)
                checksum = zlib.crc32(page, checksum)
        except OSError as error:
            return error
        finally:
            untouched.clear()
        return None

    def prefault(mapping: FileMapping) -> None:
        with suppress(IndexError):
            while True:
                mapping.prefault(start := untouched.pop(), start + HUGE_PAGE)

    helpers = []
    if CAN_PREFAULT and (count := min(threads, MAX_WRITERS, size // HUGE_PAGE)) > 1:
        os.ftruncate(file.fileno(), size)
        helpers = [partial(prefault, FileMapping(file))] * (count - 1)
    if error := in_parallel([write, *helpers], threads)[0]:
        raise error
    return checksum
