"""Symbolic sizes: integers, or canonical polynomials over symbols, floor divisions, minima and maxima.

The same algebra describes the shapes of tensors and the index arithmetic inside kernels. Equal
polynomials are equal objects, so `==` means "certainly equal" and `!=` only "not known to be equal".
There is no remainder node: `a % b` is `a - b * (a // b)`, which lets an index that one reshape takes
apart and another puts together cancel by plain addition.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Literal, TypeAlias

Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "dict[Monomial, int]"

MAX_AXIS_LENGTH = 2**48
"""No axis is longer than the address space."""
MAX_WEIGHT = 64
"""Each node can double the weight of a size. Beyond this one, the run computes it and the algebra lets go."""
_NO_SYMBOLS: frozenset[Symbol] = frozenset()


class Expr:
    """A size that is not a plain integer. It lies between `low` and `high`, both included."""

    __slots__ = ("high", "key", "low", "symbols", "terms", "weight")
    key: str
    terms: Terms
    symbols: frozenset[Symbol]
    low: int
    high: int
    weight: int
    """How many atoms it takes to write it down."""

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __add__(self, other: Size) -> Size:
        return _add(self, other)

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return _subtract(self, other)

    def __rsub__(self, other: Size) -> Size:
        return _subtract(other, self)

    def __floordiv__(self, other: Size) -> Size:
        return floor_div(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floor_div(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * (self // other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * (other // self)


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]


class Atom(Expr):
    """A factor that the polynomial arithmetic does not look into."""

    __slots__ = ()


SymbolKind: TypeAlias = Literal["input", "data", "index"]


class Symbol(Atom):
    """A named unknown.

    An `input` symbol is read from the shape of a feed before a run starts. A `data` symbol is bound
    during the run. An `index` symbol exists only inside a kernel, and counts from 0 up to `extent`.
    """

    __slots__ = ("extent", "kind", "name")

    def __init__(
        self,
        name: str,
        kind: SymbolKind = "input",
        low: int = 0,
        high: int = MAX_AXIS_LENGTH,
        extent: Size = 0,
    ) -> None:
        self.name, self.kind, self.low, self.high, self.extent = name, kind, low, high, extent
        self.key = f"{name!r}{kind[:3]}" + (f"<{_key(extent)}>" if kind == "index" else f"[{low},{high}]")
        self.terms = {(self,): 1}
        self.symbols, self.weight = frozenset([self]), 1

    def __reduce__(self) -> tuple[object, ...]:
        return Symbol, (self.name, self.kind, self.low, self.high, self.extent)

    def __repr__(self) -> str:
        return self.name


def index_symbol(name: str, extent: Size) -> Symbol:
    return Symbol(name, "index", 0, max(bounds(extent)[1] - 1, 0), extent)


class BinaryOp(Atom):
    """A floor division, minimum or maximum that could not be simplified away."""

    __slots__ = ("left", "operation", "right")

    def __init__(self, operation: Literal["//", "min", "max"], left: Size, right: Size) -> None:
        self.operation, self.left, self.right = operation, left, right
        self.key = f"{operation}({_key(left)},{_key(right)})"
        self.terms = {(self,): 1}
        self.symbols, self.weight = symbols_of(left, right), 1 + weight_of(left) + weight_of(right)
        (left_low, left_high), (right_low, right_high) = bounds(left), bounds(right)
        if operation != "//":
            pick = min if operation == "min" else max
            self.low, self.high = pick(left_low, right_low), pick(left_high, right_high)
        elif right_low >= 0:
            corners = [n // max(d, 1) for n in (left_low, left_high) for d in (right_low, right_high)]
            corners += [0] * (right_low == 0)
            self.low, self.high = min(corners), max(corners)
        else:
            self.high = max(abs(left_low), abs(left_high))
            self.low = -self.high

    def __reduce__(self) -> tuple[object, ...]:
        return BinaryOp, (self.operation, self.left, self.right)

    def __repr__(self) -> str:
        if self.operation != "//":
            return f"{self.operation}({self.left}, {self.right})"
        left, right = (f"({x})" if isinstance(x, Polynomial) else str(x) for x in (self.left, self.right))
        return f"({left} // {right})"


class Polynomial(Expr):
    """A sum of products of atoms, with the terms of highest degree first."""

    __slots__ = ()

    def __init__(self, terms: Terms) -> None:
        spelt = sorted([(-len(m), [atom.key for atom in m], m, c) for m, c in terms.items()])
        self.terms = {monomial: coefficient for _, _, monomial, coefficient in spelt}
        self.key = "+".join(["*".join([str(coefficient), *keys]) for _, keys, _, coefficient in spelt])
        atoms = [atom for monomial in terms for atom in monomial]
        self.symbols = _NO_SYMBOLS.union(*[atom.symbols for atom in atoms])
        self.weight = sum([atom.weight for atom in atoms])
        self.low = self.high = 0
        for monomial, coefficient in terms.items():
            low = high = coefficient
            for atom in monomial:
                if low >= 0 and atom.low >= 0:
                    low, high = low * atom.low, high * atom.high
                else:
                    corners = (low * atom.low, low * atom.high, high * atom.low, high * atom.high)
                    low, high = min(corners), max(corners)
            self.low += low
            self.high += high

    def __reduce__(self) -> tuple[object, ...]:
        return Polynomial, (self.terms,)

    @lru_cache(maxsize=1 << 10)  # noqa: B019  The importer words complaints that it will seldom need.
    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in sorted(self.terms.items(), key=lambda term: term[1] < 0):
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial)
            text += (" - " if coefficient < 0 else " + ") + "*".join(factors + [str(a) for a in monomial])
        return text[3:] if text[1] == "+" else "-" + text[3:]


# ---------------------------------------------------------------- looking at sizes


def _key(size: Size) -> str:
    return size.key if isinstance(size, Expr) else str(size)


def bounds(size: Size) -> tuple[int, int]:
    return (size.low, size.high) if isinstance(size, Expr) else (size, size)


def weight_of(size: Size) -> int:
    return size.weight if isinstance(size, Expr) else 0


def terms_of(size: Size) -> Terms:
    if isinstance(size, Expr):
        return size.terms
    return {(): operator.index(size)} if size else {}


def symbols_of(*sizes: Size) -> frozenset[Symbol]:
    return _NO_SYMBOLS.union(*[size.symbols for size in sizes if isinstance(size, Expr)])


def binaries_of(size: Size) -> list[BinaryOp]:
    """Every division, minimum and maximum inside `size`, the innermost first."""
    found: dict[BinaryOp, None] = {}
    for monomial in terms_of(size):
        for atom in monomial:
            if isinstance(atom, BinaryOp):
                found |= dict.fromkeys([*binaries_of(atom.left), *binaries_of(atom.right), atom])
    return list(found)


def stride_of(size: Size, symbol: Symbol) -> Size | None:
    """How much `size` grows when `symbol` grows by one, or None if it does not grow evenly."""
    stride: Terms = {}
    for monomial, coefficient in terms_of(size).items():
        involved = [atom for atom in monomial if symbol in atom.symbols]
        if involved == [symbol]:
            stride[tuple(atom for atom in monomial if atom != symbol)] = coefficient
        elif involved:
            return None
    return from_terms(stride)


def moves(size: Size) -> bool:
    """Whether it changes from one trip of a kernel's loops to another."""
    return isinstance(size, Expr) and any(symbol.kind == "index" for symbol in size.symbols)


@lru_cache(maxsize=1 << 12)
def by_moving_part(size: Size, is_moving: Callable[[Size], bool] = moves) -> Mapping[Monomial, Size]:
    """As a sum of products of atoms that move, each times a factor that does not. The first has no atoms."""
    factors: dict[Monomial, Terms] = {(): {}}
    for monomial, coefficient in terms_of(size).items():
        fixed = tuple(atom for atom in monomial if not is_moving(atom))
        factors.setdefault(tuple(filter(is_moving, monomial)), {})[fixed] = coefficient
    return {moving: from_terms(terms) for moving, terms in factors.items()}


def evaluate(size: Size, value_of: Callable[[Symbol], int]) -> int:
    if isinstance(size, Symbol):
        return value_of(size)
    if isinstance(size, BinaryOp):
        left, right = evaluate(size.left, value_of), evaluate(size.right, value_of)
        if size.operation == "//":
            return left // right if right else 0
        return min(left, right) if size.operation == "min" else max(left, right)
    if isinstance(size, Expr):
        return sum(c * math.prod(evaluate(atom, value_of) for atom in m) for m, c in size.terms.items())
    return size


def typical(size: Size) -> int:
    """A plausible value, for choices that affect speed and never results."""
    return evaluate(size, lambda symbol: min(max(60, symbol.low), symbol.high))


@lru_cache(maxsize=1 << 14)
def never_negative(size: Size, depth: int = 5) -> bool:
    """Whether `size >= 0` can be proved. False means only that it could not."""
    if not isinstance(size, Expr):
        return size >= 0
    if size.low >= 0 or size.high < 0 or depth == 0:
        return size.low >= 0
    if sum(isinstance(m[0], BinaryOp) and m[0].operation != "//" for m in size.terms if len(m) == 1) > 8:
        return False  # Each minimum or maximum multiplies the cases.
    for monomial, coefficient in size.terms.items():
        for atom in monomial:
            if isinstance(atom, Symbol) and atom.kind == "index":
                stride = stride_of(size, atom)
                if stride is not None and never_negative(stride, depth - 1):
                    return never_negative(size - stride * atom, depth)
                if stride is not None and never_negative(-stride, depth - 1):
                    return never_negative(size + stride * (atom.extent - 1 - atom), depth)
            elif isinstance(atom, BinaryOp) and atom.operation != "//" and len(monomial) == 1:
                # The term is one of two things. Either both must pass, or the worse one is enough.
                quantifier = all if (atom.operation == "min") == (coefficient > 0) else any
                cases = (size + coefficient * (side - atom) for side in (atom.left, atom.right))
                if quantifier(never_negative(case, depth - 1) for case in cases):
                    return True
    return _never_negative_as_fraction(size, depth)


def _never_negative_as_fraction(size: Expr, depth: int) -> bool:
    """`n // d` lies between `(n - d + 1) / d` and `n / d`. That bounds a remainder, as windows need."""
    if moves(size):
        return False  # Kernels ask too often, and gain too little.
    unit = math.gcd(*(coefficient for monomial, coefficient in size.terms.items() if monomial))
    for monomial, coefficient in size.terms.items():
        match monomial:
            case (BinaryOp(operation="//", right=int(divisor)) as atom,) if divisor > 0:
                worst = atom.left - (divisor - 1) * (coefficient > 0)
                rest = size - coefficient * atom
                # The size moves in steps of `unit`, so it need only stay above its highest negative value.
                margin = unit - size.terms.get((), 0) % unit
                return never_negative(divisor * (rest + margin) + coefficient * worst - 1, depth - 1)
    return False


# ---------------------------------------------------------------- making sizes


def from_terms(terms: Terms) -> Size:
    kept = tuple([term for term in terms.items() if term[1]])
    if len(kept) != 1:
        return _polynomial(kept) if kept else 0
    ((monomial, coefficient),) = kept
    if not monomial:
        return coefficient
    return monomial[0] if coefficient == 1 and len(monomial) == 1 else _polynomial(kept)


@lru_cache(maxsize=1 << 14)
def _polynomial(terms: tuple[tuple[Monomial, int], ...]) -> Polynomial:
    return Polynomial(dict(terms))


@lru_cache(maxsize=1 << 14)
def _add(left: Expr, right: Size) -> Size:
    return total((left, right))


@lru_cache(maxsize=1 << 14)
def _subtract(left: Size, right: Size) -> Size:
    terms = dict(terms_of(left))
    for monomial, coefficient in terms_of(right).items():
        terms[monomial] = terms.get(monomial, 0) - coefficient
    return from_terms(terms)


@lru_cache(maxsize=1 << 14)
def _multiply(left: Expr, right: Size) -> Size:
    if right == 1:
        return left
    terms: Terms = {}
    for first, a in left.terms.items():
        for second, b in terms_of(right).items():
            monomial = tuple(sorted(first + second, key=_key))
            terms[monomial] = terms.get(monomial, 0) + a * b
    return from_terms(terms)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    """In one pass, since each partial sum would have its terms sorted."""
    terms: Terms = {}
    for size in sizes:
        for monomial, coefficient in terms_of(size).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
    return from_terms(terms)


def minimum(left: Size, right: Size) -> Size:
    if never_negative(right - left):
        return left
    return right if never_negative(left - right) else BinaryOp("min", *sorted((left, right), key=_key))


def maximum(left: Size, right: Size) -> Size:
    if never_negative(left - right):
        return left
    return right if never_negative(right - left) else BinaryOp("max", *sorted((left, right), key=_key))


def clamp(size: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(size, low), high)


def ceil_div(dividend: Size, divisor: Size) -> Size:
    """Divide by a positive size, rounding up."""
    return floor_div(dividend + divisor - 1, divisor)


def _long_division(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """A quotient and a remainder none of whose terms the divisor's leading term divides."""
    if isinstance(divisor, int):
        terms = terms_of(dividend).items()
        whole = from_terms({m: c // divisor for m, c in terms if c % divisor == 0})
        return whole, from_terms({m: c for m, c in terms if c % divisor})
    leading, leading_coefficient = next(iter(terms_of(divisor).items()))
    quotient: Size = 0
    while True:
        for monomial, coefficient in terms_of(dividend).items():
            rest = list(monomial)
            for atom in leading:
                if atom in rest:
                    rest.remove(atom)
            if len(rest) + len(leading) == len(monomial) and coefficient % leading_coefficient == 0:
                step = from_terms({tuple(rest): coefficient // leading_coefficient})
                quotient, dividend = quotient + step, dividend - step * divisor
                break
        else:
            return quotient, dividend


def _below(size: Size, limit: Size) -> bool:
    return never_negative(size) and never_negative(limit - 1 - size)


@lru_cache(maxsize=1 << 14)
def floor_div(dividend: Size, divisor: Size) -> Size:
    """Divide, rounding down. Only empty tensors divide by zero, and any result suits them."""
    if divisor == 0:
        return 0
    if not isinstance(dividend, Expr) and not isinstance(divisor, Expr):
        return dividend // divisor
    if bounds(divisor)[1] < 0:
        return floor_div(-dividend, -divisor)
    quotient, rest = _long_division(dividend, divisor)
    if rest == 0 or _below(rest, divisor):
        return quotient
    if isinstance(divisor, Expr):
        return quotient + BinaryOp("//", rest, divisor)
    whole = terms_of(rest).get((), 0) // divisor
    return quotient + whole + _divide_by_integer(rest - whole * divisor, divisor)


def _divide_by_integer(dividend: Size, divisor: int) -> Size:
    low, high = bounds(dividend)
    if low // divisor == high // divisor:
        return low // divisor
    if high <= 0:  # This is how exporters round up.
        return -ceil_div(-dividend, divisor)
    terms = terms_of(dividend)
    for factor in sorted({math.gcd(c, divisor) for c in terms.values()} - {1}, reverse=True):
        coarse, fine = _long_division(dividend, factor)
        if bounds(fine)[0] // factor == bounds(fine)[1] // factor:
            return floor_div(coarse + bounds(fine)[0] // factor, divisor // factor)
    for monomial, coefficient in terms.items():
        match monomial:
            case (BinaryOp(operation="//", right=int(inner)) as atom,) if coefficient == 1:
                return floor_div(atom.left + (dividend - atom) * inner, inner * divisor)
    return BinaryOp("//", dividend, divisor)


def substitute(size: Size, replacements: Mapping[Atom, Size]) -> Size:
    """Replace symbols, or whole divisions, minima and maxima, and simplify what is left."""
    if not isinstance(size, Expr):
        return size
    if isinstance(size, Atom) and size in replacements:
        return replacements[size]
    if isinstance(size, Symbol):
        return size
    if isinstance(size, BinaryOp):
        left, right = substitute(size.left, replacements), substitute(size.right, replacements)
        if (left, right) == (size.left, size.right):
            return size
        if size.operation == "//":
            return floor_div(left, right)
        return minimum(left, right) if size.operation == "min" else maximum(left, right)
    atoms = {atom: substitute(atom, replacements) for monomial in size.terms for atom in monomial}
    if all(old is new for old, new in atoms.items()):
        return size
    terms: Terms = {}
    for monomial, coefficient in size.terms.items():
        factors = [atoms[atom] for atom in monomial]
        is_kept = all(map(operator.is_, factors, monomial))
        for new, factor in ({monomial: 1} if is_kept else terms_of(product(factors))).items():
            terms[new] = terms.get(new, 0) + coefficient * factor
    return from_terms(terms)
