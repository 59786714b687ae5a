"""The kernel for pointwise work that reads along one loop and writes along another.

It loads a tile in vectors along the first, transposes that in registers, and goes on as usual.
"""

from collections.abc import Iterator

from graphkiln.ir.size import Symbol, bounds, ceil_div, product, stride_of
from graphkiln.ir.types import FLOAT32
from graphkiln.planner.ir.expressions import Load, Store, walk
from graphkiln.planner.ir.kernels import LoopNest
from graphkiln.planner.layout import MIN_TRANSPOSED_LENGTH
from graphkiln.targets.cpu.codegen.frame import EmittedKernel, Frame
from graphkiln.targets.cpu.codegen.scope import VectorScope
from graphkiln.targets.cpu.llvm.values import F32, Pointer, Reg, transposed
from graphkiln.targets.cpu.target import CpuTarget
from graphkiln.targets.memory import CACHE_LINE

SIDE = CACHE_LINE // 4
"""A tile takes whole cache lines both ways."""
BAND = 4 * SIDE


def crossing_loads(kernel: LoopNest) -> tuple[Symbol, list[Load]] | None:
    """A loop other than the last, and the loads that run along memory with it but jump with the last."""
    if kernel.reductions or kernel.more_stores or len(kernel.rows) < 2 or kernel.store.indirect:
        return None
    *others, last = kernel.rows
    loads = [node for node in walk(kernel.store) if isinstance(node, Load) and node.dtype == FLOAT32]
    jumping = [load for load in loads if not load.indirect and stride_of(load.offset, last) not in (0, 1)]
    for loop in others:
        found = [load for load in jumping if stride_of(load.offset, loop) == 1]
        if found and min(bounds(each.extent)[1] for each in (loop, last)) >= MIN_TRANSPOSED_LENGTH:
            return loop, found
    return None


def emit_transpose(
    kernel: LoopNest, read_along: Symbol, loads: list[Load], target: CpuTarget
) -> EmittedKernel:
    """A unit of work is a few tiles, one after another along what is read."""
    root, lanes = VectorScope(Frame(kernel, target)), target.lanes
    fn, (*outer, last) = root.fn, (loop for loop in kernel.rows if loop != read_along)
    counts = *(loop.extent for loop in outer), ceil_div(read_along.extent, BAND), ceil_div(last.extent, SIDE)
    tiles = {load: fn.array(F32.times(SIDE), SIDE).cast(F32) for load in loads}
    for (*positions, band), first, stop in root.frame.runs(*map(root.size, counts)):
        scope = root.at(dict(zip(outer, positions)))
        for column in fn.range(first, stop):
            for top in fn.range(band * BAND, scope.size(read_along.extent).min((band + 1) * BAND), SIDE):
                _move_tile(scope, kernel.store, tiles, (read_along, last), top, column * SIDE)
    return EmittedKernel(fn, product(counts), 2 * kernel.cost // lanes)


def _move_tile(
    scope: VectorScope,
    store: Store,
    tiles: dict[Load, Pointer],
    loops: tuple[Symbol, Symbol],
    top: Reg,
    left: Reg,
) -> None:
    fn, (down, across), lanes = scope.fn, loops, scope.target.lanes
    for load, tile in tiles.items():
        for vector in [left // lanes] if lanes == SIDE else fn.range(*_side(scope, across, left)):
            _load_columns(scope, load, loops, top, vector * lanes, tile + (vector * lanes - left))
    for row in fn.range(0, (scope.size(down.extent) - top).min(SIDE)):
        for part in _along_side(scope.at({down: top + row}), across, left):
            part.prefetch_ahead(store, 2 * CACHE_LINE)
            at = row * SIDE + part.first(across) - left
            part.at({load: (tile + at).load(lanes) for load, tile in tiles.items()}).write(store)


def _load_columns(
    scope: VectorScope, load: Load, loops: tuple[Symbol, Symbol], top: Reg, left: Reg, tile: Pointer
) -> None:
    """A vector of the tile's columns. Beyond the last loop's end, its last column repeats."""
    (down, across), lanes = loops, scope.target.lanes
    for part in _along_side(scope, down, top):
        positions = ((left + n).min(scope.size(across.extent - 1)) for n in range(lanes))
        places = [part.at({across: position}) for position in positions]
        for place in places:
            place.prefetch_ahead(load, CACHE_LINE)
        columns = [place.value(load).splat(lanes) for place in places]
        for number, row in enumerate(transposed(columns)):
            (tile + (part.first(down) - top + number) * SIDE).store(row)


def _side(scope: VectorScope, loop: Symbol, start: Reg) -> tuple[Reg, Reg]:
    """The first of the vectors along one side of a tile, and the one after the last."""
    lanes = scope.target.lanes
    return start // lanes, (start // lanes + SIDE // lanes).min(scope.size(ceil_div(loop.extent, lanes)))


def _along_side(scope: VectorScope, loop: Symbol, start: Reg) -> Iterator[VectorScope]:
    """A single vector gets no loop, before which its 16 addresses would be worked out only to be spilled."""
    lanes, (first, stop) = scope.target.lanes, _side(scope, loop, start)
    return scope.one_vector(loop, lanes, first) if lanes == SIDE else scope.vectors(loop, lanes, first, stop)
