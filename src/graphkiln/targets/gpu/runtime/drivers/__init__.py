"""All that the target asks of a GPU. Nothing outside this package knows whose GPU it is."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from graphkiln.errors import Error, UnsupportedError
from graphkiln.targets.gpu.runtime.binary import Candidate


class OutOfMemory(Error):
    pass


class Call(NamedTuple):
    """One launch. Each argument takes 64 bits."""

    function: Any
    candidate: Candidate
    programs: int
    arguments: tuple[int, ...]


class Driver(Protocol):
    """One GPU, with a stream on it for each thread. Copies and launches only join that stream's queue.

    It may be used only inside `current`.
    """

    name: str
    arch: str
    sms: int
    """GPUs of one architecture differ in it by several times."""
    dlpack_device: tuple[int, int]

    @property
    def dlpack_stream(self) -> int | None: ...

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

    def make_graph(self, calls: Sequence[Call]) -> Any:
        """A graph that makes these calls in order. They do not run now."""

    def replay(self, graph: Any) -> None: ...

    def discard(self, graph: Any) -> None: ...


def is_interpreted() -> bool:
    """Triton reads the variable in the same way."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def open_driver(ordinal: int) -> Driver:
    """GPUs are numbered among those that this process may see."""
    if is_interpreted():
        from graphkiln.targets.gpu.runtime.drivers.interpreter import Interpreter

        return Interpreter(ordinal)
    from graphkiln.targets.gpu.runtime.drivers.vendors import Cuda, Hip

    reasons = []
    for vendor in Cuda, Hip:
        try:
            return vendor(ordinal)
        except (Error, RuntimeError) as error:  # The bindings raise the latter if they find no library.
            reasons.append(f"For {vendor.maker}: {str(error).rstrip('.')}")
    wanted = f"GPU {ordinal}" if ordinal else "GPU"
    raise UnsupportedError(". ".join([f"the target 'gpu' found no {wanted} that it can use", *reasons]))
