"""Shares out the parts of a compilation that have no use for the GIL.

`concurrent.futures` will not do: it refuses work once the main thread has ended, and a server's other threads
may need a new variant after that.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import Context, ContextVar
from typing import Any

CTRL_C_SECONDS = 0.05
"""On Windows Ctrl-C does not end the wait for a lock, so the main thread waits only this long at a time."""
SWITCH_SECONDS = 2**-13
"""A job that is mostly in C needs the GIL between its calls. It waits this long for one that is in Python."""

_errors: ContextVar[list[BaseException]] = ContextVar("errors")
"""Those of the outermost `in_parallel` that this thread is working for."""


def in_parallel(jobs: Sequence[Callable[[], Any]], threads: int) -> list[Any]:
    """The result of each job. No job starts after one has failed, nor after Ctrl-C.

    The main thread only waits. So it sees Ctrl-C at once, and never gets it while llvmlite holds a lock.
    """
    waiting = deque(enumerate(jobs))
    results: list[Any] = [None] * len(jobs)
    errors = _errors.get([])
    finished = threading.Semaphore(0)

    def work() -> None:
        _errors.set(errors)
        with suppress(IndexError):
            while not errors:
                number, job = waiting.popleft()
                try:
                    results[number] = job()
                except BaseException as error:
                    errors.append(error)
        finished.release()

    wanted, started = min(threads, len(jobs)), 0
    is_main = threading.current_thread() is threading.main_thread()
    try:
        with shorter_turns() if wanted > 1 else nullcontext():
            with suppress(RuntimeError):  # If the system refuses a thread, its jobs fall to the others.
                while started < (wanted if is_main else wanted - 1):
                    threading.Thread(target=work).start()
                    started += 1
            if started < wanted:
                Context().run(work)
                started += 1
            for _ in range(started):
                # Unlike `join`, this does no harm when it is interrupted.
                while not finished.acquire(timeout=CTRL_C_SECONDS):
                    pass
    except BaseException as error:
        errors.append(error)
    if errors:
        raise errors[0]
    return results


@contextmanager
def shorter_turns() -> Iterator[None]:
    """For work that is shared among threads. The outermost one restores Python's interval."""
    usual = sys.getswitchinterval()
    if usual <= SWITCH_SECONDS:
        yield
        return
    try:
        sys.setswitchinterval(SWITCH_SECONDS)
        yield
    finally:
        sys.setswitchinterval(usual)


def meanwhile(job: Callable[[], object], daemon: bool | None = None) -> threading.Thread | None:
    """Starts work that can be done without, if the system refuses a thread."""
    with suppress(RuntimeError):
        (thread := threading.Thread(target=job, daemon=daemon)).start()
        return thread
    return None


def stop_if_abandoned() -> None:
    """A long job calls this now and then."""
    if _errors.get(None):
        raise RuntimeError("nobody is waiting for this job any more")
