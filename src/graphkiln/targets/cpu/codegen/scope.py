"""A place in a loop nest, at which sizes and the nodes of a body have values.

At most one loop runs across the lanes of vectors. Whatever does not depend on it stays a scalar.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from graphkiln.ir.size import (
    Atom,
    BinaryOp,
    Expr,
    Size,
    Symbol,
    bounds,
    by_moving_part,
    ceil_div,
    index_symbol,
    never_negative,
    stride_of,
    substitute,
    symbols_of,
    terms_of,
)
from graphkiln.ir.types import FLOAT32, INT32
from graphkiln.planner.ir import expressions
from graphkiln.planner.ir.expressions import Mask, ScalarExpr
from graphkiln.targets.cpu.codegen import conversions
from graphkiln.targets.cpu.codegen.arithmetic import apply, reduce_lanes
from graphkiln.targets.cpu.codegen.frame import Frame
from graphkiln.targets.cpu.llvm.division import SMALL_DIVIDEND, floor_quotient, small_quotient
from graphkiln.targets.cpu.llvm.values import BIT, I32, I64, U8, U32, U64, Int, Pointer, Reg, interleaved

PREFETCH_BYTES = 2048
"""In bytes."""

MAX_SHUFFLED_STRIDE = 8
"""Up to this step, whole vectors and a shuffle are quicker than an access for each lane."""


class VectorScope:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.fn, self.target = frame, frame.fn, frame.target
        self.lanes = 1
        self.active: Reg | None = None
        """The lanes that are within the loop, where some may not be."""
        self._known: ChainMap[Any, Reg] = ChainMap(dict(frame.sizes))
        self._lane: Symbol | None = None
        self._by_lane: dict[Atom, Size] = {}

    # ------------------------------------------------------------ loops

    def at(self, values: Mapping[Any, Int]) -> VectorScope:
        """A scope within this one, in which more loops or nodes have values."""
        inner = copy.copy(self)
        inner._known = self._known.new_child({key: self.fn.integer(value) for key, value in values.items()})
        return inner

    def nest(self, loops: Sequence[Symbol], unroll: bool = False) -> Iterator[VectorScope]:
        if not loops:
            yield self
            return
        extent = loops[0].extent
        steps = range(extent) if unroll and isinstance(extent, int) else self.fn.range(0, self.size(extent))
        for position in steps:
            yield from self.at({loops[0]: position}).nest(loops[1:], unroll)

    def vector(self, loop: Symbol, lanes: int, number: Int, whole: bool = False) -> VectorScope:
        """The scope of one vector of a loop's steps. With `whole`, it is known to lie within the loop."""
        if lanes == 1:
            return self.at({loop: number})
        # Spelt as `lanes * vector + lane`, a position that the body divides often proves contiguous.
        vector, lane = index_symbol("vector", ceil_div(loop.extent, lanes)), index_symbol("lane'", lanes)
        inner = self.at({vector: number, lane: self.fn.vector(range(lanes), I64)})
        inner.lanes, inner._lane, inner._by_lane = lanes, lane, {loop: lanes * vector + lane}
        if not whole and loop.extent % lanes != 0:
            inner.active = inner._not_negative(loop.extent - 1 - loop)
        return inner

    def vectors(
        self, loop: Symbol, lanes: int, first: Int, stop: Int, peel: bool = False
    ) -> Iterator[VectorScope]:
        """Loop over some of a loop's vectors. With `peel`, or where masks are slow, only the last has one."""
        if (self.target.isa.cheap_masks and not peel) or loop.extent % lanes == 0:
            for number in self.fn.range(first, stop):
                yield self.vector(loop, lanes, number)
            return
        whole = (self.size(loop.extent) // lanes).min(stop)
        if bounds(loop.extent)[1] >= lanes:
            for number in self.fn.range(first, whole):
                yield self.vector(loop, lanes, number, whole=True)
        with self.fn.when((whole < stop) & (whole >= first)):
            yield self.vector(loop, lanes, whole)

    def one_vector(self, loop: Symbol, lanes: int, number: Reg) -> Iterator[VectorScope]:
        """The same as `vectors` for just one, without a loop."""
        if self.target.isa.cheap_masks or loop.extent % lanes == 0:
            yield self.vector(loop, lanes, number)
            return
        is_whole = number < self.size(loop.extent) // lanes
        cases = (False, True) if bounds(loop.extent)[1] >= lanes else (False,)
        for whole in self.fn.switch(is_whole.to(I64), cases):
            yield self.vector(loop, lanes, number, whole)

    def _knows(self, key: Expr | ScalarExpr) -> bool:
        return key in self._known and self._known[key].region.is_open

    # ------------------------------------------------------------ sizes

    def size(self, size: Size) -> Reg:
        size = self._in_lanes(size)
        if not isinstance(size, Expr):
            return self.fn.integer(size)
        if not self._knows(size):
            self._known[size] = self._binary(size) if isinstance(size, BinaryOp) else self._polynomial(size)
        return self._known[size]

    def first(self, loop: Symbol) -> Reg:
        """Where the loop that runs across the lanes is in the first of them."""
        assert self._lane is not None
        return self.size(self._in_lanes(loop) - self._lane)

    def _in_lanes(self, size: Size) -> Size:
        return size if symbols_of(size).isdisjoint(self._by_lane) else substitute(size, self._by_lane)

    def _polynomial(self, size: Expr) -> Reg:
        assert not isinstance(size, Symbol), f"{size} has no value here"
        return self.fn.sum(self._terms(size))

    def _terms(self, size: Size) -> list[Reg]:
        """What it is the sum of: what moves with the loops, what does not, a constant, and then vectors.

        Neighbouring elements differ only in the last of these, and so share the sum of the first.
        """
        moving: list[Reg] = []
        fixed: list[Reg] = []
        for atoms, factor in by_moving_part(size).items():
            if atoms:
                moving.append(_in_order(operator.mul, [self.size(factor), *map(self.size, atoms)]))
            else:
                for monomial, coefficient in terms_of(factor).items():
                    fixed.append(_in_order(operator.mul, [self.size(coefficient), *map(self.size, monomial)]))
        fixed.sort(key=lambda term: term.number is not None)
        moving.sort(key=lambda term: term.region.depth)
        return [*(x for x in moving if x.lanes == 1), *fixed, *(x for x in moving if x.lanes > 1)]

    def _binary(self, size: BinaryOp) -> Reg:
        left, right = self.size(size.left), self.size(size.right)
        if size.operation != "//":
            return apply(size.operation, left, right)
        if never_negative(size.left) and never_negative(size.right):
            if left.lanes > 1 and isinstance(size.right, Expr) and bounds(size.left)[1] < SMALL_DIVIDEND:
                return small_quotient(left, right)
            width = U32 if max(bounds(size.left)[1], bounds(size.right)[1]) < 2**32 else U64
            return apply("div", left.to(width), right.to(width)).to(I64)
        return floor_quotient(left, right)

    def _linear(self, size: Size) -> tuple[list[Reg], int] | None:
        """The terms of a size in the first lane, and its step from lane to lane if that is a fixed number."""
        size = self._in_lanes(size)
        step = 0 if self._lane is None else stride_of(size, self._lane)
        if not isinstance(step, int):
            return None
        terms = self._terms(size if self._lane is None else size - step * self._lane)
        return (terms, step) if all(term.lanes == 1 for term in terms) else None

    def _not_negative(self, size: Size) -> Reg:
        match self._linear(size):
            case terms, step if 0 < abs(step) * self.lanes < 2**30:
                steps = self.fn.vector([-step * lane for lane in range(self.lanes)], I32)
                return steps <= self.fn.sum(terms).max(-(2**30)).min(2**30).to(I32)
        return self.size(size) >= 0

    def holds(self, mask: Mask, *more: Reg | None) -> Reg | None:
        """Where a mask and some further conditions hold. None stands for everywhere."""
        doubtful = (size for size in mask if not never_negative(size))
        conditions = [*map(self._not_negative, doubtful), *(c for c in more if c is not None)]
        return _in_order(operator.and_, conditions) if conditions else None

    # ------------------------------------------------------------ memory

    def pointer(self, access: expressions.Load | expressions.Store) -> tuple[Pointer, int]:
        """Where an access starts and its step from lane to lane, or else an address for each lane."""
        scope = (
            self.at({symbol: self.value(index) for symbol, index in access.indirect})
            if access.indirect
            else self
        )
        buffer = self.frame.buffers[access.slot].cast(conversions.stored_type(access.dtype))
        match scope._linear(access.offset):
            case terms, step if 0 <= step <= self._max_shuffled_stride(access):
                return buffer.plus_all(terms), step
        return buffer + scope.size(access.offset), 0

    def _max_shuffled_stride(self, access: expressions.Load | expressions.Store) -> int:
        """AVX2 has masks only for whole words, and they make a store slow."""
        is_load = isinstance(access, expressions.Load)
        is_whole = self.active is None and symbols_of(*access.mask).isdisjoint(self._by_lane)
        if self.target.isa.cheap_masks or (is_load and is_whole):
            return MAX_SHUFFLED_STRIDE
        is_load_of_words = is_load and access.dtype.itemsize >= 4
        return MAX_SHUFFLED_STRIDE // 2 if is_load_of_words and self.target.has("avx2") else 1

    def read(self, access: expressions.Load | expressions.Store, mask: Mask = ()) -> Reg:
        return conversions.decode(self._load(access, mask), access.dtype, self.target)

    def _load(self, access: expressions.Load | expressions.Store, mask: Mask) -> Reg:
        (pointer, step), inside = self.pointer(access), self.holds(mask)
        if pointer.address.lanes == 1 and step == 0:
            stored = pointer.load(1, None if inside is None else inside.any())
            return stored if inside is None or inside.lanes == 1 else inside.select(stored, 0)
        wanted = self.holds((), inside, self.active)
        if step > 1 or (step and wanted is not None and wanted.lanes > 1):
            # The processor's own prefetcher may not follow masked loads. On Zen that halves the speed.
            self.prefetch_ahead(access)
        return pointer.load_every(step, self.lanes, wanted)

    def prefetch_ahead(
        self, access: expressions.Load | expressions.Store, distance: int = PREFETCH_BYTES
    ) -> None:
        """Prefetch what an access that runs along memory will come to soon."""
        pointer, step = self.pointer(access)
        for line in range(0, step * self.lanes * access.dtype.itemsize, self.target.cache_line):
            (pointer.cast(U8) + (distance + line)).prefetch()

    def write(self, store: expressions.Store, value: Reg | None = None) -> None:
        """Where an index is out of range, nothing is written."""
        stored = (
            self._bits(store.value) if value is None else conversions.encode(value, store.dtype, self.target)
        )
        pointer, step = self.pointer(store)
        valid = [
            self._in_range(index) for _, index in store.indirect if isinstance(index, expressions.Checked)
        ]
        if pointer.address.lanes == 1 and step == 0:
            # A vector has just one address if its loop has just one step.
            single = stored if stored.lanes == 1 else stored.shuffle([0])
            pointer.store(single, self.holds(store.mask, *valid))
        else:
            pointer.store_every(step, stored.splat(self.lanes), self.holds(store.mask, *valid, self.active))

    def write_interleaved(self, stores: Sequence[expressions.Store]) -> None:
        """Each store writes the element after that of the one before, and together they leave no gaps."""
        linear = self._linear(stores[0].offset)
        assert linear is not None
        buffer = self.frame.buffers[stores[0].slot].cast(conversions.stored_type(stores[0].dtype))
        values = interleaved([self._bits(store.value).splat(self.lanes) for store in stores])
        mask = None if self.active is None else interleaved([self.active] * len(stores))
        buffer.plus_all(linear[0]).store(values, mask)

    # ------------------------------------------------------------ nodes

    def value(self, node: ScalarExpr) -> Reg:
        if not self._knows(node):
            self._known[node] = self._compute(node)
        return self._known[node]

    def _compute(self, node: ScalarExpr) -> Reg:
        match node:
            case expressions.Literal():
                return self.fn.constant(node.value, conversions.register_type(node.dtype))
            case expressions.Position(size=size):
                return self.size(size)
            case expressions.Inside(mask=mask):
                inside = self.holds(mask)
                return self.fn.constant(True, BIT) if inside is None else inside
            case expressions.Load(mask=mask):
                return self.read(node, mask)
            case expressions.Checked():
                return self._checked(node)
            case expressions.Apply(function="cast", args=[expressions.Apply(function="round", args=[x])]) if (
                x.dtype,
                node.dtype,
            ) == (FLOAT32, INT32):
                return conversions.to_int32(self.value(x), self.target, rounding=True)
            case expressions.Apply(function="cast", args=[x]):
                return conversions.cast(self.value(x), node.dtype, self.target)
            case expressions.Apply(function="bitcast"):
                return conversions.decode(self._bits(node), node.dtype, self.target)
            case expressions.Apply(function=function, args=args):
                result = apply(function, *[self.value(arg) for arg in args])
                return (
                    result if function == "select" else conversions.rounded(result, node.dtype, self.target)
                )
        raise AssertionError(f"{node} should have been given a value")

    def _bits(self, node: ScalarExpr) -> Reg:
        """A node as memory holds it. A 16-bit NaN would change on its way through a float32."""
        match node:
            case expressions.Load(mask=mask) if node.dtype != FLOAT32:
                return self._load(node, mask)
            case expressions.Apply(function="bitcast", args=[x]):
                return self._bits(x).bitcast(conversions.stored_type(node.dtype))
        return conversions.encode(self.value(node), node.dtype, self.target)

    def _in_range(self, node: expressions.Checked) -> Reg:
        index, length = self.value(node.index), self.size(node.length)
        return (index >= -length) & (index < length)

    def _checked(self, node: expressions.Checked) -> Reg:
        index, length, valid = self.value(node.index), self.size(node.length), self._in_range(node)
        faulty = self.holds(node.mask, ~valid, self.active)
        assert faulty is not None
        with self.fn.when(faulty.any(), is_rare=True):
            culprit = reduce_lanes("max", faulty.select(index, -(2**63)))
            self.frame.report_fault(node.check, culprit, length)
        return valid.select((index < 0).select(index + length, index), 0)


def _in_order(combine: Callable[[Reg, Reg], Reg], operands: Sequence[Reg]) -> Reg:
    """Scalars come first, and of those the ones from outer loops, so that little is left for inner ones."""
    return functools.reduce(combine, sorted(operands, key=lambda x: (x.lanes, x.region.depth)))
