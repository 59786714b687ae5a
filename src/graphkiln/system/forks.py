"""Makes a fork wait until no other thread is in the middle of compiling.

A child has only the thread that forked. It would wait for ever for whatever another one held: a model, LLVM,
or a module that was half imported.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable

_registry = threading.RLock()
_locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
_innermost: list[threading.RLock] = []
_held: list[threading.RLock] = []


def new_lock() -> threading.RLock:
    """No fork happens while another thread holds it. A thread that holds one must not ask for a second."""
    with _registry:
        _locks.add(lock := threading.RLock())
    return lock


def hold_during_forks(*locks: threading.RLock) -> None:
    """For locks that last as long as the process, and are taken in this order, after any from `new_lock`."""
    _innermost.extend(locks)


def after_fork_in_child(function: Callable[[], None]) -> None:
    os.register_at_fork(after_in_child=function)


def _before() -> None:
    _registry.acquire()
    for lock in *_locks, *_innermost:
        lock.acquire()
        _held.append(lock)


def _after() -> None:
    while _held:
        _held.pop().release()
    _registry.release()


os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after)
