"""The native runtime as this process has loaded it, and the memory that its threads share."""

import ctypes
import threading
from collections.abc import Callable
from ctypes import c_char_p, c_int64
from enum import IntEnum
from typing import Any, Generic, NamedTuple, TypeVar

from graphkiln.system.forks import after_fork_in_child, delaying_forks
from graphkiln.system.topology import usable_cores
from graphkiln.targets.cpu.llvm.machine_code import MachineCode
from graphkiln.targets.cpu.runtime.loader import Library

T = TypeVar("T")

MAX_THREADS = 256
MAX_JOBS = 128
"""How many callers can have help at once."""


class Header(IntEnum):
    """The int64 fields at the start of the pool. The slots of the callers follow, and then the workers'."""

    WORKERS = 0
    ALLOCATION = 1
    SHORTAGE = 16
    """How many more workers a launch could have used, when others had them all."""
    SIZE = 32


class ThreadSlot(IntEnum):
    """The fields of one thread. Those that different threads write have cache lines to themselves."""

    TASKS = 0
    """The next task in the low half, and the end of the thread's run in the high half."""
    ROUND = 1
    JOB = 2
    """The slot of the caller whose tasks these are."""
    NEXT = 3
    """The slots that share a job form a ring."""
    RANK, THREADS = 4, 5
    """Its position in the ring, and the ring's length."""
    IS_TAKEN = 16
    """By a launch. Only callers look at it."""

    # A caller's slot describes its job.
    KERNEL, REGISTERS, OPERANDS, START, UNITS, TASK_COUNT, AHEAD, AHEAD_BYTES = range(32, 40)
    DONE = 48

    # A worker's has these.
    ASLEEP = 64
    SCRATCH = 65
    """The start of a `Block`."""
    HANDLE = 68
    MUTEX = 80
    CONDITION = 96
    SIZE = 112


FIRST_WORKER = Header.SIZE + MAX_JOBS * ThreadSlot.SIZE
POOL_WORDS = FIRST_WORKER + MAX_THREADS * ThreadSlot.SIZE


class EntryPoints(NamedTuple, Generic[T]):
    """`entry_points.py` writes them. A position is the word of the bytecode at which the VM has stopped."""

    create: T
    """(bytecode, addresses of the kernels, weights, pool, threads) -> a context, or 0."""
    output_shapes: T
    """(context) -> a position. It checks the inputs' shapes, and works out the outputs'."""
    run: T
    """(context, position) -> a position."""
    last_error: T
    """(context, position) -> why it has stopped there."""
    destroy: T
    create_pool: T
    add_worker: T


def _signature(parameters: int, result: Any = c_int64) -> Any:
    """A call releases the GIL."""
    return ctypes.CFUNCTYPE(result, *[c_int64] * parameters)


_SIGNATURES = EntryPoints(
    create=_signature(5),
    output_shapes=_signature(1),
    run=_signature(2),
    last_error=_signature(2, c_char_p),
    destroy=_signature(1, None),
    create_pool=_signature(0),
    add_worker=_signature(1),
)


class Pool:
    """The one pool of a process. Its threads and its memory last until the process ends."""

    def __init__(self, calls: EntryPoints[Callable[..., Any]]) -> None:
        self.address, self._add_worker = calls.create_pool(), calls.add_worker
        if not self.address:
            raise MemoryError
        self.fields = (c_int64 * POOL_WORDS).from_address(self.address)
        self.shortage = c_int64.from_address(self.address + 8 * Header.SHORTAGE)
        self._forget_threads()
        after_fork_in_child(self._reset)  # A child has none of its parent's threads.

    def _reset(self) -> None:
        ctypes.memset(self.fields, 0, 8 * (FIRST_WORKER + self.threads * ThreadSlot.SIZE))
        self._forget_threads()

    def _forget_threads(self) -> None:
        self._lock = threading.Lock()
        self._cores: int | None = None
        self.threads = 1
        """The workers that have been asked for, and one caller."""

    def grow(self, threads: int) -> None:
        """To this many, and for callers that went short as far as there are cores.

        If the system refuses a thread, its tasks fall to the others.
        """
        if shortage := self.shortage.value:
            self.shortage.value = 0
            with delaying_forks():
                self._cores = self._cores or usable_cores()
            threads = max(threads, min(self.threads + shortage, self._cores, MAX_THREADS))
        with self._lock:
            while self.threads < threads:
                self.threads += 1
                self._add_worker(self.address)


class VirtualMachine:
    def __init__(self, code: MachineCode) -> None:
        self._library = Library(code)
        pairs = zip(_SIGNATURES, self._library.addresses, strict=True)
        self.calls: EntryPoints[Callable[..., Any]] = EntryPoints(*(sign(address) for sign, address in pairs))
        self.pool = Pool(self.calls)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # Workers run this code until the very end.


_machines: dict[MachineCode, VirtualMachine] = {}


def shared_vm(code: MachineCode) -> VirtualMachine:
    """Every model brings the same code, so all get the same VM. One that loses a race gets no threads."""
    return _machines.get(code) or _machines.setdefault(code, VirtualMachine(code))
