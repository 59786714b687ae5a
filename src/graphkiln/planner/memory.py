"""Lets buffers that are never alive together share memory.

Sizes are symbolic, so offsets cannot be fixed. Instead the buffers are laid out once with typical sizes,
and only the order that this gives is kept: which buffer lies above which. At run time each buffer starts
where the highest of those beneath it ends, which is right for all sizes and tight for usual ones.
"""

from bisect import bisect_left

from graphkiln.ir.size import typical
from graphkiln.planner.ir.plan import Buffer, Jump, Plan

MAX_GAPS = 256
"""Only the highest are tried, so that a very wide graph does not take quadratic time."""


def lifetimes(plan: Plan) -> dict[Buffer, tuple[int, int]]:
    """The first and the last step that needs each buffer, in the order of the first."""
    spans: dict[Buffer, tuple[int, int]] = {}
    loops = []
    positions = {step: position for position, step in enumerate(plan.steps)}
    for position, step in enumerate(plan.steps):
        for buffer in step.buffers:
            spans[buffer] = spans.get(buffer, (position,))[0], position
        if isinstance(step, Jump) and (start := positions[step.target]) < position:
            loops.append((start, position))
    for buffer, _ in plan.outputs:
        if buffer in spans:
            spans[buffer] = spans[buffer][0], len(plan.steps)
    for start, end in loops:
        for buffer, (first, last) in spans.items():
            # What a loop shares with the steps before or after it must last through every trip.
            if first < start <= last or first <= end < last:
                spans[buffer] = min(first, start), max(last, end)
    return dict(sorted(spans.items(), key=lambda item: item[1][0]))


def plan_memory(plan: Plan) -> None:
    spans = lifetimes(plan)
    plan.arena = _stack({buffer: span for buffer, span in spans.items() if buffer.kind == "arena"})
    busy_until: list[int] = []
    for buffer, (first, last) in spans.items():
        if buffer.kind == "growable":
            block = next((n for n, end in enumerate(busy_until) if end < first), len(busy_until))
            busy_until[block : block + 1] = [last]
            plan.blocks[buffer] = block


def _stack(spans: dict[Buffer, tuple[int, int]]) -> dict[Buffer, list[Buffer]]:
    """Put each buffer into the lowest gap that takes it, and note its two neighbours."""
    extents: dict[Buffer, tuple[int, int]] = {}
    beneath: dict[Buffer, list[Buffer]] = {}
    alive: list[Buffer] = []
    deaths = sorted(spans, key=lambda buffer: -spans[buffer][1])
    for buffer, (first, _) in spans.items():
        while spans[deaths[-1]][1] < first:
            del alive[bisect_left(alive, extents[deaths.pop()], key=extents.__getitem__)]
        size, rank = max(typical(buffer.bytes), 1), max(len(alive) - MAX_GAPS, 0)
        start = extents[alive[rank - 1]][1] if rank else 0
        while rank < len(alive) and extents[alive[rank]][0] < start + size:
            start, rank = extents[alive[rank]][1], rank + 1
        extents[buffer] = start, start + size
        beneath[buffer] = alive[max(rank - 1, 0) : rank]
        if rank < len(alive):
            beneath[alive[rank]].append(buffer)
        alive.insert(rank, buffer)
    return {buffer: beneath[buffer] for buffer in sorted(beneath, key=lambda buffer: extents[buffer][0])}
