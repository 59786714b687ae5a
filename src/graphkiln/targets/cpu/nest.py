"""Kernels for pointwise work and reductions."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

from graphkiln.ir.size import Size, Symbol, bounds, ceil_div, product
from graphkiln.ir.types import FLOAT32
from graphkiln.ops.reductions import identity_of
from graphkiln.planner.body import Fold, walk
from graphkiln.planner.kernels import Nest, volume
from graphkiln.targets.cpu.arithmetic import across_lanes, apply
from graphkiln.targets.cpu.elements import register_type
from graphkiln.targets.cpu.frame import Code, Frame
from graphkiln.targets.cpu.isa import Isa
from graphkiln.targets.cpu.registers import F64, Int, Reg
from graphkiln.targets.cpu.scope import Scope

CHAINS = 4
"""A fold keeps up to this many vectors, so that one step need not wait for the last."""

SUM_BLOCK = 64
"""A float32 lane sums this many terms at most before they move to a double, so long sums do not drift."""

UNROLLED_NODES = 64


def emit_nest(kernel: Nest, isa: Isa) -> Code:
    root = Scope(Frame(kernel, isa))
    lanes = 1
    if kernel.across_rows and kernel.rows:
        lanes = _fold_lanes(kernel.rows[-1], *kernel.folds, isa=isa) if kernel.folds else isa.lanes
    has_weights = any(len(set(fold.factors)) == 2 and fold.dtype == FLOAT32 for fold in kernel.folds)
    with root.frame.flushing_subnormals() if has_weights else nullcontext():
        for row in each_row(root, kernel.rows, lanes):
            for fold in kernel.folds:
                row = row.at({fold: _fold(row, fold)})
            for element in _each_element(row, kernel.inner):
                for store in kernel.roots:
                    element.write(store)
    return Code(root.fn, row_units(kernel.rows, lanes), kernel.cost // isa.lanes)


def _each_element(row: Scope, loops: Sequence[Symbol]) -> Iterator[Scope]:
    """Vectors run along the last loop, unless they already run across rows."""
    if row.lanes > 1 or not loops:
        yield from row.nest(loops)
        return
    lanes = row.isa.lanes
    for line in row.nest(loops[:-1]):
        yield from line.vectors(loops[-1], lanes, 0, line.size(ceil_div(loops[-1].extent, lanes)))


def _row_counts(rows: Sequence[Symbol], lanes: int) -> list[Size]:
    return [*(row.extent for row in rows[:-1]), *(ceil_div(row.extent, lanes) for row in rows[-1:])]


def row_units(rows: Sequence[Symbol], lanes: int) -> Size:
    return product(_row_counts(rows, lanes))


def each_row(root: Scope, rows: Sequence[Symbol], lanes: int) -> Iterator[Scope]:
    """Loop over this call's share of the rows. A unit is one vector of the last loop."""
    if not rows:
        yield root
        return
    for outer, first, stop in root.frame.runs(*map(root.size, _row_counts(rows, lanes))):
        yield from _vectors(root.at(dict(zip(rows, outer))), rows[-1], lanes, first, stop)


def _vectors(scope: Scope, loop: Symbol, lanes: int, first: Int, stop: Int) -> Iterator[Scope]:
    """Only a short body gets several chains. Masks would be much of its work, and a second copy is cheap."""
    return scope.vectors(loop, lanes, first, stop, peel=lanes > scope.isa.lanes)


def _fold_lanes(loop: Symbol, *folds: Fold, isa: Isa) -> int:
    """The widest vector that the loop fills well, and whose arithmetic still fits in registers."""
    chains = CHAINS if len(walk(*folds)) < UNROLLED_NODES // 2 else 1
    while (
        chains > 1 and isinstance(loop.extent, int) and -loop.extent % (chains * isa.lanes) > loop.extent // 7
    ):
        chains //= 2
    return chains * isa.lanes


def _fold(scope: Scope, fold: Fold) -> Reg:
    """Vectors run along the fold's last loop, unless they already run across rows."""
    fn, type_, rows = scope.fn, register_type(fold.dtype), scope.lanes
    steps = bounds(volume(*fold.loops))[1]
    identity = identity_of(fold.combine, fold.dtype)
    if rows > 1 and isinstance(volume(*fold.loops), int) and steps * len(walk(fold.value)) <= UNROLLED_NODES:
        result = fn.constant(identity, type_)
        for step in scope.nest(fold.loops, unroll=True):
            result = _combined(step, fold, result)
        return result

    *outer, last = fold.loops
    lanes = 1 if rows > 1 else _fold_lanes(last, fold, isa=scope.isa)
    may_drift = fold.combine == "add" and fold.dtype == FLOAT32 and steps > SUM_BLOCK
    total = fn.variable(fn.constant(identity, (F64 if may_drift else type_).times(rows)))
    for line in scope.nest(outer):
        vectors = line.size(ceil_div(last.extent, lanes))
        block = SUM_BLOCK if may_drift else vectors
        for start in fn.range(0, vectors, block):
            partial = fn.variable(fn.constant(identity, type_.times(rows * lanes)))
            for step in _vectors(line, last, lanes, start, (start + block).at_most(vectors)):
                combined = _combined(step, fold, partial.value)
                if lanes > 1 and step.active is not None:
                    combined = step.active.select(combined, partial.value)
                partial.value = combined
            part = across_lanes(fold.combine, partial.value) if lanes > 1 else partial.value
            total.value = apply(fold.combine, total.value, part.to(total.element))
    return total.value.to(type_)


def _combined(scope: Scope, fold: Fold, so_far: Reg) -> Reg:
    if fold.factors:
        return apply("fma", *map(scope.value, fold.factors), so_far)
    return apply(fold.combine, so_far, scope.value(fold.value))
