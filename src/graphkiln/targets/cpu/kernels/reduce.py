"""The loops of one reduction within a kernel."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

from graphkiln.ir.size import Expr, Symbol, binaries_of, bounds, ceil_div, stride_of
from graphkiln.ir.types import FLOAT32, is_float
from graphkiln.ops.reductions import identity_of
from graphkiln.planner.ir.expressions import Load, Reduction, ScalarExpr, Store, walk
from graphkiln.planner.ir.indices import largest_load
from graphkiln.planner.ir.kernels import LoopNest, volume
from graphkiln.targets.cpu.codegen.arithmetic import apply, reduce_lanes
from graphkiln.targets.cpu.codegen.conversions import register_type
from graphkiln.targets.cpu.codegen.frame import Frame
from graphkiln.targets.cpu.codegen.lockstep import CHAINS, chains_for
from graphkiln.targets.cpu.codegen.scope import VectorScope
from graphkiln.targets.cpu.llvm.values import F64, Int, Reg
from graphkiln.targets.cpu.target import CpuTarget

SUM_BLOCK = 64
"""A float32 lane sums this many terms at most before they move to a double, so long sums do not drift."""

UNROLLED_NODES = 64
LONG_ROW = 4096


def float_mode(frame: Frame, kernel: LoopNest) -> AbstractContextManager[None]:
    """A sum of products treats subnormal numbers as a GEMM does."""
    has_weights = any(
        len(set(reduction.factors)) == 2 and reduction.dtype == FLOAT32 for reduction in kernel.reductions
    )
    return frame.flushing_subnormals() if has_weights else nullcontext()


def wide_vectors(
    scope: VectorScope, loop: Symbol, lanes: int, first: Int, stop: Int
) -> Iterator[VectorScope]:
    """Only a short body gets several chains. Masks would be much of its work, and a second copy is cheap."""
    return scope.vectors(loop, lanes, first, stop, peel=lanes > scope.target.lanes)


def reduction_lanes(loop: Symbol, *reductions: Reduction, target: CpuTarget) -> int:
    """The widest vector that the loop fills well, and whose arithmetic still fits in registers."""
    nodes = walk(*reductions)
    is_light = len(nodes) < UNROLLED_NODES // 2 and not any(_divides_each_lane(node, loop) for node in nodes)
    return _widest_that_fills(loop, CHAINS if is_light else 1, target)


def pointwise_lanes(loop: Symbol, *stores: Store, target: CpuTarget) -> int:
    """Several vectors hide the latency of a long function. Narrow elements need more lanes to fill one."""
    nodes = walk(*stores, using=frozenset([loop]))
    if len(nodes) >= UNROLLED_NODES // 2 or not all(_is_plain(node, loop) for node in nodes):
        return target.lanes
    widest = max(FLOAT32.itemsize if is_float(node.dtype) else node.dtype.itemsize for node in nodes)
    return _widest_that_fills(loop, max(chains_for(*stores), FLOAT32.itemsize // widest), target)


def _is_plain(node: ScalarExpr, loop: Symbol) -> bool:
    """Whether the node's code stays short in a wide vector."""
    if isinstance(node, Load | Store):
        return not node.indirect and stride_of(node.offset, loop) in (0, 1)
    return not _divides_each_lane(node, loop)


def _widest_that_fills(loop: Symbol, chains: int, target: CpuTarget) -> int:
    while (
        chains > 1
        and isinstance(loop.extent, int)
        and -loop.extent % (chains * target.lanes) > loop.extent // 7
    ):
        chains //= 2
    return chains * target.lanes


def _divides_each_lane(node: ScalarExpr, loop: Symbol) -> bool:
    """No vector instruction divides integers by a size that is known only at run time."""
    divisions = (atom for size in node.sizes for atom in binaries_of(size) if atom.operation == "//")
    return any(isinstance(atom.right, Expr) and loop in atom.symbols for atom in divisions)


def emit_reduction(scope: VectorScope, reduction: Reduction, kept: Store | None = None) -> Reg:
    """Vectors run along the last loop, unless they already run across rows. Each step also writes `kept`."""
    fn, type_, rows = scope.fn, register_type(reduction.dtype), scope.lanes
    steps = bounds(volume(*reduction.loops))[1]
    identity = identity_of(reduction.combine, reduction.dtype)
    if (
        rows > 1
        and isinstance(volume(*reduction.loops), int)
        and steps * len(walk(reduction.value)) <= UNROLLED_NODES
    ):
        result = fn.constant(identity, type_)
        for step in scope.nest(reduction.loops, unroll=True):
            result = combined(step, reduction, result)
            if kept:
                step.write(kept)
        return result

    *outer, last = reduction.loops
    lanes = 1 if rows > 1 else reduction_lanes(last, reduction, target=scope.target)
    nested = {loop for node in walk(reduction.value) if isinstance(node, Reduction) for loop in node.loops}
    stream = largest_load(node for node in walk(reduction) if nested.isdisjoint(node.symbols))
    may_drift = reduction.combine == "add" and reduction.dtype == FLOAT32 and steps > SUM_BLOCK
    total = fn.variable(fn.constant(identity, (F64 if may_drift else type_).times(rows)))
    for line in scope.nest(outer):
        vectors = line.size(ceil_div(last.extent, lanes))
        block = SUM_BLOCK if may_drift else vectors
        for start in fn.range(0, vectors, block):
            partial = fn.variable(fn.constant(identity, type_.times(rows * lanes)))
            for step in wide_vectors(line, last, lanes, start, (start + block).min(vectors)):
                if lanes > 1 and steps > LONG_ROW and stream and not stream.indirect:
                    step.prefetch_ahead(stream)
                result = combined(step, reduction, partial.value)
                if kept:
                    step.write(kept)
                if lanes > 1 and step.active is not None:
                    result = step.active.select(result, partial.value)
                partial.value = result
            part = reduce_lanes(reduction.combine, partial.value) if lanes > 1 else partial.value
            total.value = apply(reduction.combine, total.value, part.to(total.element))
    return total.value.to(type_)


def combined(scope: VectorScope, reduction: Reduction, so_far: Reg) -> Reg:
    if reduction.factors:
        return apply("fma", *map(scope.value, reduction.factors), so_far)
    return apply(reduction.combine, so_far, scope.value(reduction.value))
