"""The kinds of kernel. Each is an anchor, which a target knows how to run fast, with scalar bodies around it.

Loops are index symbols, listed from the outermost to the innermost. A kernel names its buffers only by
number, so equal work on different tensors is one kernel.
"""

from dataclasses import dataclass
from functools import cached_property

from graphkiln.ir.size import Size, Symbol, product, symbols_of, total
from graphkiln.ops import Attention
from graphkiln.ops.reductions import Combiner
from graphkiln.planner.ir.expressions import Apply, Load, Reduction, ScalarExpr, Store, position, walk


def volume(*loops: Symbol) -> Size:
    return product(loop.extent for loop in loops)


@dataclass(frozen=True)
class Kernel:
    store: Store

    @property
    def kind(self) -> str:
        raise NotImplementedError

    @property
    def loops(self) -> tuple[Symbol, ...]:
        raise NotImplementedError

    @property
    def roots(self) -> tuple[ScalarExpr, ...]:
        return (self.store,)

    @property
    def flops(self) -> Size:
        """The arithmetic of the direct method, with a multiplication and an addition counted apart."""
        return 0

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The sizes that the kernel is given at run time."""
        found = symbols_of(*(loop.extent for loop in self.loops)).union(
            *(root.symbols for root in self.roots)
        )
        return tuple(sorted((symbol for symbol in found if symbol.kind != "index"), key=lambda s: s.key))


@dataclass(frozen=True)
class LoopNest(Kernel):
    """Pointwise work and reductions: for each row, compute the folds, then store along the inner loops."""

    rows: tuple[Symbol, ...]
    inner: tuple[Symbol, ...]
    across_rows: bool
    """Whether memory runs along the last row loop, rather than along the folds and the inner loops."""
    more_stores: tuple[Store, ...] = ()
    """Further elements of the same buffer, which share most of their arithmetic with the first."""

    @property
    def roots(self) -> tuple[Store, ...]:
        return self.store, *self.more_stores

    @cached_property
    def reductions(self) -> tuple[Reduction, ...]:
        return tuple(node for node in walk(*self.roots) if isinstance(node, Reduction))

    @property
    def kind(self) -> str:
        return "reduce" if self.reductions else "pointwise"

    @property
    def loops(self) -> tuple[Symbol, ...]:
        return self.rows + self.inner

    @property
    def flops(self) -> Size:
        """Only sums of products count, such as those of a depthwise convolution."""
        return 2 * total(
            volume(*self.rows, *reduction.loops) for reduction in self.reductions if reduction.factors
        )

    @cached_property
    def cost(self) -> Size:
        """Roughly, how many loads and operations the whole kernel does."""

        def operations(loops: tuple[Symbol, ...], *roots: ScalarExpr) -> Size:
            nodes = walk(*roots, using=frozenset(loops or self.rows))
            return volume(*loops) * (1 + sum(isinstance(node, Apply | Load) for node in nodes))

        reducing = total(operations(reduction.loops, reduction.value) for reduction in self.reductions)
        return volume(*self.rows) * (reducing + operations(self.inner, *self.roots))


@dataclass(frozen=True)
class BlockQuantization:
    """How a product's operands are stored when one step of its depth is a block of quantised weights.

    A column has the words of its codes, its scale, and with zero points `-scale * zero_point`. Each byte of
    a word has several fields. The lowest fields of its bytes are four codes in a row, and so are the next.

    A row has its floats. With `in_bytes` it has a record: their int8 codes, their scale, and the codes' sum.
    """

    bits: int
    size: int
    in_bytes: bool
    has_zero_points: bool
    """Without them, the zero point is the middle code."""
    in_step: int = 1
    """A step may take two blocks in bytes, whose scales then share the word after their codes as bfloat16."""

    @property
    def code_words(self) -> int:
        return self.size * self.bits // 32

    @property
    def rhs_words(self) -> int:
        return self.in_step * self.code_words + 1 + self.has_zero_points

    @property
    def lhs_words(self) -> int:
        return self.size // 4 + 2 if self.in_bytes else self.size


@dataclass(frozen=True)
class Gemm(Kernel):
    """A matrix product or a convolution: the accumulator is the sum of `left * right` over the depth loops.

    The offset of `lhs` may be any expression, but is linear in the last depth loop, which its mask does
    not mention. `rhs` is packed: its offset leads to `[column // panel][*depth][column % panel]`.

    If the machine needs panels, a step of the last depth loop is a 32-bit word of bytes or bfloat16 on both
    sides. If not, `panel` may be 0, and `rhs` is then an ordinary load.
    """

    name: str
    batch: tuple[Symbol, ...]
    m: Symbol
    n: Symbol
    k: tuple[Symbol, ...]
    lhs: Load
    rhs: Load
    panel: int
    blocks: BlockQuantization | None = None

    @property
    def kind(self) -> str:
        return self.name

    @property
    def loops(self) -> tuple[Symbol, ...]:
        return (*self.batch, self.m, self.n, *self.k)

    @property
    def roots(self) -> tuple[ScalarExpr, ...]:
        return self.store, self.lhs, self.rhs

    @property
    def flops(self) -> Size:
        in_word = max(self.rhs.dtype.itemsize // self.lhs.dtype.itemsize, 1)
        per_step = self.blocks.in_step * self.blocks.size if self.blocks else in_word
        return 2 * volume(*self.loops) * per_step


@dataclass(frozen=True)
class TiledAttention(Kernel):
    """The `Attention` op. A row is one query of one of the heads that share their keys.

    Queries run along memory with their depth loop. Keys and values are linear in both of their loops.
    """

    op: Attention
    batch: tuple[Symbol, ...]
    row: Symbol
    key: Symbol
    depth: Symbol
    feature: Symbol
    queries: Load
    keys: Load
    values: Load
    bias: ScalarExpr
    first: ScalarExpr
    stop: ScalarExpr
    sink: ScalarExpr

    @property
    def kind(self) -> str:
        return "attention"

    @property
    def is_windowed(self) -> bool:
        """Whether some queries may see only a range of the keys."""
        return (self.first, self.stop) != (position(0), position(self.key.extent))

    @property
    def loops(self) -> tuple[Symbol, ...]:
        return (*self.batch, self.row, self.key, self.depth, self.feature)

    @property
    def roots(self) -> tuple[ScalarExpr, ...]:
        return self.store, self.queries, self.keys, self.values, self.bias, self.first, self.stop, self.sink

    @property
    def flops(self) -> Size:
        return 2 * volume(*self.batch, self.row, self.key) * (self.depth.extent + self.feature.extent)


@dataclass(frozen=True)
class Sequential(Kernel):
    """Work whose steps must be taken in order, though its rows are independent."""

    rows: tuple[Symbol, ...]
    steps: tuple[Symbol, ...]

    @property
    def loops(self) -> tuple[Symbol, ...]:
        return self.rows + self.steps


@dataclass(frozen=True)
class ScatterUpdate(Sequential):
    """Stores at offsets that come from data, over what is there or combined with it."""

    combine: Combiner | None

    @property
    def kind(self) -> str:
        return "scatter"


@dataclass(frozen=True)
class Scan(Sequential):
    """Stores the value combined with those of all earlier steps."""

    combine: Combiner

    @property
    def kind(self) -> str:
        return "cumulative"


@dataclass(frozen=True)
class Sort(Sequential):
    """Stores the steps in the order of their keys."""

    keys: ScalarExpr
    descending: bool
    room: Load
    """Where the row has four int64 for each step to itself."""

    @property
    def kind(self) -> str:
        return "sort"

    @property
    def roots(self) -> tuple[ScalarExpr, ...]:
        return self.store, self.keys, self.room
