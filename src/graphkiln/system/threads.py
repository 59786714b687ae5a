"""Native threads, which run generated code and never touch Python."""

import ctypes
import time

MONOTONIC_CLOCK = time.CLOCK_MONOTONIC

_libc = ctypes.CDLL(None)
_libc.calloc.restype = ctypes.c_void_p


def now() -> int:
    """In nanoseconds, on the clock that generated code reads."""
    return time.clock_gettime_ns(MONOTONIC_CLOCK)


def allocate_for_ever(alignment: int, size: int) -> int | None:
    """Zeroed memory that outlasts the interpreter, as a native thread does."""
    address: int | None = _libc.calloc(1, size + alignment)
    return None if address is None else address + (-address % alignment)


def initialize_sleep(mutex: int, condition: int) -> None:
    """At these two addresses, set up what a thread needs to sleep and be woken."""
    _libc.pthread_mutex_init(ctypes.c_void_p(mutex), None)
    _libc.pthread_cond_init(ctypes.c_void_p(condition), None)


def start_thread(function: int, argument: int) -> None:
    """If the system refuses, nothing happens."""
    handle = ctypes.c_void_p()
    _libc.pthread_create(ctypes.byref(handle), None, ctypes.c_void_p(function), ctypes.c_void_p(argument))
