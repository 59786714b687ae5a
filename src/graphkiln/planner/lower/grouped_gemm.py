"""Lowers a GEMM whose rows choose their weights, to ordinary GEMMs on one stack of packed matrices.

if there are few rows       one batched GEMM, with a single row and its matrix in each item
else                        for each run of rows that name one matrix: a GEMM of just those rows
"""

from collections.abc import Callable
from dataclasses import replace

from graphkiln import ops
from graphkiln.ir.condition import less, less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.size import Size, Symbol, bounds, index_symbol
from graphkiln.ir.types import BOOL, INT64
from graphkiln.ops.grouped import GroupedMatMul
from graphkiln.ops.quantized import BlockMatMul
from graphkiln.planner.fusion.epilogues import Epilogue
from graphkiln.planner.ir.expressions import Apply, Inside, Load, Reduction, Store, position, rebuild, select
from graphkiln.planner.ir.kernels import Gemm
from graphkiln.planner.ir.plan import Assign, Jump, Label, ReadSizes
from graphkiln.planner.lower.bodies import BodyWriter
from graphkiln.planner.lower.builder import PlanBuilder, temporary
from graphkiln.planner.lower.gemm import epilogue_store, linear_load, packed_rhs, packing_for
from graphkiln.planner.lower.loops import make_loop_nest
from graphkiln.planner.lower.quantized_gemm import quantized_gemm


def plan_grouped_gemm(builder: PlanBuilder, epilogue: Epilogue, op: GroupedMatMul) -> None:
    value = epilogue.gemm
    weights, writer = value.args[1], builder.writer(value.instruction)
    matrix = index_symbol("matrix", weights.shape[0])
    if isinstance(op.gemm, BlockMatMul):
        kernel = quantized_gemm(builder, writer, epilogue, op.gemm, matrix)
    else:
        kernel = _plain_gemm(builder, writer, epilogue, matrix)
    if builder.machine.always_packs and kernel.packing is None:
        _each_run(builder, writer, value, lambda number: _packed_now(builder, writer, kernel, value, number))
        return
    are_few, many, end = less_equal(value.shape[0], op.few_rows), Label(), Label()
    if are_few.known is None:
        builder.steps.append(Jump(many, unless=are_few))
    if are_few.known is not False:
        _each_row(builder, writer.fork(), value, kernel, matrix)
    if are_few.known is None:
        builder.steps += [Jump(end), many]
    if not are_few.known:
        _each_run(builder, writer, value, lambda n: replace(kernel, rhs=rebuild(kernel.rhs, {matrix: n})))
    if are_few.known is None:
        builder.steps.append(end)


def _plain_gemm(builder: PlanBuilder, writer: BodyWriter, epilogue: Epilogue, matrix: Symbol) -> Gemm:
    """For all the rows and one `matrix`. Only weights that are constant are packed."""
    x, weights, _ = epilogue.gemm.args
    m, n, k = map(index_symbol, "mnk", (*epilogue.gemm.shape, x.shape[1]))
    lhs = linear_load(builder, writer, x, (m, k), [k], dense=x.dtype.itemsize < 4)
    if ops.constant_of(weights) is None:
        packing, rhs = None, writer.load(weights, (matrix, k, n))
    else:
        packing, within_step = packing_for(builder, x, weights, n.extent, -2), index_symbol("kr", 1)
        assert packing.kr == 1, "no pass makes the operands narrow enough to share a word"
        rhs = packed_rhs(builder, writer, weights, (matrix, k, n), packing, [matrix], [k], within_step, n)
    store = epilogue_store(builder, writer, epilogue, (m, n))
    return Gemm(store, "matmul", (), m, n, (k,), lhs, rhs, packing)


def _packed_now(builder: PlanBuilder, writer: BodyWriter, kernel: Gemm, value: Value, matrix: Size) -> Gemm:
    """Of weights that are not constant, a kernel packs just the matrix in hand."""
    (x, weights, _), (k,), n = value.args, kernel.k, kernel.n
    packing = packing_for(builder, x, weights, n.extent, -2)
    rhs = packed_rhs(builder, writer, weights, (matrix, k, n), packing, [], [k], index_symbol("kr", 1), n)
    return replace(kernel, rhs=rhs, packing=packing)


def _on_rows(kernel: Gemm, first: Size, count: Size) -> Gemm:
    m = index_symbol("m", count)
    lhs, store = (rebuild(body, {kernel.m: first + m}) for body in (kernel.lhs, kernel.store))
    assert isinstance(lhs, Load) and isinstance(store, Store)
    return replace(kernel, m=m, lhs=lhs, store=store)


def _each_row(builder: PlanBuilder, writer: BodyWriter, value: Value, kernel: Gemm, matrix: Symbol) -> None:
    row, rhs = index_symbol("row", kernel.m.extent), kernel.rhs
    number = writer.checked(value.instruction, writer.read(value.args[-1], (row,)), matrix.extent)
    chosen = Load(rhs.dtype, rhs.slot, rhs.offset, (), ((matrix, number),))
    builder.steps.append(writer.launch(replace(_on_rows(kernel, row, 1), batch=(row,), rhs=chosen)))


def _each_run(
    builder: PlanBuilder, writer: BodyWriter, value: Value, for_matrix: Callable[[Size], Gemm]
) -> None:
    """These loops never nest, so all have the same symbols, and like layers share their kernels."""
    rows, matrices = value.shape[0], value.args[1].shape[0]
    first = Symbol("$first", "data", 0, bounds(rows)[1])
    matrix = Symbol("$matrix", "data", 0, max(bounds(matrices)[1] - 1, 0))
    count = Symbol("$count", "data", 1, max(bounds(rows)[1], 1))
    start, end = Label(), Label()
    builder.steps += [Assign({first: 0}), start, Jump(end, unless=less(first, rows))]
    _find_run(builder, value, first, (matrix, count))
    kernel = _on_rows(for_matrix(matrix), first, count)
    builder.steps += [writer.launch(kernel), Assign({first: first + count}), Jump(start), end]


def _find_run(builder: PlanBuilder, value: Value, first: Symbol, symbols: tuple[Symbol, Symbol]) -> None:
    """Bind the symbols to the matrix of the `first` row, and to how many rows in a row name it from there."""
    writer, groups, found = builder.writer(value.instruction), value.args[-1], temporary(INT64, 2)
    later, which = index_symbol("r", value.shape[0] - first), index_symbol("i", 2)
    group = writer.read(groups, (first,))
    is_same = Apply(BOOL, "eq", (writer.read(groups, (first + later,)), group))
    count = Reduction(INT64, "min", (later,), select(is_same, position(later.extent), position(later)))
    matrix = writer.checked(value.instruction, group, value.args[1].shape[0])
    store = Store(INT64, writer.slot(found), which, select(Inside(BOOL, (-which,)), matrix, count), (), ())
    builder.steps.append(writer.launch(make_loop_nest(store, [which])))
    builder.steps.append(ReadSizes(found, symbols, value.instruction))
