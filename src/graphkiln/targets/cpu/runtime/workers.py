"""The worker threads of this process, and the memory that they share. `thread_pool` writes their code."""

import ctypes
import threading
from enum import IntEnum

from graphkiln.system.forks import after_fork_in_child
from graphkiln.system.threads import allocate_for_ever, initialize_sleep, start_thread
from graphkiln.targets.cpu.llvm.object_code import MachineCode
from graphkiln.targets.cpu.runtime.bytecode import SCRATCH_BYTES
from graphkiln.targets.cpu.runtime.loader import Library
from graphkiln.targets.memory import CACHE_LINE

MAX_THREADS = 256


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
        count = Job.SLOTS + MAX_THREADS * WorkerSlot.SIZE
        address = allocate_for_ever(2 * CACHE_LINE, 8 * count)
        if address is None:
            raise MemoryError
        self.address, self._fields = address, (ctypes.c_int64 * count).from_address(address)
        self._reset()
        after_fork_in_child(self._reset)  # A child has none of its parent's threads.

    def _reset(self) -> None:
        ctypes.memset(self._fields, 0, ctypes.sizeof(self._fields))
        self._lock = threading.Lock()
        self.threads = 1

    def grow(self, threads: int, worker_address: int) -> None:
        """If the system refuses a thread, its tasks fall to the others."""
        with self._lock:
            for number in range(self.threads, threads):
                self.threads = number + 1  # First, lest an interruption let a slot be filled twice.
                if (scratch := allocate_for_ever(CACHE_LINE, SCRATCH_BYTES)) is None:
                    continue
                slot = Job.SLOTS + number * WorkerSlot.SIZE
                self._fields[slot + WorkerSlot.POOL] = self.address
                self._fields[slot + WorkerSlot.NUMBER] = number
                self._fields[slot + WorkerSlot.SCRATCH] = scratch
                own = self.address + 8 * slot
                initialize_sleep(own + 8 * WorkerSlot.MUTEX, own + 8 * WorkerSlot.CONDITION)
                start_thread(worker_address, own)


class VirtualMachine:
    """`code` is that of `vm.interpreter` and `thread_pool.worker`."""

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
    """Every model brings the same code, so all get the same VM. One that loses a race gets no threads."""
    return _machines.get(code) or _machines.setdefault(code, VirtualMachine(code))
