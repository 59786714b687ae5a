"""The scalar body of a kernel: what to compute for one element, as data that any emitter can read.

Positions are size expressions over the kernel's index symbols. Equal nodes are the same object, so a body
is a graph without repeats, and two kernels can be compared at no cost.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from graphkiln.ir.immutable import unique
from graphkiln.ir.size import Atom, Expr, Size, Symbol, stride_of, substitute, symbols_of
from graphkiln.ir.types import BOOL, INT64, DType
from graphkiln.ops.reductions import Combiner

Mask = tuple[Size, ...]
"""Holds where none of its sizes is negative."""

N = TypeVar("N", bound="ScalarExpr")


class _Interned(type):
    _nodes: ClassVar[WeakValueDictionary[tuple[Any, ...], Any]] = WeakValueDictionary()

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        return cls._nodes.get(key) or cls._nodes.setdefault(key, super().__call__(*fields))


@unique
class ScalarExpr(metaclass=_Interned):
    dtype: DType

    if TYPE_CHECKING:  # They follow from the fields, and are not among them.
        fields: ClassVar[tuple[Any, ...]]
        children: ClassVar[tuple[ScalarExpr, ...]]
        sizes: ClassVar[tuple[Expr, ...]]
        symbols: ClassVar[frozenset[Symbol]]
        """The symbols whose values come from outside this node."""

    def __post_init__(self) -> None:
        fields = tuple(vars(self).values())
        flat, binds = _flatten(fields), self.binds
        children = tuple([item for item in flat if isinstance(item, ScalarExpr)])
        sizes = tuple([item for item in flat if isinstance(item, Expr)])
        own = symbols_of(*sizes, *[symbol.extent for symbol in binds])
        symbols = own.union(*[child.symbols for child in children]).difference(binds)
        vars(self).update(fields=fields, children=children, sizes=sizes, symbols=symbols)

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return ()


@unique
class Literal(ScalarExpr):
    bits: bytes

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype).item()


def literal(value: object, dtype: DType) -> Literal:
    return Literal(dtype, np.asarray(value, dtype).tobytes())


@unique
class Position(ScalarExpr):
    """A size as an int64."""

    size: Size


def position(size: Size) -> ScalarExpr:
    return Position(INT64, size) if isinstance(size, Expr) else literal(size, INT64)


@unique
class Inside(ScalarExpr):
    """Whether a mask holds."""

    mask: Mask


@unique
class Load(ScalarExpr):
    """An element of the kernel's buffer number `slot`. Outside the mask it is zero, and nothing is read."""

    slot: int
    offset: Size
    mask: Mask
    indirect: tuple[tuple[Symbol, ScalarExpr], ...]
    """Symbols in the offset that stand for indices that come from data."""

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return tuple(symbol for symbol, _ in self.indirect)

    def stride(self, loop: Symbol) -> Size:
        """How far one step of a loop moves. The kind of kernel must promise that every step moves as far."""
        stride = stride_of(self.offset, loop)
        assert stride is not None, f"{self.offset} is not linear in {loop}"
        return stride


@unique
class Checked(ScalarExpr):
    """An index made safe: a negative one counts from the end, and one that is out of range becomes 0.

    If that happens inside the mask, the kernel reports the fault number `check`.
    """

    index: ScalarExpr
    length: Size
    mask: Mask
    check: int


@unique
class Apply(ScalarExpr):
    """One of the functions of `Map`, "cast" or "bitcast" to `dtype`, or "fma" for `a * b + c`."""

    function: str
    args: tuple[ScalarExpr, ...]


def select(condition: ScalarExpr, chosen: ScalarExpr, otherwise: ScalarExpr) -> ScalarExpr:
    assert condition.dtype == BOOL
    return Apply(chosen.dtype, "select", (condition, chosen, otherwise))


@unique
class Reduction(ScalarExpr):
    """`value` combined over every value of the loops, of which the last is the innermost."""

    combine: Combiner
    loops: tuple[Symbol, ...]
    value: ScalarExpr

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.loops

    @property
    def factors(self) -> tuple[ScalarExpr, ...]:
        """If this is a sum of products, what is multiplied. Terms that are only scaled are each rounded."""
        is_dot = self.combine == "add" and isinstance(self.value, Apply) and self.value.function == "mul"
        varies = (not factor.symbols.isdisjoint(self.loops) for factor in self.value.children)
        return self.value.children if is_dot and all(varies) else ()


@unique
class Accumulator(ScalarExpr):
    """In an epilogue, the element that the kernel's GEMM has just made."""


@unique
class TwinAccumulator(ScalarExpr):
    """In the epilogue of a `GemmPair`, the element that its other rhs has made."""


@unique
class Store(ScalarExpr):
    """The root of a body. Inside the mask, it writes `value` to the kernel's buffer number `slot`."""

    slot: int
    offset: Size
    value: ScalarExpr
    mask: Mask
    indirect: tuple[tuple[Symbol, ScalarExpr], ...]

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return tuple(symbol for symbol, _ in self.indirect)


def _flatten(items: tuple[object, ...]) -> list[object]:
    flat: list[object] = []
    for item in items:
        flat += _flatten(item) if isinstance(item, tuple) else (item,)
    return flat


def walk(*roots: ScalarExpr, using: frozenset[Symbol] | None = None) -> list[ScalarExpr]:
    """Every node, after its children. With `using`, only those that depend on one of these symbols."""
    found: dict[ScalarExpr, None] = {}
    _visit(roots, found, using)
    return list(found)


def _visit(
    nodes: Iterable[ScalarExpr], found: dict[ScalarExpr, None], using: frozenset[Symbol] | None
) -> None:
    """As a closure it would be a cycle, and every walk would leave work for the garbage collector."""
    for node in nodes:
        if node not in found and (using is None or not using.isdisjoint(node.symbols)):
            _visit(node.children, found, using)
            found[node] = None


def rebuild(
    root: N,
    sizes: Mapping[Atom, Size],
    nodes: Mapping[ScalarExpr, ScalarExpr] | None = None,
    edit: Callable[[ScalarExpr], ScalarExpr] | None = None,
) -> N:
    """The body with some of its free symbols replaced, or some of its nodes. `edit` gets all the others."""
    rebuilt = dict(nodes or {})
    for node in walk(root, using=None if nodes or edit else symbols_of(*sizes)):
        if node not in rebuilt:
            new = type(node)(*_mapped(node.fields, sizes, rebuilt))
            rebuilt[node] = edit(new) if edit else new
    return rebuilt.get(root, root)  # type: ignore[return-value]


def _mapped(item: Any, sizes: Mapping[Atom, Size], nodes: Mapping[ScalarExpr, ScalarExpr]) -> Any:
    if isinstance(item, tuple):
        return tuple([_mapped(each, sizes, nodes) for each in item])
    if isinstance(item, ScalarExpr):
        return nodes.get(item, item)
    return substitute(item, sizes) if isinstance(item, Expr) else item
