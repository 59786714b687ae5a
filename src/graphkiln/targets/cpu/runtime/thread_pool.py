"""The code with which native threads share out a kernel's units.

A launch cuts the units into tasks, and deals each thread a run of them. A thread takes its own from the
front, half of those left at a time, and so meets the same part of a tensor in one kernel after another. Then
it takes others' from the back, so that a slow or sleeping thread holds nobody up. The caller is thread 0.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from graphkiln.targets.cpu.llvm.function import Function
from graphkiln.targets.cpu.llvm.values import I64, PTR, Int, Pointer, Reg
from graphkiln.targets.cpu.runtime.bytecode import Reserved
from graphkiln.targets.cpu.runtime.os_calls import now, sleep_until, wake, yield_core
from graphkiln.targets.cpu.runtime.workers import Job, WorkerSlot
from graphkiln.targets.cpu.target import CpuTarget
from graphkiln.targets.memory import CACHE_LINE

TASKS_PER_THREAD = 16
MIN_TASK_WORK = 3000
"""In vector instructions. Handing over less work than this takes longer than doing it."""
MAX_PREFETCH_BYTES = 256 << 10
"""How many bytes a waiting thread may prefetch."""
LINES_PER_POLL = 8
SPIN_NANOSECONDS = 2_000_000
YIELD_NANOSECONDS = 20_000
"""A worker that has spun for this long offers its core to others, among whom may be one with a task."""


def _worker_slot(pool: Pointer, number: Reg) -> Pointer:
    return pool + (number * WorkerSlot.SIZE + Job.SLOTS)


class NextWeights(NamedTuple):
    """The weights that the next GEMM will read."""

    address: Reg
    size: Reg


def _waiting(ahead: NextWeights, me: Int, threads: Reg, target: CpuTarget) -> Callable[[], None]:
    """Gives what to do between two looks at a flag: fetch this thread's likely share of the next weights.

    Where memory sets the pace, it then goes on working through barriers and through the small kernels.
    """
    fn, share = threads.fn, ahead.size // threads
    start = ahead.address + share * me
    position, stop = fn.variable(start), start + share.min(MAX_PREFETCH_BYTES)

    def wait() -> None:
        with fn.when(position.value < stop):
            for line in range(LINES_PER_POLL):
                (position.value + line * CACHE_LINE).pointing_at(I64).prefetch(2)
            position.value += LINES_PER_POLL * CACHE_LINE
        if target.is_x86:
            fn.run("llvm.x86.sse2.pause")

    return wait


@cache
def _take_tasks() -> Function:
    """Runs tasks until there are none left to claim.

    The job is read only after a claim. It cannot change then, since its launch waits for that task.
    """
    fn = Function("take_tasks", [PTR, I64, PTR])
    address, me, scratch = fn.parameters
    pool, done = address.pointing_at(I64), fn.variable(0)
    threads = (pool + Job.THREADS).atomic_load()
    for distance in fn.range(0, threads):
        run, is_mine = _worker_slot(pool, (me + distance) % threads) + WorkerSlot.TASKS, distance.eq(0)
        with fn.repeat() as leave_if:
            seen = run.atomic_load()
            first, stop = seen & 0xFFFFFFFF, seen >> 32
            leave_if(first >= stop)
            count = is_mine.select((stop - first + 1) // 2, 1)
            with fn.when(run.compare_exchange(seen, seen + is_mine.select(count, -(1 << 32)))):
                task = is_mine.select(first, stop - 1)
                share, extra = pool[Job.UNITS] // pool[Job.TASKS], pool[Job.UNITS] % pool[Job.TASKS]
                begin, end = (n * share + n * extra // pool[Job.TASKS] for n in (task, task + count))
                kernel, *tables = (pool[n].bitcast(PTR) for n in (Job.KERNEL, Job.REGISTERS, Job.OPERANDS))
                fn.run(kernel, *tables, pool[Job.START] + begin, pool[Job.START] + end, scratch)
                done.value += count
    with fn.when(done.value > 0):
        (pool + Job.DONE).atomic_add(done.value)
    return fn


@cache
def worker(target: CpuTarget) -> Function:
    """Waits for each new round: at first by spinning, which answers quickly, and then asleep."""
    fn = Function("worker", [PTR])
    slot = fn.parameters[0].pointing_at(I64)
    rounds, seen = slot + WorkerSlot.ROUND, fn.variable(0)

    def has_new_round() -> Reg:
        return rounds.atomic_load().ne(seen.value)

    with fn.repeat():
        idle_since, pool = now(fn), slot[WorkerSlot.POOL].pointing_at(I64)
        # The next launch may be changing these, but a wrong prefetch does no harm.
        *ahead, threads = ((pool + n).atomic_load() for n in (Job.AHEAD, Job.AHEAD_BYTES, Job.THREADS))
        wait = _waiting(NextWeights(*ahead), slot[WorkerSlot.NUMBER], threads.max(1), target)
        with fn.repeat() as leave_if:
            for _ in fn.range(0, 64):
                leave_if(has_new_round())
                wait()
            waited = now(fn) - idle_since
            with fn.when(waited > YIELD_NANOSECONDS):
                yield_core(fn)
            with fn.when(waited > SPIN_NANOSECONDS):
                fields = (slot + n for n in (WorkerSlot.ASLEEP, WorkerSlot.MUTEX, WorkerSlot.CONDITION))
                sleep_until(has_new_round, *fields)
        seen.value = rounds.atomic_load()
        fn.run(_take_tasks(), pool, slot[WorkerSlot.NUMBER], slot[WorkerSlot.SCRATCH].bitcast(PTR))
    return fn


def launch(
    registers: Pointer,
    kernel: Reg,
    operands: Pointer,
    start: Reg,
    units: Reg,
    work: Reg,
    ahead: NextWeights,
    target: CpuTarget,
) -> None:
    """Emit code that runs some units of a kernel. If another caller has the pool, this one works alone."""
    fn, pool = registers.fn, registers[Reserved.POOL].pointing_at(I64)
    threads, scratch = registers[Reserved.THREADS], registers[Reserved.SCRATCH].bitcast(PTR)
    tasks = (work // MIN_TASK_WORK).min(units).min(threads * TASKS_PER_THREAD)
    threads = threads.min(tasks)
    is_shared = fn.variable(threads > 1)
    with fn.when(is_shared.value):
        is_shared.value = (pool + Job.BUSY).compare_exchange(0, 1)
    with fn.when(~is_shared.value):
        fn.run(kernel, registers, operands, start, start + units, scratch)
    with fn.when(is_shared.value):
        tasks -= tasks % threads
        pool[Job.KERNEL], pool[Job.UNITS], pool[Job.TASKS] = kernel.bitcast(I64), units, tasks
        pool[Job.START], pool[Job.AHEAD], pool[Job.AHEAD_BYTES] = start, *ahead
        pool[Job.REGISTERS], pool[Job.OPERANDS] = (
            registers.address.bitcast(I64),
            operands.address.bitcast(I64),
        )
        (pool + Job.THREADS).atomic_store(threads)
        (pool + Job.DONE).atomic_store(0)
        for number in fn.range(0, threads):
            first, stop = (n * (tasks // threads) for n in (number, number + 1))
            _assign_tasks(_worker_slot(pool, number), (stop << 32) | first)
        fn.run(_take_tasks(), pool, 0, scratch)
        wait = _waiting(ahead, 0, threads, target)
        with fn.repeat() as leave_if:
            for _ in fn.range(0, 4096):
                leave_if((pool + Job.DONE).atomic_load().eq(tasks))
                wait()
            yield_core(fn)  # The thread that has the last task may be waiting for this core.
        (pool + Job.BUSY).atomic_store(0)


def _assign_tasks(slot: Pointer, tasks: Reg) -> None:
    fn = slot.fn
    (slot + WorkerSlot.TASKS).atomic_store(tasks)
    (slot + WorkerSlot.ROUND).atomic_add(1)
    with fn.when((slot + WorkerSlot.ASLEEP).atomic_load().ne(0)):
        wake(slot + WorkerSlot.MUTEX, slot + WorkerSlot.CONDITION)
