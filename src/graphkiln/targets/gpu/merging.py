"""Makes a plan's launches fewer. However little it does, a launch takes a GPU a few microseconds."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from graphkiln.planner.ir.expressions import (
    Accumulator,
    Checked,
    Load,
    N,
    ScalarExpr,
    Store,
    TwinAccumulator,
    rebuild,
    walk,
)
from graphkiln.planner.ir.kernels import Gemm, GemmPair, Kernel, LoopNest, ScatterUpdate, SideBySide
from graphkiln.planner.ir.plan import Buffer, Launch, Plan, Step
from graphkiln.planner.memory import plan_memory
from graphkiln.targets.gpu.runtime.groups import deferred_checks

MAX_MEMBERS, MAX_SLOTS = 8, 32
"""A launch has room for some 500 arguments, so a kernel with more slots than this stays alone."""
MAX_HOISTING = 16
"""A kernel moves up by at most so many launches, since its result takes memory from then on."""


def merge_launches(plan: Plan) -> None:
    plan.steps = _side_by_side(_paired(plan), deferred_checks(plan))
    plan_memory(plan)


class _Union:
    """The buffers and the checks of a launch that is made of several."""

    def __init__(self, launches: Sequence[Launch], without: Buffer | None = None) -> None:
        self._launches = launches
        self._buffers = tuple(dict.fromkeys(b for each in launches for b in each.slots if b is not without))

    def renumbered(self, root: N, launch: Launch, replaced: Mapping[ScalarExpr, ScalarExpr]) -> N:
        """A body of one of the launches, as the whole has it."""
        earlier = sum(len(each.checks) for each in self._launches[: self._launches.index(launch)])

        def renumber(node: ScalarExpr) -> ScalarExpr:
            match node:
                case Load(dtype=dtype, slot=slot) | Store(dtype=dtype, slot=slot):
                    return type(node)(dtype, self._buffers.index(launch.slots[slot]), *node.fields[2:])
                case Checked(dtype, index, length, mask, check):
                    return Checked(dtype, index, length, mask, earlier + check)
            return node

        return rebuild(root, {}, replaced, renumber)

    def launch(self, kernel: Kernel) -> Launch:
        origins = dict.fromkeys(origin for each in self._launches for origin in each.origins)
        checks = (check for each in self._launches for check in each.checks)
        return Launch(kernel, self._buffers, tuple(origins), tuple(checks))


# ---------------------------------------------------------------- pairs of GEMMs


def _paired(plan: Plan) -> list[Step]:
    uses = Counter(buffer for step in plan.steps for buffer in set(step.buffers))
    uses.update(buffer for buffer, _ in plan.outputs)
    steps: list[Step] = []
    for step in plan.steps:
        if pair := steps and _pair(steps[-1], step, uses):
            steps[-1] = pair
        else:
            steps.append(step)
    return steps


def _pair(first: Step, second: Step, uses: Mapping[Buffer, int]) -> Launch | None:
    """Two like GEMMs of one lhs, if only the second's epilogue reads the first, element for element."""
    if not (isinstance(first, Launch) and isinstance(second, Launch)):
        return None
    a, b = first.kernel, second.kernel
    if type(a) is not Gemm or type(b) is not Gemm or (a.loops, a.packing) != (b.loops, b.packing):
        return None
    between = first.slots[a.store.slot]
    reads = [node for node in walk(*b.roots) if isinstance(node, Load) and second.slots[node.slot] is between]
    in_place = all(x.fields[2:] == (a.store.offset, (), ()) and x.dtype == a.store.dtype for x in reads)
    is_private = (
        between.kind == "arena" and uses[between] == 2 and second.slots[b.store.slot] not in first.slots
    )
    if not (reads and in_place and is_private) or a.store.mask or {b.lhs, b.rhs} & {*reads}:
        return None
    union = _Union([first, second], without=between)
    lhs, twin = union.renumbered(a.lhs, first, {}), union.renumbered(a.rhs, first, {})
    if lhs is not union.renumbered(b.lhs, second, {}) or a.rhs.dtype != b.rhs.dtype:
        return None
    other = union.renumbered(
        a.store.value, first, {Accumulator(a.accumulator): TwinAccumulator(a.accumulator)}
    )
    store, rhs = (
        union.renumbered(b.store, second, dict.fromkeys(reads, other)),
        union.renumbered(b.rhs, second, {}),
    )
    return union.launch(GemmPair(store, b.name, b.batch, b.m, b.n, b.k, lhs, rhs, b.packing, twin))


# ---------------------------------------------------------------- kernels side by side


def _side_by_side(steps: Sequence[Step], deferred: Container[Step]) -> list[Step]:
    """Each kernel without tiles joins the earliest launch of such kernels after all that it needs."""
    bundles: list[list[Step]] = []
    for step in steps:
        host = None
        for bundle in bundles[: -MAX_HOISTING - 1 : -1] if _is_small(step) else ():
            if any(
                not (isinstance(each, Launch) or each in deferred) or _conflict(each, step) for each in bundle
            ):
                break
            if _is_small(bundle[0]) and len(bundle) < MAX_MEMBERS:
                host = bundle
        if host is None:
            bundles.append([step])
        else:
            host.append(step)
    return [_joined(bundle) if bundle[1:] else bundle[0] for bundle in bundles]


def _is_small(step: Step) -> bool:
    kernel = step.kernel if isinstance(step, Launch) and len(step.slots) <= MAX_SLOTS else None
    return len(kernel.roots) == 1 if isinstance(kernel, LoopNest | ScatterUpdate) else False


def _conflict(earlier: Step, later: Step) -> bool:
    return not (_written(earlier).isdisjoint(later.buffers) and _written(later).isdisjoint(earlier.buffers))


def _written(step: Step) -> set[Buffer]:
    return step.written if isinstance(step, Launch) else set()


def _joined(bundle: Sequence[Step]) -> Launch:
    launches = [step for step in bundle if isinstance(step, Launch)]
    union = _Union(launches)
    members = [replace(each.kernel, store=union.renumbered(each.kernel.store, each, {})) for each in launches]
    return union.launch(SideBySide(members[0].store, tuple(members)))
