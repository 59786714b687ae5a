"""Keeps contexts from one call to the next, and lets large ones go once the calls have become small.

Nothing runs in the background. While any context is large, calls of any model look at the clock.
"""

import weakref
from contextlib import suppress
from time import monotonic

from graphkiln.targets.cpu.runtime.context import CpuContext

SMALL_BYTES = 8 << 20
"""A context with no more memory than this is kept for as long as its model."""
PATIENCE_SECONDS = 5.0
SWEEP_SECONDS = 1.0


class SpareContexts:
    """Those of one executable. Any number of threads may take and give at once."""

    def __init__(self) -> None:
        self.idle: list[CpuContext] = []

    def give(self, context: CpuContext) -> None:
        if context.held_bytes > SMALL_BYTES:
            _sweeper.note(self, context)
        self.idle.append(context)
        if _sweeper.is_watching:
            _sweeper.sweep_if_due()


class _Sweeper:
    def __init__(self) -> None:
        self.is_watching = False
        self._large: dict[weakref.ref[SpareContexts], None] = {}
        self._due = 0.0

    def note(self, owner: SpareContexts, context: CpuContext) -> None:
        if context.take_demand() > context.held_bytes // 4:
            context.last_needed = monotonic()
        self._large[weakref.ref(owner)] = None
        self.is_watching = True

    def sweep_if_due(self) -> None:
        """A large context that is in use meanwhile is noted again when it comes back."""
        if (now := monotonic()) < self._due:
            return
        self._due, self.is_watching = now + SWEEP_SECONDS, False
        for reference in list(self._large):
            self._large.pop(reference, None)
            if (owner := reference()) is not None and _drop_unneeded(owner.idle, now):
                self._large[reference] = None
                self.is_watching = True


def _drop_unneeded(idle: list[CpuContext], now: float) -> bool:
    """Returns whether any large one is left."""
    large = [context for context in list(idle) if context.held_bytes > SMALL_BYTES]
    unneeded = [context for context in large if now - context.last_needed > PATIENCE_SECONDS]
    for context in unneeded:
        with suppress(ValueError):  # Another thread has just taken it.
            idle.remove(context)
    return len(large) > len(unneeded)


_sweeper = _Sweeper()
