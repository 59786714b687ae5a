"""Shares out the parts of a compilation that have no use for the GIL.

`concurrent.futures` will not do: it refuses work once the main thread has ended, and a server's other threads
may need a new variant after that.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any


def in_parallel(jobs: Sequence[Callable[[], Any]], threads: int) -> list[Any]:
    """The result of each job. The caller starts at the front. No job starts after one has failed."""
    waiting = deque(range(len(jobs)))
    results: list[Any] = [None] * len(jobs)
    errors: list[BaseException] = []

    def work(take: Callable[[], int]) -> None:
        while not errors:
            try:
                number = take()
            except IndexError:
                return
            try:
                results[number] = jobs[number]()
            except BaseException as error:
                errors.append(error)

    helpers = []
    with suppress(RuntimeError):  # If the system refuses a thread, its jobs fall to the others.
        for _ in range(min(threads, len(jobs)) - 1):
            helper = threading.Thread(target=work, args=[waiting.pop])
            helper.start()
            helpers.append(helper)
    work(waiting.popleft)
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return results
