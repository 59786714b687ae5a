"""Cuts a plan into the longest runs of launches between which the host has nothing to do or to decide."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from graphkiln.ir.immutable import mutable
from graphkiln.ir.module import symbols_in
from graphkiln.ir.size import Symbol, symbols_of
from graphkiln.planner.ir.plan import Assign, HostStep, Jump, Launch, Plan, ReadSizes, Require, Reserve, Step


@mutable
class LaunchGroup(Step):
    launches: Sequence[Launch]
    deferred: Sequence[ReadSizes | Require]
    """Checks of data among the launches, which the host makes the next time that it has to wait anyway."""


def group_launches(plan: Plan) -> list[Step]:
    deferred, steps = deferred_checks(plan), list[Step]()
    for is_queued, run in groupby(plan.steps, lambda step: isinstance(step, Launch) or step in deferred):
        alike = list(run)
        launches = [step for step in alike if isinstance(step, Launch)]
        checks = [step for step in alike if isinstance(step, ReadSizes | Require)]
        steps += [LaunchGroup(launches, checks)] if is_queued else alike
    return steps


def deferred_checks(plan: Plan) -> set[Step]:
    """The reading of sizes that only checks look at, and those checks.

    No address depends on such a size, and kernels check their own indices. So what runs after a check that
    will fail does no harm. In a loop, though, the next trip would overwrite the size.
    """
    in_loops = set(_within_loops(plan.steps))
    needed = symbols_in(tuple(type_ for _, type_ in plan.outputs))
    for step in plan.steps:
        if step in in_loops or not isinstance(step, Require):
            needed |= _symbols_read(step)
    reads = [step for step in plan.steps if isinstance(step, ReadSizes) and step not in in_loops]
    reads = [step for step in reads if step.source.kind == "arena" and needed.isdisjoint(step.symbols)]
    unread = {symbol for step in reads for symbol in step.symbols}
    return {*reads, *(s for s in plan.steps if isinstance(s, Require) and unread & s.condition.symbols)}


def _within_loops(steps: Sequence[Step]) -> Iterator[Step]:
    positions = {step: position for position, step in enumerate(steps)}
    for position, step in enumerate(steps):
        if isinstance(step, Jump):
            yield from steps[positions[step.target] : position]


def _symbols_read(step: Step) -> set[Symbol]:
    found = set(symbols_of(*(buffer.count for buffer in step.buffers)))
    match step:
        case Launch(kernel=kernel):
            return found | set(kernel.symbols)
        case HostStep(instruction=instruction, args=args):
            types = *(type_ for _, type_ in args), *(result.type for result in instruction.results)
            return found | symbols_in((instruction.op, *types))
        case Assign(sizes=sizes):
            return found | symbols_of(*sizes, *sizes.values())
        case Reserve(count=size) | Require(condition=size) | Jump(unless=size):
            return found | symbols_in(size)
    return found
