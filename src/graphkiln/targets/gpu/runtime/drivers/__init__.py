"""All that the target asks of a GPU. Nothing outside this package knows whose GPU it is."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from graphkiln.errors import Error, UnsupportedError
from graphkiln.targets.gpu.runtime.binary import Candidate

HIDDEN_ARGUMENTS = 0, 0
"""Triton gives each kernel two more pointers, to scratch memory that ours do not use."""


class OutOfMemory(Error):
    pass


@dataclass(frozen=True)
class Call:
    """One launch. Each argument takes 64 bits."""

    function: Any
    candidate: Candidate
    count: int
    arguments: tuple[int, ...]

    @cached_property
    def _values(self) -> ctypes.Array[ctypes.c_int64]:
        values = *self.arguments, *HIDDEN_ARGUMENTS
        return (ctypes.c_int64 * len(values))(*values)

    @cached_property
    def pointers(self) -> ctypes.Array[ctypes.c_void_p]:
        """The address of each argument, which is how both vendors take them."""
        start, count = ctypes.addressof(self._values), len(self._values)
        return (ctypes.c_void_p * count)(*range(start, start + 8 * count, 8))


class Driver(Protocol):
    """One GPU, and one stream on it. Copies and launches only join the stream's queue.

    One thread at a time may use it, and only inside `current`.
    """

    name: str
    arch: str
    dlpack_device: tuple[int, int]
    dlpack_stream: int | None

    def current(self) -> AbstractContextManager[object]: ...

    def allocate(self, count: int) -> int: ...

    def free(self, address: int) -> None: ...

    def copy(self, destination: int, source: int, count: int) -> None:
        """Either address may be the host's."""

    def wait(self, all_streams: bool = False) -> None: ...

    def load(self, candidate: Candidate, code_object: bytes) -> tuple[Any, Any]:
        """A module, and the function in it."""

    def unload(self, module: Any) -> None: ...

    def launch(self, call: Call) -> None: ...

    def capture(self, calls: Sequence[Call]) -> Any:
        """A graph that makes these calls in order. They do not run now."""

    def replay(self, graph: Any) -> None: ...

    def discard(self, graph: Any) -> None: ...


def is_interpreted() -> bool:
    """Triton reads the variable in the same way."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def open_driver() -> Driver:
    """That of the first GPU which this process may see."""
    if is_interpreted():
        from graphkiln.targets.gpu.runtime.drivers.interpreter import Interpreter

        return Interpreter()
    from graphkiln.targets.gpu.runtime.drivers.vendors import Cuda, Hip

    reasons = []
    for vendor in Cuda, Hip:
        try:
            return vendor()
        except (Error, RuntimeError) as error:  # The bindings raise the latter if they find no library.
            reasons.append(f"For {vendor.maker}: {str(error).rstrip('.')}")
    raise UnsupportedError(". ".join(["the target 'gpu' found no GPU that it can use", *reasons]))
