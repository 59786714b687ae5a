"""The worker threads of this process, and the memory that they share. `thread_pool` writes their code."""

import ctypes
import threading
from enum import IntEnum

from graphkiln.system.forks import after_fork_in_child, delaying_forks
from graphkiln.system.threads import allocate_for_ever, initialize_sleep, start_thread
from graphkiln.system.topology import usable_cores
from graphkiln.targets.cpu.llvm.object_code import MachineCode
from graphkiln.targets.cpu.runtime.bytecode import SCRATCH_BYTES
from graphkiln.targets.cpu.runtime.loader import Library
from graphkiln.targets.memory import CACHE_LINE

MAX_THREADS = 256
MAX_JOBS = 128
"""How many callers can have help at once."""


class Header(IntEnum):
    """The int64 fields at the start of the pool. The slots of the callers follow, and then the workers'."""

    WORKERS = 0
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
    MUTEX = 80
    CONDITION = 96
    SIZE = 112


FIRST_WORKER = Header.SIZE + MAX_JOBS * ThreadSlot.SIZE


class Pool:
    """The one pool of a process. Its threads and its memory last until the process ends."""

    def __init__(self) -> None:
        count = FIRST_WORKER + MAX_THREADS * ThreadSlot.SIZE
        address = allocate_for_ever(2 * CACHE_LINE, 8 * count)
        if address is None:
            raise MemoryError
        self.address, self.fields = address, (ctypes.c_int64 * count).from_address(address)
        self.shortage = ctypes.c_int64.from_address(address + 8 * Header.SHORTAGE)
        self._forget_threads()
        after_fork_in_child(self._reset)  # A child has none of its parent's threads.

    def _reset(self) -> None:
        ctypes.memset(self.fields, 0, 8 * (FIRST_WORKER + self.threads * ThreadSlot.SIZE))
        self._forget_threads()

    def _forget_threads(self) -> None:
        self._lock = threading.Lock()
        self._cores: int | None = None
        self.threads = 1
        """The workers, and one caller."""

    def grow(self, threads: int, worker_address: int) -> None:
        """To this many, and for callers that went short as far as there are cores.

        If the system refuses a thread, its tasks fall to the others.
        """
        if shortage := self.shortage.value:
            self.shortage.value = 0
            with delaying_forks():
                self._cores = self._cores or usable_cores()
            threads = max(threads, min(self.threads + shortage, self._cores, MAX_THREADS))
        with self._lock:
            for number in range(self.threads, threads):
                self.threads = number + 1  # First, lest an interruption let a slot be filled twice.
                slot = FIRST_WORKER + (number - 1) * ThreadSlot.SIZE
                own = self.address + 8 * slot
                scratch = allocate_for_ever(CACHE_LINE, SCRATCH_BYTES)
                self.fields[slot + ThreadSlot.JOB] = self.fields[slot + ThreadSlot.NEXT] = own
                initialize_sleep(own + 8 * ThreadSlot.MUTEX, own + 8 * ThreadSlot.CONDITION)
                if scratch is not None:
                    self.fields[slot + ThreadSlot.SCRATCH] = scratch
                    start_thread(worker_address, own)
                self.fields[Header.WORKERS] = number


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
