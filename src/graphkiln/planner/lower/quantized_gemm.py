"""Lowers a GEMM whose weights stay quantised in blocks. One step along K is one block, or two."""

from graphkiln import ops
from graphkiln.ir.module import Value
from graphkiln.ir.narrow import BFLOAT16
from graphkiln.ir.size import Size, Symbol, index_symbol, product
from graphkiln.ir.types import FLOAT32, INT8, INT32, DType
from graphkiln.ops.quantized import MIN_PEAK, BlockMatMul
from graphkiln.planner.fusion.epilogues import Epilogue
from graphkiln.planner.ir.expressions import Apply, Load, Reduction, ScalarExpr, Store, literal, rebuild
from graphkiln.planner.ir.kernels import Gemm, LoopNest, volume
from graphkiln.planner.ir.packing import BlockQuantization, QuantizedMatrix, Unpacked
from graphkiln.planner.ir.plan import Buffer
from graphkiln.planner.lower.bodies import BodyWriter
from graphkiln.planner.lower.builder import PlanBuilder, temporary
from graphkiln.planner.lower.gemm import epilogue_store, linear_load


def plan_quantized_gemm(builder: PlanBuilder, epilogue: Epilogue, op: BlockMatMul) -> None:
    writer = builder.writer(epilogue.gemm.instruction)
    builder.steps.append(writer.launch(quantized_gemm(builder, writer, epilogue, op)))


def quantized_gemm(
    builder: PlanBuilder, writer: BodyWriter, epilogue: Epilogue, op: BlockMatMul, matrix: Size = 0
) -> Gemm:
    """If the weights are a stack, all are packed, and the kernel reads that `matrix`."""
    x, *constants = epilogue.gemm.args[:4]
    weights = QuantizedMatrix(*(array for arg in constants if (array := ops.constant_of(arg)) is not None))
    *stack, columns, count = weights.scales.shape
    packing = builder.machine.block_packing(_offered_layout(op, weights), columns)
    blocks = packing.blocks
    assert blocks is not None
    m, n, block = index_symbol("m", x.shape[0]), index_symbol("n", columns), index_symbol("k", count)
    if op.in_bytes:
        if (x, op.size) not in builder.rounded:
            builder.rounded[x, op.size] = _round_to_bytes(builder, epilogue.gemm, blocks, m, block)
        lhs = Load(INT32, writer.slot(builder.rounded[x, op.size]), _record(blocks, m, block), (), ())
    else:
        element = index_symbol("j", op.size)
        lhs = linear_load(builder, writer, x, (m, block * op.size + element), [block, element], dense=True)
        lhs = rebuild(lhs, {element: 0})

    step = index_symbol("k", count // blocks.per_step)
    lhs = rebuild(lhs, {block: step * blocks.per_step})
    elements = packing.matrix_elements(step.extent, columns)
    unpacked = Unpacked(weights, packing, len(stack))
    packed = Buffer("packed", packing.dtype, product(stack) * elements, unpacked=unpacked)
    rhs = Load(packing.dtype, writer.slot(packed), matrix * elements, (), ())
    store = epilogue_store(builder, writer, epilogue, (m, n))
    return Gemm(store, "matmul", (), m, n, (step,), lhs, rhs, packing)


def _offered_layout(op: BlockMatMul, weights: QuantizedMatrix) -> BlockQuantization:
    """Two scales share a word if bfloat16 holds them. It usually does for weights that were trained in it."""
    has_zero_points, scales = bool((weights.zero_points != 2 ** (op.bits - 1)).any()), weights.scales
    may_pair = op.in_bytes and not has_zero_points and scales.shape[-1] % 2 == 0
    per_step = 2 if may_pair and (scales.astype(BFLOAT16) == scales).all() else 1
    return BlockQuantization(op.bits, op.size, op.in_bytes, has_zero_points, per_step)


def _record(blocks: BlockQuantization, row: Symbol, block: Symbol) -> Size:
    return (row * block.extent + block) * blocks.lhs_words


def _round_to_bytes(
    builder: PlanBuilder, gemm: Value, blocks: BlockQuantization, row: Symbol, block: Symbol
) -> Buffer:
    """Add the kernel that makes a record of each block of the lhs."""
    writer, count = builder.writer(gemm.instruction), volume(row, block) * blocks.lhs_words
    records = builder.reserve(temporary(INT32, count), count)

    def apply(function: str, *args: ScalarExpr | float, dtype: DType = FLOAT32) -> ScalarExpr:
        return Apply(
            dtype, function, tuple(a if isinstance(a, ScalarExpr) else literal(a, FLOAT32) for a in args)
        )

    def element(loop: Symbol) -> ScalarExpr:
        return writer.read(gemm.args[0], (row, block * blocks.size + loop))

    def rounded(loop: Symbol) -> ScalarExpr:
        return apply("round", apply("mul", element(loop), apply("div", 127, apply("max", peak, MIN_PEAK))))

    each, reduced = index_symbol("j", blocks.size), index_symbol("r", blocks.size)
    peak = Reduction(FLOAT32, "max", (reduced,), apply("abs", element(reduced)))
    start, after_codes = _record(blocks, row, block), blocks.size // 4
    total = apply("cast", Reduction(FLOAT32, "add", (reduced,), rounded(reduced)), dtype=INT32)
    parts = [
        (4 * start + each, apply("cast", rounded(each), dtype=INT8)),
        (start + after_codes, apply("div", peak, 127)),
        (start + after_codes + 1, total),
    ]
    first, *others = (
        Store(value.dtype, writer.slot(records), offset, value, (), ()) for offset, value in parts
    )
    builder.steps.append(writer.launch(LoopNest(first, (row, block), (each,), False, tuple(others))))
    return records
