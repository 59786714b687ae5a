"""The threads of this process, and the memory that they share. `pool` writes the code that they run.

All that is particular to POSIX is in these two files.
"""

import ctypes
import os
import threading
from enum import IntEnum

from graphkiln.targets.cpu.llvm.object_code import Library, MachineCode
from graphkiln.targets.cpu.runtime.bytecode import SCRATCH_BYTES
from graphkiln.targets.memory import CACHE_LINE

MOST_THREADS = 256


class Job(IntEnum):
    """The int64 fields at the start of the pool. Those that change often have cache lines to themselves."""

    KERNEL, REGISTERS, OPERANDS, START, UNITS, TASKS, THREADS, AHEAD = range(8)
    AHEAD_BYTES = 8
    DONE = 16
    BUSY = 32
    SLOTS = 48


class WorkerSlot(IntEnum):
    """The fields that each thread has, after those of the job."""

    TASKS = 0
    """The next task in the low half, and the end of the run in the high half."""
    ROUND = 1
    ASLEEP = 16
    POOL, NUMBER, SCRATCH = range(17, 20)
    MUTEX = 32
    CONDITION = 48
    SIZE = 64


class Pool:
    """The one pool of a process. Its threads and its memory last until the process ends."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._libc.aligned_alloc.restype = ctypes.c_void_p
        self._fields = (ctypes.c_int64 * (Job.SLOTS + MOST_THREADS * WorkerSlot.SIZE)).from_address(
            self._libc.aligned_alloc(2 * CACHE_LINE, 8 * (Job.SLOTS + MOST_THREADS * WorkerSlot.SIZE))
        )
        self.address = ctypes.addressof(self._fields)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # A child has none of its parent's threads.

    def _reset(self) -> None:
        ctypes.memset(self._fields, 0, ctypes.sizeof(self._fields))
        self._lock = threading.Lock()
        self.threads = 1

    def grow(self, threads: int, worker_address: int) -> None:
        """If the system refuses a thread, its tasks fall to the others."""
        with self._lock:
            for number in range(self.threads, threads):
                self.threads = number + 1  # First, lest an interruption let a seat be filled twice.
                slot = Job.SLOTS + number * WorkerSlot.SIZE
                own, mutex, condition = (
                    ctypes.byref(self._fields, 8 * (slot + n))
                    for n in (0, WorkerSlot.MUTEX, WorkerSlot.CONDITION)
                )
                scratch = self._libc.aligned_alloc(CACHE_LINE, SCRATCH_BYTES)
                self._fields[slot + WorkerSlot.POOL : slot + WorkerSlot.SCRATCH + 1] = [
                    self.address,
                    number,
                    scratch or 0,
                ]
                self._libc.pthread_mutex_init(mutex, None)
                self._libc.pthread_cond_init(condition, None)
                if scratch:
                    handle = ctypes.c_void_p()
                    self._libc.pthread_create(
                        ctypes.byref(handle), None, ctypes.c_void_p(worker_address), own
                    )


class VirtualMachine:
    """`code` is that of `vm.interpret` and `pool.worker`."""

    def __init__(self, code: MachineCode) -> None:
        self._library = Library(code)
        interpret, self._worker = self._library.addresses
        self.interpret = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(interpret)
        """It releases the GIL."""
        self.pool = Pool()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # Workers run this code until the very end.

    def add_threads(self, threads: int) -> None:
        """Until there are this many in all."""
        self.pool.grow(threads, self._worker)


_machines: dict[MachineCode, VirtualMachine] = {}


def shared_vm(code: MachineCode) -> VirtualMachine:
    """Every model brings the same code, so all get the same player. One that loses a race gets no threads."""
    return _machines.get(code) or _machines.setdefault(code, VirtualMachine(code))
