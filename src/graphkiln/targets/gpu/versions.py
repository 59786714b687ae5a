"""Chooses the few versions of a kernel to compile, so that any sizes find one that suits them."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from graphkiln.errors import UnsupportedError
from graphkiln.ir.size import binaries_of, bounds
from graphkiln.ir.types import Array
from graphkiln.planner.ir.expressions import walk
from graphkiln.planner.ir.indices import loops_of
from graphkiln.planner.ir.kernels import Gemm, Kernel, LoopNest, SideBySide, TiledAttention
from graphkiln.targets.gpu.codegen.assumptions import multiples_for_vectors
from graphkiln.targets.gpu.codegen.scope import Flavour
from graphkiln.targets.gpu.kernels import emit, schedules
from graphkiln.targets.gpu.schedule import TileSchedule
from graphkiln.targets.gpu.source import CodeObject, TritonSource

SAMPLES, MAX_SAMPLED_BITS = 128, 12
"""Schedules are compared at so many random sizes, with as many of each order of magnitude."""
MAX_SCHEDULES, MAX_TUNED = 5, 12
TOLERATED = 1.1
"""No further schedule is compiled to spare a launch less than this factor."""
LONG_LAUNCH = 200_000
"""In cycles. Longer ones are all alike, so their many samples count for less."""
SPILLING = 3
"""How much slower a tile is taken to be once it has been seen to spill registers."""


class Version(NamedTuple):
    schedule: TileSchedule | None
    code: TritonSource
    built: CodeObject


def versions_of(
    kernel: Kernel, general: Flavour, build: Callable[[TritonSource], CodeObject], tune: bool = False
) -> list[Version]:
    """Of those that share a schedule, the one that assumes most comes first. One of all assumes nothing."""
    flavours = _usual_flavours(kernel, general)

    @cache
    def source(schedule: TileSchedule | None, flavour: Flavour) -> TritonSource:
        return emit(kernel, schedule, flavour)

    def versions(chosen: Sequence[TileSchedule | None], fallback: TileSchedule | None) -> Iterator[Version]:
        codes = {source(schedule, flavour): schedule for schedule in chosen for flavour in flavours}
        if all(code.assumptions for code in codes):
            codes[source(fallback, general)] = fallback
        possible = (code for code in codes if all(bounds(size)[1] >= 0 for size in code.assumptions))
        return (Version(codes[code], code, build(code)) for code in possible)

    if not (offered := schedules(kernel, general)):
        return list(versions([None], None))
    cycles, spilling = _sampled_cycles(kernel, offered, general), set()
    while whole := [schedule for schedule in cycles if schedule.parts == 1]:
        found = []
        for version in versions(_shortlist(cycles, tune), min(whole, key=lambda each: cycles[each].sum())):
            assert version.schedule is not None
            tile = version.schedule.tile
            if version.built.shared_bytes > general.arch.shared_bytes:
                cycles = {each: x for each, x in cycles.items() if each.tile != tile}
                break
            if version.built.stack_bytes and tile not in spilling:
                spilling.add(tile)
                cycles |= {each: x * SPILLING for each, x in cycles.items() if each.tile == tile}
                break
            found.append(version)
        else:
            return found
    raise UnsupportedError(f"a {kernel.kind} kernel needs more shared memory than {general.arch.name} has")


def _usual_flavours(kernel: Kernel, general: Flavour) -> list[Flavour]:
    """A GPU has no instruction that divides, and takes several times as long over 64 bits as over 32."""
    sizes = (size for node in walk(*kernel.roots) for size in node.sizes)
    divides = any(atom.operation == "//" and loops_of(atom) for size in sizes for atom in binaries_of(size))
    joins_loops = not isinstance(kernel, Gemm | TiledAttention) and len(kernel.loops) > 1
    flavour = replace(general, is_narrow=divides or joins_loops)
    may_align = isinstance(kernel, LoopNest | SideBySide | Gemm) and multiples_for_vectors(kernel)
    return [replace(flavour, is_aligned=True), flavour] if may_align else [flavour]


def _sampled_cycles(
    kernel: Kernel, offered: Sequence[TileSchedule], flavour: Flavour
) -> dict[TileSchedule, Array]:
    """The first sample has every size at 1."""
    draw = random.Random(0).uniform
    samples = [
        {s: min(max(int(2 ** draw(0, MAX_SAMPLED_BITS * bool(n))), s.low), s.high) for s in kernel.symbols}
        for n in range(SAMPLES if kernel.symbols else 1)
    ]
    return {
        schedule: np.array([schedule.cycles(flavour.arch, sample.__getitem__) for sample in samples])
        for schedule in offered
    }


def _shortlist(cycles: Mapping[TileSchedule, Array], tune: bool) -> list[TileSchedule]:
    """The best for the first sample is sure of its place, since a batch of 1 is so common.

    Each next one is the one that gains most. Then each earlier one may give way to a better partner.
    """
    least = np.min(list(cycles.values()), axis=0)
    regrets = {schedule: np.log(x / least) for schedule, x in cycles.items()}
    weights = np.where(least < LONG_LAUNCH, 1, 0.1)

    def remaining(chosen: Sequence[TileSchedule]) -> Array:
        return np.asarray(np.min([np.full(len(least), np.inf), *(regrets[each] for each in chosen)], axis=0))

    def extended(chosen: Sequence[TileSchedule]) -> list[TileSchedule]:
        before = remaining(chosen)
        others = (schedule for schedule in regrets if schedule not in chosen)
        return [*chosen, min(others, key=lambda each: weights @ np.minimum(before, regrets[each]) ** 2)]

    chosen = [min(regrets, key=lambda each: regrets[each][0])]
    while len(chosen) < MAX_SCHEDULES and remaining(chosen).max() > np.log(TOLERATED):
        chosen = extended(chosen)
        for _ in range(len(chosen) - 2):
            chosen = extended([chosen[0], *chosen[2:]])
    runners_up = sorted(regrets, key=lambda each: regrets[each].min()) if tune else []
    return list(dict.fromkeys([*chosen, *runners_up]))[:MAX_TUNED]
