"""The GPU as the process shares it: its memory and its graphs, and when they go back."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from graphkiln.errors import Error, InputError, UnsupportedError
from graphkiln.ir.immutable import mutable
from graphkiln.ir.size import MAX_AXIS_LENGTH
from graphkiln.ir.types import Array, DType
from graphkiln.system.memory import require_memory
from graphkiln.targets.gpu.runtime.drivers import Call, Driver, OutOfMemory, open_driver
from graphkiln.targets.memory import address_of, allocate

ALIGNMENT = 256
"""Both vendors allocate at multiples of this."""


class _InFlight(threading.local):
    def __init__(self) -> None:
        self.held: list[object] = []
        """What this thread's queue may still need: the host's side of copies, and graphs."""


class Device:
    """Each thread has a stream of its own, so calls overlap. All else here must be inside `entered`."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self._process, self._in_flight = driver, os.getpid(), _InFlight()
        self._releases: deque[tuple[Callable[[], None], bool]] = deque()
        self._exclusive = threading.Lock()
        """Nothing may wait for the whole GPU while a stream is being captured."""

    @contextmanager
    def entered(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise UnsupportedError(
                "a process that was forked after its parent had used the GPU cannot use it. "
                "Start workers with multiprocessing's 'spawn'"
            )
        with self.driver.current():
            try:
                yield
            except OutOfMemory as error:
                raise InputError(f"the GPU is out of memory: {error}") from None
            finally:
                self._release()

    def own(
        self, owner: object, release: Callable[[Any], None], resource: object, is_idle: bool = False
    ) -> None:
        """Give a resource back when its owner dies. That can happen in any thread, even inside a capture.

        Unless it is sure to be idle by then, a kernel may still be using it, and perhaps another library's.
        """
        weakref.finalize(owner, self._release_soon, partial(release, resource), is_idle).atexit = False

    def _release_soon(self, release: Callable[[], None], is_idle: bool) -> None:
        self._releases.append((release, is_idle))
        if os.getpid() == self._process:
            with suppress(Error), self.driver.current():
                self._release(blocking=False)

    def _release(self, blocking: bool = True) -> None:
        if self._releases and self._exclusive.acquire(blocking):
            try:
                due = [self._releases.popleft() for _ in range(len(self._releases))]
                if not all(is_idle for _, is_idle in due):
                    self.driver.wait(all_streams=True)
                for release, _ in due:
                    release()
            finally:
                self._exclusive.release()

    def allocate(self, count: int) -> Memory:
        self._release()
        with suppress(OutOfMemory):
            if count <= MAX_AXIS_LENGTH:
                return Memory(self, max(count, ALIGNMENT))
        raise OutOfMemory(f"{self.driver.name} has no room for another {count:,} bytes")

    def upload(self, address: int, array: Array) -> None:
        self._in_flight.held.append(array)
        self.copy(address, address_of(array), array.nbytes)

    def download(self, address: int, shape: Sequence[int], dtype: DType, into: Array | None = None) -> Array:
        """The array is filled by the time that `wait` returns. It is `into` if that suits."""
        if into is None or (into.shape, into.dtype) != (tuple(shape), dtype):
            into = allocate(shape, dtype)
            require_memory(into.nbytes)
        self._in_flight.held.append(into)
        self.copy(address_of(into), address, into.nbytes)
        return into

    def copy(self, destination: int, source: int, count: int) -> None:
        if count:
            self.driver.copy(destination, source, count)

    def make_graph(self, calls: Sequence[Call]) -> Graph:
        with self._exclusive:
            graph = Graph(self.driver.make_graph(calls))
        self.own(graph, self.driver.discard, graph.handle, is_idle=True)
        return graph

    def replay(self, graph: Graph) -> None:
        self._in_flight.held.append(graph)
        self.driver.replay(graph.handle)

    def wait(self) -> None:
        self.driver.wait()
        self._in_flight.held.clear()

    def wait_for_all_streams(self) -> None:
        with self._exclusive:
            self.driver.wait(all_streams=True)


class Memory:
    def __init__(self, device: Device, size: int) -> None:
        self.device, self.size, self.address = device, size, device.driver.allocate(size)
        self.is_shared = False
        """Whether another library has been given it, whose own stream may still be using it."""
        device.own(self, device.driver.free, self.address)


@mutable
class Graph:
    """Launches that the driver has recorded, and can start again with one call."""

    handle: Any


_opening = threading.Lock()
_devices: dict[int, Device] = {}


def open_device(ordinal: int = 0) -> Device:
    if ordinal not in _devices:
        with _opening:
            _devices[ordinal] = _devices.get(ordinal) or Device(open_driver(ordinal))
    return _devices[ordinal]
