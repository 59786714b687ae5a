"""Plans a product whose weights stay quantised in blocks. One step of its depth is one block."""

import numpy as np

from graphkiln import ops
from graphkiln.ir.module import Value
from graphkiln.ir.narrow import BFLOAT16
from graphkiln.ir.size import Size, Symbol, ceil_div, index_symbol
from graphkiln.ir.types import FLOAT32, INT8, INT32, Array, DType
from graphkiln.ops.quantized import SMALLEST_PEAK, BlockMatMul
from graphkiln.planner.fusion.epilogues import Epilogue
from graphkiln.planner.ir.expressions import Apply, Load, Reduction, ScalarExpr, Store, literal, rebuild
from graphkiln.planner.ir.kernels import BlockQuantization, Gemm, LoopNest, volume
from graphkiln.planner.ir.plan import Buffer
from graphkiln.planner.lower.builder import PlanBuilder, temporary
from graphkiln.planner.lower.gemm import epilogue_store, linear_load


def plan_quantized_gemm(builder: PlanBuilder, epilogue: Epilogue, op: BlockMatMul) -> None:
    x, *constants = epilogue.product.args
    codes, zero_points, scales = (array for arg in constants if (array := ops.constant_of(arg)) is not None)
    columns, count = scales.shape
    has_zero_points = bool((zero_points != 2 ** (op.bits - 1)).any())
    may_pair = builder.machine.needs_panels and op.in_bytes and not has_zero_points
    pairs = _paired(scales) if may_pair else None
    blocks = BlockQuantization(
        op.bits, op.size, op.in_bytes, has_zero_points, in_step=1 if pairs is None else 2
    )
    row, column, block = index_symbol("m", x.shape[0]), index_symbol("n", columns), index_symbol("k", count)
    writer = builder.writer(epilogue.product.instruction)
    if op.in_bytes:
        if (x, op.size) not in builder.packed:
            builder.packed[x, op.size] = _round_to_bytes(builder, epilogue.product, blocks, row, block)
        left = Load(INT32, writer.slot(builder.packed[x, op.size]), _record(blocks, row, block), (), ())
    else:
        element = index_symbol("j", op.size)
        left = linear_load(builder, writer, x, (row, block * op.size + element), [block, element], dense=True)
        left = rebuild(left, {element: 0})

    panel = builder.machine.panel_width(columns, FLOAT32, is_coded=True)
    factors = [scales, -zero_points * scales][: 1 + has_zero_points]
    if pairs is not None:
        codes, factors = codes.reshape(columns, count // 2, -1), [pairs]
    step, words = index_symbol("k", count // blocks.in_step), _words(codes, factors, op.bits)
    left = rebuild(left, {block: step * blocks.in_step})
    packed = Buffer("packed", FLOAT32, ceil_div(columns, panel) * panel * len(words), words, panel)
    right, store = (
        Load(FLOAT32, writer.slot(packed), 0, (), ()),
        epilogue_store(builder, writer, epilogue, (row, column)),
    )
    builder.steps.append(
        writer.launch(Gemm(store, "matmul", (), row, column, (step,), left, right, panel, blocks))
    )


def _paired(scales: Array) -> Array | None:
    """Two scales to a word, if bfloat16 holds them. It usually does for weights that were trained in it."""
    halves = scales.astype(BFLOAT16, order="C")
    return halves.view(FLOAT32) if scales.shape[1] % 2 == 0 and (halves == scales).all() else None


def _words(codes: Array, factors: list[Array], bits: int) -> Array:
    """A column of 32-bit words for each column of the weights, laid out as `BlockQuantization` describes."""
    shifts = range(0, 8, bits)
    fields = np.ascontiguousarray(np.stack([codes >> shift & 2**bits - 1 for shift in shifts], -1))
    by_word = fields.reshape(*codes.shape[:2], -1, len(shifts), 4).view(np.uint32)[..., 0]
    words = np.bitwise_or.reduce(by_word << np.array(shifts, np.uint32), -1).view(FLOAT32)
    return np.concatenate([words, *(factor[..., None] for factor in factors)], -1).reshape(len(codes), -1).T


def _record(blocks: BlockQuantization, row: Symbol, block: Symbol) -> Size:
    return (row * block.extent + block) * blocks.lhs_words


def _round_to_bytes(
    builder: PlanBuilder, product: Value, blocks: BlockQuantization, row: Symbol, block: Symbol
) -> Buffer:
    """Add the kernel that makes a record of each block of the left side."""
    writer, count = builder.writer(product.instruction), volume(row, block) * blocks.lhs_words
    records = builder.reserve(temporary(INT32, count), count)

    def apply(function: str, *args: ScalarExpr | float, dtype: DType = FLOAT32) -> ScalarExpr:
        return Apply(
            dtype, function, tuple(a if isinstance(a, ScalarExpr) else literal(a, FLOAT32) for a in args)
        )

    def element(loop: Symbol) -> ScalarExpr:
        return writer.read(product.args[0], (row, block * blocks.size + loop))

    def rounded(loop: Symbol) -> ScalarExpr:
        return apply(
            "round", apply("mul", element(loop), apply("div", 127, apply("max", peak, SMALLEST_PEAK)))
        )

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
