"""Makes the loops over a tensor, and says how an access moves with them."""

from collections.abc import Iterable

from graphkiln import ops
from graphkiln.ir.size import Shape, Size, Symbol, evaluate, index_symbol, symbols_of, typical
from graphkiln.ops.views import Index
from graphkiln.planner.ir.expressions import Load, ScalarExpr, Store, walk
from graphkiln.planner.ir.kernels import volume


def loop_index(shape: Shape, prefix: str = "i") -> Index:
    """A loop for each axis, except that an axis of length 1 needs none."""
    return tuple(0 if size == 1 else index_symbol(f"{prefix}{axis}", size) for axis, size in enumerate(shape))


def loops_in(*index: object) -> tuple[Symbol, ...]:
    return tuple(position for position in index if isinstance(position, Symbol))


def reduction_index(reduce: ops.Reduce, operand: Shape, index: Index) -> tuple[Index, tuple[Symbol, ...]]:
    """Where a reduction reads its operand for the result at `index`, and the loops that it needs."""
    inner = loop_index(operand, "r")
    found = tuple(inner[axis] if axis in reduce.axes else position for axis, position in enumerate(index))
    return found, loops_in(*(inner[axis] for axis in reduce.axes))


def step_of(offset: Size, loop: Symbol) -> float:
    """Roughly how far one step of a loop moves in memory. A loop that does not move comes out as infinite."""

    def at(position: int) -> int:
        return evaluate(offset, lambda s: position if s == loop else 0 if s.kind == "index" else typical(s))

    return abs(at(1) - at(0)) or abs(at(16) - at(0)) / 16 or float("inf")


def step_through(load: Load | Store, loop: Symbol) -> float:
    """Like `step_of`. A loop that only chooses a gather's index is taken to move along the gathered axis."""
    if loop in loops_of(load.offset):
        return step_of(load.offset, loop)
    gathered = (step_of(load.offset, symbol) for symbol, index in load.indirect if loop in index.symbols)
    return min(gathered, default=float("inf"))


def leading_load(*roots: ScalarExpr) -> Load | None:
    """The load that reads the most elements, whose layout the loops should follow."""
    return largest_load(walk(*roots))


def largest_load(nodes: Iterable[ScalarExpr]) -> Load | None:
    loads = (node for node in nodes if isinstance(node, Load))
    return max(loads, key=lambda load: typical(volume(*loops_of(*load.symbols))), default=None)


def loops_of(*sizes: Size) -> list[Symbol]:
    return [symbol for symbol in symbols_of(*sizes) if symbol.kind == "index"]
