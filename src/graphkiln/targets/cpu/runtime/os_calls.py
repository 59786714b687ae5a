"""What generated code asks of the operating system, as POSIX has it. Python's share is in `system/`."""

from collections.abc import Callable

from graphkiln.system.threads import MONOTONIC_CLOCK
from graphkiln.targets.cpu.llvm.function import Function
from graphkiln.targets.cpu.llvm.values import I32, I64, Pointer, Reg


def now(fn: Function) -> Reg:
    """In nanoseconds."""
    parts = fn.array(I64, 2)
    fn.call("clock_gettime", I32, fn.constant(MONOTONIC_CLOCK, I32), parts)
    return parts[0] * 10**9 + parts[1]


def thread_id(fn: Function) -> Reg:
    """It is the number that `threading.get_ident` gives."""
    return fn.call("pthread_self", I64)


def yield_core(fn: Function) -> None:
    fn.call("sched_yield", I32)


def sleep_until(is_ready: Callable[[], Reg], asleep: Pointer, mutex: Pointer, condition: Pointer) -> None:
    """`asleep` is set meanwhile, so that others know to call `wake`."""
    fn = mutex.fn
    fn.call("pthread_mutex_lock", I32, mutex)
    asleep.atomic_store(1, "seq_cst")
    with fn.repeat() as leave_if:
        leave_if(is_ready())
        fn.call("pthread_cond_wait", I32, condition, mutex)
    asleep.atomic_store(0)
    fn.call("pthread_mutex_unlock", I32, mutex)


def wake(mutex: Pointer, condition: Pointer) -> None:
    """Taking the mutex makes sure that the sleeper is waiting, and not between its look and its wait."""
    fn = mutex.fn
    fn.call("pthread_mutex_lock", I32, mutex)
    fn.call("pthread_mutex_unlock", I32, mutex)
    fn.call("pthread_cond_signal", I32, condition)
