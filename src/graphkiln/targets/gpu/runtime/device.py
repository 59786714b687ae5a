"""The GPU as the process shares it: who may use it now, and when its resources go back."""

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
from graphkiln.ir.size import MAX_AXIS_LENGTH
from graphkiln.ir.types import Array, DType
from graphkiln.system.memory import require_memory
from graphkiln.targets.gpu.runtime.drivers import Call, Driver, OutOfMemory, open_driver
from graphkiln.targets.memory import address_of, allocate

ALIGNMENT = 256
"""Both vendors allocate at multiples of this."""


class Device:
    """Calls take turns on its one stream. Everything else here needs a turn."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._lock, self._process = threading.Lock(), os.getpid()
        self._releases: deque[Callable[[], None]] = deque()
        self._in_flight: list[Array] = []
        """The host's side of the copies that may still be in the queue."""

    @contextmanager
    def turn(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise UnsupportedError(
                "a process that was forked after its parent had used the GPU cannot use it. "
                "Start workers with multiprocessing's 'spawn'"
            )
        with self._lock, self.driver.current():
            try:
                yield
            except OutOfMemory as error:
                raise InputError(f"the GPU is out of memory: {error}") from None
            finally:
                self._release()

    def own(self, owner: object, release: Callable[[Any], None], resource: object) -> None:
        """Give a resource back when its owner dies. That can happen in any thread, even inside a capture."""
        weakref.finalize(owner, self._release_soon, partial(release, resource)).atexit = False

    def _release_soon(self, release: Callable[[], None]) -> None:
        self._releases.append(release)
        if os.getpid() == self._process and self._lock.acquire(blocking=False):
            try:
                with suppress(Error), self.driver.current():
                    self._release()
            finally:
                self._lock.release()

    def _release(self) -> None:
        if self._releases:
            self.wait(all_streams=True)  # A kernel may still be reading, and it may be another library's.
        while self._releases:
            self._releases.popleft()()

    def allocate(self, count: int) -> Memory:
        self._release()
        with suppress(OutOfMemory):
            if count <= MAX_AXIS_LENGTH:
                return Memory(self, max(count, ALIGNMENT))
        raise OutOfMemory(f"{self.driver.name} has no room for another {count:,} bytes")

    def upload(self, address: int, array: Array) -> None:
        self._in_flight.append(array)
        self.copy(address, address_of(array), array.nbytes)

    def download(self, address: int, shape: Sequence[int], dtype: DType, into: Array | None = None) -> Array:
        """The array is filled by the time that `wait` returns. It is `into` if that suits."""
        if into is None or (into.shape, into.dtype) != (tuple(shape), dtype):
            into = allocate(shape, dtype)
            require_memory(into.nbytes)
        self._in_flight.append(into)
        self.copy(address_of(into), address, into.nbytes)
        return into

    def copy(self, destination: int, source: int, count: int) -> None:
        if count:
            self.driver.copy(destination, source, count)

    def wait(self, all_streams: bool = False) -> None:
        self.driver.wait(all_streams)
        self._in_flight.clear()


class Memory:
    def __init__(self, device: Device, size: int) -> None:
        self.device, self.size, self.address = device, size, device.driver.allocate(size)
        self.is_shared = False
        """Whether another library has been given it, whose own stream may still be using it."""
        device.own(self, device.driver.free, self.address)


class Graph:
    """Launches that the driver has recorded, and can start again with one call."""

    def __init__(self, device: Device, calls: Sequence[Call]) -> None:
        handle = device.driver.capture(calls)
        self.replay = partial(device.driver.replay, handle)
        device.own(self, device.driver.discard, handle)


_opening = threading.Lock()
_device: Device | None = None


def open_device() -> Device:
    global _device
    if _device is None:
        with _opening:
            _device = _device or Device(open_driver())
    return _device
