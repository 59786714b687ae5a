"""Compiled functions, as the cache keeps them. Loading them needs nothing else of this package."""

import struct

from graphkiln.ir.immutable import immutable

ZERO_BYTES = 1 << 14
"""The size of `zeros`, which any function may read."""
POINTER = struct.Struct("<q")
"""The word at a fixup."""


@immutable
class Image:
    """Linked code, which runs from the start of any page once its fixups are made."""

    contents: bytes
    fixups: tuple[tuple[int, str | None], ...]
    """The words to which an address has to be added: that of a function of the system, or the image's own."""
    entries: tuple[int, ...]
    """Where the functions start that were asked for."""


@immutable
class ObjectFiles:
    """Code in a format that only LLVM can link."""

    objects: tuple[bytes, ...]
    entries: tuple[str, ...]
    """The names of the functions that were asked for. The other objects are for what those call."""


MachineCode = Image | ObjectFiles
