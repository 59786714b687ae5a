"""Checks that each kernel's operands lie as its kind assumes. A failure is a bug in the planner.

It runs on every plan, since code that was generated from a false assumption gives wrong answers in silence.
"""

from graphkiln.ir.size import Size, Symbol, stride_of, symbols_of
from graphkiln.ops.views import flatten
from graphkiln.planner.ir.expressions import Load, ScalarExpr, Store, walk
from graphkiln.planner.ir.indices import loops_of
from graphkiln.planner.ir.kernels import (
    AttentionMerge,
    Bands,
    ForestWalk,
    Gemm,
    Kernel,
    Sort,
    Suppression,
    TiledAttention,
    TileTransform,
    volume,
)
from graphkiln.planner.ir.packing import Machine
from graphkiln.planner.ir.plan import Launch, Plan


class BadPlan(AssertionError):
    pass


def verify_plan(plan: Plan, machine: Machine) -> None:
    launches = {step.kernel: step for step in plan.steps if isinstance(step, Launch)}
    for kernel, launch in launches.items():
        try:
            _check_kernel(kernel, machine)
        except BadPlan as error:
            nodes = ", ".join(origin.op_type for origin in launch.origins)
            raise BadPlan(f"in the {kernel.kind} kernel for {nodes}, {error}") from None
    for step in plan.steps:
        if isinstance(step, Launch):
            _check_buffers(step)


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise BadPlan(problem)


def _check_buffers(launch: Launch) -> None:
    for store in launch.kernel.stores:
        kind = launch.slots[store.slot].kind
        _require(kind not in ("constant", "packed", "host"), f"a kernel writes to a {kind} buffer")


def _check_kernel(kernel: Kernel, machine: Machine) -> None:
    if isinstance(kernel, Bands):
        _check_bands(kernel, machine)
    elif not isinstance(kernel, TiledAttention | AttentionMerge):  # Those have loops for each way of running.
        _check_loops(kernel.roots, "the body", *kernel.loops)
    match kernel:
        case Gemm():
            _check_gemm(kernel, machine)
        case TiledAttention():
            _check_attention(kernel)
        case TileTransform():
            _check_loops([kernel.source], "the square", *kernel.rows, *kernel.reads)
            _check_loops([kernel.store], "the store", *kernel.rows, *kernel.writes)
        case ForestWalk():
            _check_dense(kernel.rows, "the rows", kernel.feature)
        case Sort() | Suppression():
            _check_loops([kernel.scratch], "the scratch memory", *kernel.rows)


def _check_loops(roots: tuple[ScalarExpr, ...] | list[ScalarExpr], name: str, *allowed: Symbol) -> None:
    others = {symbol for root in roots for symbol in root.symbols if symbol.kind == "index"} - set(allowed)
    _require(not others, f"{name} must not depend on {sorted(map(str, others))}")


def _stride(load: Load, name: str, loop: Symbol) -> Size:
    """A kernel works out one address, and then steps from it."""
    stride = stride_of(load.offset, loop)
    is_even = stride is not None and not loops_of(stride)
    _require(is_even and not load.indirect, f"the offset of {name}, {load.offset}, is not linear in {loop}")
    _require(loop not in symbols_of(*load.mask), f"the mask of {name} depends on {loop}")
    assert stride is not None
    return stride


def _check_dense(load: Load, name: str, loop: Symbol, step: int = 1) -> None:
    stride = _stride(load, name, loop)
    _require(stride == step or loop.extent == 1, f"{name} has the stride {stride} along {loop}, not {step}")


def _check_gemm(kernel: Gemm, machine: Machine) -> None:
    lhs, rhs, last = kernel.lhs, kernel.rhs, kernel.k[-1]
    _check_loops([lhs], "the lhs", *kernel.batch, kernel.m, *kernel.k)
    _check_loops([kernel.store], "the epilogue", *kernel.batch, kernel.m, kernel.n)
    for loop in *kernel.groups, last:
        _stride(lhs, "the lhs", loop)
    # A row in the padding reads a page of zeros instead, and must not leave it.
    if lhs.mask or (kernel.packing and kernel.packing.needs_dense_lhs):
        _check_dense(lhs, "the lhs", last, kernel.packing.kr if kernel.packing else 1)
    if kernel.packing:
        _check_loops([rhs], "the packed rhs", *kernel.batch)
        _require(not rhs.mask, "the packed rhs has a mask")
    else:
        _require(not machine.always_packs, "the rhs is not packed")
        _check_loops([rhs], "the rhs", *kernel.batch, kernel.n, *kernel.k)


def _check_bands(kernel: Bands, machine: Machine) -> None:
    buffers = {buffer.slot: buffer for buffer in kernel.buffers}
    for stage in kernel.stages:
        _check_kernel(stage, machine)
        loops = (stage.m,) if isinstance(stage, Gemm) else stage.rows[:-1]
        _require(volume(*loops) == kernel.gemm.m.extent, "the stages do not have the same rows")
        row = flatten(loops, tuple(loop.extent for loop in loops))
        for node in walk(*stage.roots):
            if isinstance(node, Load | Store) and node.slot in buffers:
                in_row = node.offset * node.dtype.itemsize - row * buffers[node.slot].row_bytes
                _require(symbols_of(in_row).isdisjoint(loops), "a stage reaches into another row of its band")


def _check_attention(kernel: TiledAttention) -> None:
    batch, row = kernel.batch, kernel.row
    _check_dense(kernel.queries, "the queries", kernel.depth)
    _check_loops([kernel.queries], "the queries", *batch, row, kernel.depth)
    for name, load, along in (
        ("the keys", kernel.keys, kernel.depth),
        ("the values", kernel.values, kernel.feature),
    ):
        _check_loops([load], name, *batch, kernel.key, along)
        for loop in kernel.key, along:
            _stride(load, name, loop)
    _require(not (kernel.queries.mask or kernel.keys.mask or kernel.values.mask), "an operand has a mask")
    _check_loops([kernel.bias], "the bias", *batch, row, kernel.key)
    _check_loops([kernel.first, kernel.stop, kernel.sink], "the window or the sink", *batch, row)
    _check_loops([kernel.store], "the store", *batch, row, kernel.feature)
    if partials := kernel.partials:
        _check_dense(kernel.keys, "the keys", kernel.depth)
        _check_dense(kernel.values, "the values", kernel.feature)
        _check_loops([partials.record], "a record", *batch, partials.chunk, partials.row)
