"""Finds what kernels have in common, so that those which differ only in sizes and offsets are compiled once.

A kernel is taken apart into its outline and the sizes that fill the outline's holes. Kernels with one outline
have one form. That is a kernel too: it keeps each size that they agree on, and has a parameter for the rest.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from graphkiln.ir.size import (
    Atom,
    BinaryOp,
    Expr,
    Size,
    Symbol,
    bounds,
    by_moving_part,
    from_terms,
    index_symbol,
    moves,
    never_negative,
    product,
    terms_of,
    total,
)
from graphkiln.ir.types import INT64
from graphkiln.planner.ir.expressions import Apply, Literal, Reduction, ScalarExpr, position, walk
from graphkiln.planner.ir.kernels import Gemm, Kernel, LoopNest, Partials, TileTransform, volume

MAX_SMALL = 8
"""Generators unroll loops and shuffle lanes for extents and strides up to this, so those are never holes."""
MAX_COEFFICIENT = 2**32
"""A larger one stays in its kernel, whose arithmetic may wrap. That of the VM may not."""
LONG_K = 256
"""From here on, the divisions that find a tile's pixels are no noticeable part of its work."""

_SIZE_FIELDS = {"offset", "mask", "length", "leaves", "levels", "blocking"}
"""An integer in one of these is a size, and may be a hole."""
_AS_FAST_ON_VARIABLES = {"add", "sub", "min", "max", "eq", "lt", "le"}


class _Earlier(NamedTuple):
    row: int


class Outline:
    """A row has a function that makes a part of the kernel, and its arguments. The last makes it whole."""

    def __init__(self, kernel: Kernel) -> None:
        self.rows: list[tuple[Any, ...]] = []
        self.sizes: list[Size] = []
        self.slots: dict[int, int] = {}
        """For each of the kernel's slots, the form's. They count up in the order in which they are met."""
        self._seen: dict[Hashable, _Earlier] = {}
        self._takes_any_size = isinstance(kernel, Gemm | LoopNest | TileTransform)
        self._is_gemm = isinstance(kernel, Gemm)
        self._tiles = kernel.rows[:-1] if isinstance(kernel, TileTransform) else ()
        """A transform does so much for each that it gains nothing from knowing their number or any pitch."""
        reductions = (node for node in walk(*kernel.roots) if isinstance(node, Reduction))
        self._summed = {loop for reduction in reductions for loop in reduction.loops}
        """Their extents decide the order of a sum, and so its bits."""
        self._takes_any_divisor = False
        for loop in kernel.loops:
            self._atom(loop)
        if isinstance(kernel, Gemm) and bounds(volume(*kernel.k))[0] >= LONG_K:
            self._part(kernel.store, False)  # An epilogue divides for each row, so its divisors stay.
            self._takes_any_divisor = True
        self._record(kernel)

    def _row(self, make: Callable[..., object] | None, *arguments: object) -> _Earlier:
        self.rows.append((make, *arguments))
        return _Earlier(len(self.rows) - 1)

    def _record(self, item: Any) -> _Earlier:
        parts: list[object] = []
        is_operand = isinstance(item, Apply) and item.function in _AS_FAST_ON_VARIABLES
        for name in item.__match_args__:
            if name == "slot":
                parts.append(self.slots.setdefault(item.slot, len(self.slots)))
            else:
                parts.append(self._part(getattr(item, name), is_operand or name in _SIZE_FIELDS))
        return self._row(type(item), *parts)

    def _part(self, item: object, may_vary: bool) -> object:
        if isinstance(item, tuple):
            return tuple([self._part(each, may_vary) for each in item])
        if isinstance(item, Symbol) and item.kind == "index" and not may_vary:
            return self._atom(item)
        if isinstance(item, Expr) or (may_vary and isinstance(item, int)):
            return self._size(item, in_division=False)
        if may_vary and isinstance(item, Literal) and item.dtype == INT64:
            return self._row(position, self._hole(item.value, True))
        if isinstance(item, ScalarExpr):
            if item not in self._seen:
                self._seen[item] = self._record(item)
            return self._seen[item]
        return self._record(item) if isinstance(item, Kernel | Partials) else item

    def _size(self, size: Size, in_division: bool) -> _Earlier:
        """A size is a sum of products of what moves with the loops, each times a factor that does not.

        What the algebra can prove of a division depends on its integers, so those stay.
        """
        if not moves(size):
            return self._hole(size, not in_division)
        if (size, in_division) not in self._seen:
            factors = {
                tuple(sorted(map(self._atom, atoms))): factor
                for atoms, factor in by_moving_part(size).items()
            }
            terms = []
            for moving, factor in sorted(factors.items()):
                may_vary = not in_division and (not moving or self._is_long(factor))
                terms.append((self._hole(factor, may_vary), *moving))
            self._seen[size, in_division] = self._row(_sum_of_products, *terms)
        return self._seen[size, in_division]

    def _atom(self, atom: Atom) -> _Earlier:
        if atom not in self._seen:
            if isinstance(atom, BinaryOp):
                may_vary = self._takes_any_divisor and atom.operation == "//" and not moves(atom.right)
                sides = self._size(atom.left, in_division=True), self._size(atom.right, not may_vary)
                self._seen[atom] = self._row(BinaryOp, atom.operation, *sides)
            else:
                assert isinstance(atom, Symbol)
                may_vary = atom in self._tiles or (self._is_long(atom.extent) and atom not in self._summed)
                extent = self._hole(atom.extent, may_vary)
                self._seen[atom] = self._row(index_symbol, f"i{len(self.rows)}", extent)
        return self._seen[atom]

    def _is_long(self, size: Size) -> bool:
        if isinstance(size, Expr):
            return bool(self._tiles) or (self._is_gemm and bounds(size)[1] > MAX_SMALL)
        return self._takes_any_size and abs(size) > MAX_SMALL

    def _hole(self, size: Size, even_if_integer: bool) -> _Earlier:
        """Generators act on a low bound of a symbolic size, so that is part of the outline."""
        is_modest = all(abs(coefficient) < MAX_COEFFICIENT for coefficient in terms_of(size).values())
        if not is_modest or not (even_if_integer or isinstance(size, Expr)):
            return self._row(_as_it_is, size)
        self.sizes.append(size)
        return self._row(None, None if even_if_integer else min(bounds(size)[1], MAX_COEFFICIENT))

    def filled(self, sizes: Sequence[Size]) -> Kernel:
        made: list[Any] = []
        remaining = iter(sizes)

        def argument(part: object) -> object:
            if isinstance(part, _Earlier):
                return made[part.row]
            return tuple(map(argument, part)) if isinstance(part, tuple) else part

        for make, *parts in self.rows:
            made.append(make(*map(argument, parts)) if make else next(remaining))
        kernel: Kernel = made[-1]
        return kernel


def form_of(outlines: Sequence[Outline]) -> tuple[Kernel, list[dict[Atom, Size]]]:
    """For outlines with equal rows: their form, and the values of its parameters that make it each of them.

    Sizes that keep in step, as an extent does with a stride or a mask, are given the same parameter. What
    they all are a multiple of stays in sight too, since it says whether a vector has a tail.
    """
    parameters: dict[tuple[Size, ...], Symbol] = {}

    def in_common(sizes: tuple[Size, ...]) -> Size:
        if len(set(sizes)) == 1:
            return sizes[0]
        base = min(terms_of(size).get((), 0) for size in sizes)
        rests = [terms_of(size - base) for size in sizes]
        step = math.gcd(*(coefficient for rest in rests for coefficient in rest.values()))
        values = tuple(from_terms({m: c // step for m, c in rest.items()}) for rest in rests)
        if values not in parameters:
            lows, highs = zip(*map(bounds, values))
            low = max(min(lows), 0) if all(map(never_negative, values)) else min(lows)
            parameters[values] = Symbol(f"#{len(parameters)}", "input", low, max(highs))
        return base + step * parameters[values]

    form = outlines[0].filled([*map(in_common, zip(*(outline.sizes for outline in outlines)))])
    return form, [{symbol: values[n] for values, symbol in parameters.items()} for n in range(len(outlines))]


def _as_it_is(size: Size) -> Size:
    return size


def _sum_of_products(*terms: tuple[Size, ...]) -> Size:
    return total(map(product, terms))
