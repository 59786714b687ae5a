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
from typing import Any, NamedTuple

CTRL_C_SECONDS = 0.05
"""On Windows Ctrl-C does not end the wait for a lock, so the main thread waits only this long at a time."""
SWITCH_SECONDS = 2**-13
"""A job that is mostly in C needs the GIL between its calls. It waits this long for one that is in Python."""


class _Team(NamedTuple):
    """What an `in_parallel` shares with those that its jobs call."""

    errors: list[BaseException]
    cores: threading.Semaphore
    """A thread holds one while it works, so the longest job never has to share its core."""


_team: ContextVar[_Team] = ContextVar("team")


def in_parallel(jobs: Sequence[Callable[[], Any]], threads: int) -> list[Any]:
    """The result of each job. No job starts after one has failed, nor after Ctrl-C.

    The main thread only waits. So it sees Ctrl-C at once, and never gets it while llvmlite holds a lock.
    """
    waiting = deque(enumerate(jobs))
    results: list[Any] = [None] * len(jobs)
    outer = _team.get(None)
    errors, cores = team = outer or _Team([], threading.Semaphore(threads))
    finished = threading.Semaphore(0)

    def work() -> None:
        _team.set(team)
        with cores, suppress(IndexError):
            while not errors:
                number, job = waiting.popleft()
                try:
                    results[number] = job()
                except BaseException as error:
                    errors.append(error)
        finished.release()

    wanted, started = min(threads, len(jobs)), 0
    is_main = threading.current_thread() is threading.main_thread()
    if outer:
        cores.release()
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
    if outer:
        cores.acquire()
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
    if (team := _team.get(None)) and team.errors:
        raise RuntimeError("nobody is waiting for this job any more")
