"""The two sides of a GEMM as bodies that give one element, however their weights are packed."""

from collections.abc import Sequence

from graphkiln.ir.immutable import immutable
from graphkiln.ir.size import Size, Symbol, index_symbol
from graphkiln.ir.types import FLOAT32, INT32, DType
from graphkiln.ops.views import flatten
from graphkiln.planner.ir.expressions import Apply, Load, ScalarExpr, literal, position, walk
from graphkiln.planner.ir.kernels import Gemm, volume
from graphkiln.planner.ir.packing import BlockQuantization
from graphkiln.targets.gpu.codegen.scope import BlockScope
from graphkiln.targets.gpu.target import Tile

WHOLE = 2**23
"""The last bit of this float32 counts 1. Putting a code there is quicker than converting it."""


@immutable
class Operands:
    lhs: ScalarExpr
    right_sides: Sequence[ScalarExpr]
    k: Sequence[Symbol]
    words: Sequence[Symbol] | None = None
    """If elements share words, the loops over those. The loads of the rhs depend on them, and not on `k`."""

    def down_rhs(self, scope: BlockScope, tile: Tile, step: Size) -> BlockScope:
        """The scope of one step's block of the rhs. Each word is loaded once."""
        down = scope.distribute(self.k, tile.k, 0, step, summed=True)
        if self.words is None:
            return down
        per_word = self.k[-1].extent // self.words[-1].extent
        assert isinstance(per_word, int) and tile.k % per_word == 0
        words = scope.distribute(self.words, tile.k // per_word, 0, step, summed=True)
        shape = f"{tile.k // per_word}, {per_word}, {tile.columns}"
        loads = (node for node in walk(*self.right_sides) if isinstance(node, Load))
        return down.at(
            {load: scope.let(f"device.repeat_rows({words.value(load)}, {shape})") for load in loads}
        )


def operands_of(kernel: Gemm) -> Operands:
    if blocks := kernel.blocks:
        assert not blocks.in_bytes, "a pass takes the rounding of the lhs away"
        element, word = index_symbol("element", blocks.size), index_symbol("word", blocks.code_words)
        lhs = Load(kernel.lhs.dtype, kernel.lhs.slot, kernel.lhs.offset + element, (), ())
        sides = [_dequantised(kernel, rhs, blocks, element, word) for rhs in kernel.right_sides]
        return Operands(lhs, sides, (*kernel.k, element), (*kernel.k, word))
    if not kernel.packing:
        return Operands(kernel.lhs, kernel.right_sides, kernel.k)
    offset = _in_panels(kernel, flatten(kernel.k, tuple(loop.extent for loop in kernel.k)), volume(*kernel.k))
    sides = [Load(rhs.dtype, rhs.slot, rhs.offset + offset, (), rhs.indirect) for rhs in kernel.right_sides]
    return Operands(kernel.lhs, sides, kernel.k)


def _in_panels(kernel: Gemm, line: Size, lines: Size) -> Size:
    """The offset of one of the `lines` elements that each column of the rhs has."""
    assert kernel.packing is not None
    nr = kernel.packing.nr
    panel, lane = kernel.n // nr, kernel.n % nr
    return (panel * lines + line) * nr + lane


def _dequantised(
    kernel: Gemm, rhs: Load, blocks: BlockQuantization, element: Symbol, word: Symbol
) -> ScalarExpr:
    (block,), per_word = kernel.k, 32 // blocks.bits

    def apply(function: str, *args: ScalarExpr) -> ScalarExpr:
        return Apply(args[0].dtype, function, args)

    def column_word(dtype: DType, number: Size) -> ScalarExpr:
        offset = _in_panels(kernel, block * blocks.rhs_words + number, block.extent * blocks.rhs_words)
        return Load(dtype, rhs.slot, rhs.offset + offset, (), rhs.indirect)

    def whole_number(bits: ScalarExpr, less: int) -> ScalarExpr:
        placed = apply("or", bits, Apply(INT32, "bitcast", (literal(WHOLE, FLOAT32),)))
        return apply("sub", Apply(FLOAT32, "bitcast", (placed,)), literal(WHOLE + less, FLOAT32))

    shift = Apply(INT32, "cast", (position(element % 4 * 8 + element % per_word // 4 * blocks.bits),))
    field = apply("shr", column_word(INT32, word), apply("and", shift, literal(31, INT32)))
    code, scale = (
        apply("and", field, literal(2**blocks.bits - 1, INT32)),
        column_word(FLOAT32, blocks.code_words),
    )
    if blocks.has_zero_points:
        return apply("fma", whole_number(code, 0), scale, column_word(FLOAT32, blocks.code_words + 1))
    return apply("mul", whole_number(code, 2 ** (blocks.bits - 1)), scale)
