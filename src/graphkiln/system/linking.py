"""The format that a system's object files have, and the functions that generated code may call."""

import ctypes
from typing import Literal

from graphkiln.errors import UnsupportedError
from graphkiln.system import calls


def system_of(triple: str) -> Literal["linux", "macos", "windows"]:
    return "windows" if "-windows" in triple else "macos" if "-apple-" in triple else "linux"


def object_triple(triple: str) -> str:
    """Code for Windows has its calling convention and stack probes, but comes as ELF for our linker."""
    return f"{triple}-elf" if system_of(triple) == "windows" else triple


def address_of_function(name: str) -> int:
    for library in calls.LIBRARIES:
        if function := getattr(library, name, None):
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    raise UnsupportedError(f"generated code calls {name}, which this system's C library lacks")
