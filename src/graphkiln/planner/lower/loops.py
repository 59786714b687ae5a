"""Arranges the loops of a kernel so that the innermost is long and runs along memory."""

from collections.abc import Sequence
from typing import TypeVar

from graphkiln.ir.size import (
    Atom,
    Size,
    Symbol,
    binaries_of,
    bounds,
    index_symbol,
    stride_of,
    typical,
)
from graphkiln.planner.ir.expressions import Load, Reduction, ScalarExpr, Store, rebuild, walk
from graphkiln.planner.ir.indices import largest_load, leading_load, loops_of, step_of, step_through
from graphkiln.planner.ir.kernels import LoopNest
from graphkiln.planner.layout import ordered_axes

N = TypeVar("N", bound=ScalarExpr)

SHORT_LOOP = 4
"""A loop shorter than this wastes so many lanes that a longer one is vectorised, though it is strided."""


def preferred_order(value: ScalarExpr, index: Sequence[Size]) -> list[int]:
    """The axes from the slowest to the fastest, as the body's leading load has them."""
    if (load := leading_load(value)) is None:
        return list(range(len(index)))
    return ordered_axes([step_through(load, loop) if isinstance(loop, Symbol) else 0 for loop in index])


def _sizes_using(root: ScalarExpr, *loops: Symbol) -> list[Size]:
    return [size for node in walk(root, using=frozenset(loops)) for size in node.sizes]


def split_loops(root: N, loops: Sequence[Symbol]) -> tuple[N, list[Symbol]]:
    """Split each loop that the body divides by a factor of its length, so that the division goes away."""
    pending = list(loops)
    done: list[Symbol] = []
    while pending:
        loop = pending.pop(0)
        divisors = (
            atom.right
            for size in _sizes_using(root, loop)
            for atom in binaries_of(size)
            if atom.operation == "//" and stride_of(atom.left, loop) == 1 and not loops_of(atom.right)
        )
        divisor = next(
            (d for d in divisors if d != loop.extent and loop.extent % d == 0 and bounds(d)[0] >= 0), None
        )
        if divisor is None or len(done) + len(pending) > 2 * len(loops) + 4:
            done.append(loop)
            continue
        outer, inner = (
            index_symbol(loop.name + "a", loop.extent // divisor),
            index_symbol(loop.name + "b", divisor),
        )
        root = rebuild(root, {loop: outer * divisor + inner})
        pending[:0] = outer, inner
    return root, done


def can_merge(sizes: Sequence[Size], outer: Symbol, inner: Symbol) -> bool:
    """Whether one step of `outer` always moves as far as a whole run of `inner`."""
    strides = ((stride_of(size, outer), stride_of(size, inner)) for size in sizes)
    return all(far is not None and near is not None and far == near * inner.extent for far, near in strides)


def merge_loops(root: N, loops: Sequence[Symbol]) -> tuple[N, tuple[Symbol, ...]]:
    merged: list[Symbol] = []
    for loop in loops:
        if merged and can_merge(_sizes_using(root, merged[-1], loop), merged[-1], loop):
            outer = merged.pop()
            both = index_symbol(loop.name, outer.extent * loop.extent)
            replacements: dict[Atom, Size] = {outer: 0, loop: both}
            root, loop = rebuild(root, replacements), both
        merged.append(loop)
    return root, tuple(merged)


def _by_step(loops: Sequence[Symbol], offset: Size) -> list[Symbol]:
    ordered = sorted(loops, key=lambda loop: -step_of(offset, loop))
    if ordered and bounds(ordered[-1].extent)[1] <= SHORT_LOOP:
        longest = max(reversed(ordered), key=lambda loop: min(typical(loop.extent), 16))
        ordered.append(ordered.pop(ordered.index(longest)))
    return ordered


def _arranged(root: N, loops: Sequence[Symbol], guide: Load | Store | None) -> tuple[N, tuple[Symbol, ...]]:
    """Several indices take longer to work out than to follow, so the loops that choose them stay outside."""

    def step(loop: Symbol) -> float:
        if guide is None:
            return 0
        return step_of(guide.offset, loop) if len(guide.indirect) > 1 else step_through(guide, loop)

    return merge_loops(root, sorted(loops, key=step, reverse=True))


def _arrange_reductions(store: Store) -> Store:
    done: dict[ScalarExpr, ScalarExpr] = {}
    for reduction in (node for node in walk(store) if isinstance(node, Reduction)):
        value, loops = split_loops(rebuild(reduction.value, {}, done), reduction.loops)
        value, merged = _arranged(value, loops, largest_load(walk(value, using=frozenset(loops))))
        done[reduction] = Reduction(reduction.dtype, reduction.combine, merged, value)
    return rebuild(store, {}, done)


def make_loop_nest(store: Store, loops: Sequence[Symbol]) -> LoopNest:
    store, loops = split_loops(store, loops)
    store = _arrange_reductions(store)
    reductions = [node for node in walk(store) if isinstance(node, Reduction)]
    rows = [
        loop for loop in loops if not reductions or any(loop in reduction.symbols for reduction in reductions)
    ]
    store, inner = _arranged(store, [loop for loop in loops if loop not in rows], store)
    store, merged = _arranged(store, rows, leading_load(*reductions) or store)
    if not reductions:
        return LoopNest(store, tuple(_by_step(merged, store.offset)), inner, True)
    return LoopNest(store, merged, inner, bool(merged) and _runs_across_rows(store, merged[-1]))


def _runs_across_rows(store: Store, row: Symbol) -> bool:
    """Whether vectors should hold neighbouring rows, rather than neighbouring elements of one row."""
    reduction = next(node for node in walk(store) if isinstance(node, Reduction))
    if bounds(row.extent)[1] < SHORT_LOOP <= bounds(reduction.loops[-1].extent)[1]:
        return False
    if bounds(reduction.loops[-1].extent)[1] < 2 * SHORT_LOOP:
        return True
    load = leading_load(reduction)
    while load and load.indirect and {row, reduction.loops[-1]}.isdisjoint(loops_of(load.offset)):
        load = leading_load(*(index for _, index in load.indirect))  # A gather goes as its indices do.
    return load is not None and step_of(load.offset, row) <= step_of(load.offset, reduction.loops[-1])
