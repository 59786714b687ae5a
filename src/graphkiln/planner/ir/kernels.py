"""The kinds of kernel. Each is an anchor, which a target knows how to run fast, with scalar bodies around it.

Loops are index symbols, listed from the outermost to the innermost. A kernel names its buffers only by
number, so equal work on different tensors is one kernel.
"""

from collections.abc import Iterator
from dataclasses import fields
from functools import cached_property

from graphkiln.ir.immutable import immutable
from graphkiln.ir.size import Expr, Size, Symbol, product, symbols_of, total
from graphkiln.ir.types import FLOAT32, INT8, INT32, DType
from graphkiln.ops import Attention
from graphkiln.ops.matmul import sum_type
from graphkiln.ops.reductions import Combiner
from graphkiln.planner.ir.expressions import Apply, Load, Reduction, ScalarExpr, Store, position, walk
from graphkiln.planner.ir.packing import BlockQuantization, Packing

KEY_CHUNK = 64
"""Decoding cuts the keys into chunks of this length. It is fixed, so that threads do not change the bits."""
MAX_LANES = 16
"""Of float32. Memory with so many to spare can be read in whole vectors."""
FEW_KEPT = 4
"""A sort that keeps at most one step in this many selects them, and leaves the rest unsorted."""


def volume(*loops: Symbol) -> Size:
    return product(loop.extent for loop in loops)


@immutable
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
    def stores(self) -> tuple[Store, ...]:
        """They may write to several buffers."""
        return tuple(root for root in self.roots if isinstance(root, Store))

    @property
    def flops(self) -> Size:
        """The arithmetic of the direct method, with a multiplication and an addition counted apart."""
        return 0

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The sizes that the kernel is given at run time."""
        found = {size for symbol in _symbols_in(self) for size in symbols_of(symbol, symbol.extent)}
        return tuple(sorted((symbol for symbol in found if symbol.kind != "index"), key=lambda s: s.key))


def _symbols_in(item: object) -> Iterator[Symbol]:
    if isinstance(item, Expr | ScalarExpr):
        yield from item.symbols
    elif isinstance(item, Kernel | Partials):
        yield from _symbols_in(tuple(getattr(item, field.name) for field in fields(item)))
    elif isinstance(item, tuple):
        for each in item:
            yield from _symbols_in(each)


@immutable
class LoopNest(Kernel):
    """Pointwise work and reductions: for each row, reduce, and then store along the inner loops."""

    rows: tuple[Symbol, ...]
    inner: tuple[Symbol, ...]
    across_rows: bool
    """Whether memory runs along the last row loop, rather than along the reductions and the inner loops."""
    more_stores: tuple[Store, ...] = ()
    """Further elements, which share the loops and perhaps some arithmetic with the first."""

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


@immutable
class Gemm(Kernel):
    """A matrix multiplication or a convolution: the accumulator is the sum of `lhs * rhs` over the `k` loops.

    The offset of `lhs` may be any expression, but is linear in the last `k` loop, which its mask does not
    mention. With a `packing`, one step of that loop is as many elements as the packing says, and the offset
    of `rhs` leads only to the start of its matrix. Without one, `rhs` is an ordinary load. Data may choose
    the matrix, by an indirect index of `rhs` that only the batch decides.
    """

    name: str
    batch: tuple[Symbol, ...]
    m: Symbol
    n: Symbol
    k: tuple[Symbol, ...]
    lhs: Load
    rhs: Load
    packing: Packing | None

    @property
    def blocks(self) -> BlockQuantization | None:
        return self.packing.blocks if self.packing else None

    @property
    def right_sides(self) -> tuple[Load, ...]:
        return (self.rhs,)

    @property
    def chooses_matrix(self) -> bool:
        """Whether it depends on data where in their buffer the weights start."""
        starts_from_data = any(symbol.kind == "data" for symbol in symbols_of(self.rhs.offset))
        return self.packing is not None and (starts_from_data or bool(self.rhs.indirect))

    @property
    def groups(self) -> tuple[Symbol, ...]:
        """The batch of a convolution. Its matrices lie side by side, and read the same pixels."""
        return self.batch if self.name == "conv" else ()

    @property
    def accumulator(self) -> DType:
        if self.blocks:
            return FLOAT32
        return INT32 if self.rhs.dtype == INT8 else sum_type(self.lhs.dtype, self.rhs.dtype)

    @property
    def kind(self) -> str:
        return self.name

    @property
    def loops(self) -> tuple[Symbol, ...]:
        return (*self.batch, self.m, self.n, *self.k)

    @property
    def roots(self) -> tuple[ScalarExpr, ...]:
        return self.store, self.lhs, *self.right_sides

    @property
    def flops(self) -> Size:
        per_step = self.packing.k_per_step if self.packing else 1
        return 2 * len(self.right_sides) * volume(*self.loops) * per_step


@immutable
class GemmPair(Gemm):
    """Two GEMMs of one lhs whose results meet in the epilogue, as in a gated linear unit."""

    twin: Load

    @property
    def right_sides(self) -> tuple[Load, ...]:
        return self.rhs, self.twin


@immutable
class SideBySide(Kernel):
    """Kernels that do not depend on each other, in one launch. They share their slots."""

    members: tuple[Kernel, ...]

    @property
    def kind(self) -> str:
        return self.members[0].kind

    @property
    def loops(self) -> tuple[Symbol, ...]:
        return tuple(loop for member in self.members for loop in member.loops)

    @property
    def roots(self) -> tuple[ScalarExpr, ...]:
        return tuple(root for member in self.members for root in member.roots)

    @property
    def flops(self) -> Size:
        return total(member.flops for member in self.members)


@immutable
class TileTransform(Kernel):
    """For each row, the accumulators are `matrix @ square @ matrix.T`. Memory runs along the last."""

    rows: tuple[Symbol, ...]
    matrix: tuple[tuple[float, ...], ...]
    source: ScalarExpr
    reads: tuple[Symbol, Symbol]
    """Which element of the square `source` is."""
    writes: tuple[Symbol, Symbol]
    """Which element of the result the accumulator is."""
    prefetches: tuple[Load, ...]
    """What later rows will come to, in an order that a processor does not foresee. It need not exist."""

    @property
    def kind(self) -> str:
        return "transform"

    @property
    def loops(self) -> tuple[Symbol, ...]:
        return *self.rows, *self.reads, *self.writes

    @property
    def roots(self) -> tuple[ScalarExpr, ...]:
        return self.store, self.source

    @property
    def cost(self) -> Size:
        """Roughly, how many loads and operations the whole kernel does."""
        terms = sum(factor != 0 for factors in self.matrix for factor in factors)
        combining = terms * (self.reads[0].extent + self.writes[0].extent)
        storing = sum(isinstance(node, Apply | Load) for node in walk(self.store))
        return volume(*self.rows) * (volume(*self.reads) + combining + volume(*self.writes) * storing)


@immutable
class BandBuffer:
    """It holds only the rows of one band, though offsets into it count from the first row of all."""

    slot: int
    row_bytes: int
    """How far one row lies from the next."""
    bytes: int


@immutable
class Bands(Kernel):
    """Kernels that one thread runs in turn on a band of at most `height` rows, and then on the next band.

    They share their slots, and their rows: the M of the one GEMM, and all but the last of a transform's.
    """

    stages: tuple[Gemm | TileTransform, ...]
    height: int
    buffers: tuple[BandBuffer, ...]

    @property
    def gemm(self) -> Gemm:
        (gemm,) = (stage for stage in self.stages if isinstance(stage, Gemm))
        return gemm

    @property
    def kind(self) -> str:
        return "bands"

    @property
    def loops(self) -> tuple[Symbol, ...]:
        return self.gemm.loops

    @property
    def roots(self) -> tuple[ScalarExpr, ...]:
        return tuple(root for stage in self.stages for root in stage.roots)

    @property
    def flops(self) -> Size:
        return total(stage.flops for stage in self.stages)


@immutable
class Partials:
    """Where decoding leaves a record for each chunk of keys and each row.

    A record has the row's accumulators, and then its highest score and the sum of its weights.
    """

    row: Symbol
    """Its extent is zero in a call that has too many rows to decode."""
    chunk: Symbol
    record: Store
    """Its offset leads to the start."""


@immutable
class TiledAttention(Kernel):
    """The `Attention` op. A row is one query of one of the heads that share their keys.

    Queries run along memory with their depth loop. Keys and values are linear in both of their loops.
    In a call that decodes, it writes only `partials`, and an `AttentionMerge` makes the result from those.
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
    partials: Partials | None = None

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
    def operands(self) -> tuple[ScalarExpr, ...]:
        return self.queries, self.keys, self.values, self.bias, self.first, self.stop, self.sink

    @property
    def roots(self) -> tuple[ScalarExpr, ...]:
        return self.store, *self.operands, *([self.partials.record] if self.partials else [])

    @property
    def flops(self) -> Size:
        return 2 * volume(*self.batch, self.row, self.key) * (self.depth.extent + self.feature.extent)


@immutable
class AttentionMerge(Kernel):
    """Joins the records of each row's chunks, and stores the result of the attention."""

    attention: TiledAttention
    record: Load

    @property
    def partials(self) -> Partials:
        assert self.attention.partials is not None
        return self.attention.partials

    @property
    def kind(self) -> str:
        return "merge"

    @property
    def loops(self) -> tuple[Symbol, ...]:
        return *self.attention.batch, self.partials.row, self.partials.chunk, self.attention.feature

    @property
    def roots(self) -> tuple[ScalarExpr, ...]:
        return self.store, self.record, self.attention.first, self.attention.stop, self.attention.sink


@immutable
class Sequential(Kernel):
    """Work whose steps must be taken in order, though its rows are independent."""

    rows: tuple[Symbol, ...]
    steps: tuple[Symbol, ...]

    @property
    def loops(self) -> tuple[Symbol, ...]:
        return self.rows + self.steps


@immutable
class ScatterUpdate(Sequential):
    """Stores at offsets that come from data, over what is there or combined with it."""

    combine: Combiner | None

    @property
    def kind(self) -> str:
        return "scatter"


@immutable
class Scan(Sequential):
    """Stores the value combined with those of all earlier steps."""

    combine: Combiner

    @property
    def kind(self) -> str:
        return "cumulative"


@immutable
class Sort(Sequential):
    """Stores the first `kept` of the steps, in the order of their keys. The store's mask says so too."""

    keys: ScalarExpr
    descending: bool
    kept: Size
    scratch: Load
    """Where the row has four int64 for each step, or for `FEW_KEPT` times the kept if that is less."""

    @property
    def kind(self) -> str:
        return "sort"

    @property
    def roots(self) -> tuple[ScalarExpr, ...]:
        return self.store, self.keys, self.scratch


@immutable
class ForestWalk(Kernel):
    """The `TreeWalk` op. The rows run along memory with their features."""

    row: Symbol
    tree: Symbol
    feature: Symbol
    rows: Load
    root: Load
    nodes: Load
    """The first record. Each has a node's `high` and `low`, and then as int32 its feature and children."""
    leaves: Size
    levels: Size
    has_low: bool
    """If every `low` is -inf, they need not be looked at."""

    @property
    def kind(self) -> str:
        return "trees"

    @property
    def loops(self) -> tuple[Symbol, ...]:
        return self.row, self.tree, self.feature

    @property
    def roots(self) -> tuple[ScalarExpr, ...]:
        return self.store, self.rows, self.root, self.nodes


@immutable
class Suppression(Kernel):
    """The `Suppress` op. A row is a class of an image."""

    rows: tuple[Symbol, ...]
    box: Symbol
    pick: Symbol
    candidate: Symbol
    edges: tuple[ScalarExpr, ...]
    score: ScalarExpr
    passes: ScalarExpr
    tolerated: ScalarExpr
    scratch: Load
    """Where the row has two int64 for each candidate, and two for each pick and `MAX_LANES` more."""

    @property
    def kind(self) -> str:
        return "suppress"

    @property
    def loops(self) -> tuple[Symbol, ...]:
        return *self.rows, self.box, self.candidate, self.pick

    @property
    def roots(self) -> tuple[ScalarExpr, ...]:
        return self.store, *self.edges, self.score, self.passes, self.tolerated, self.scratch
