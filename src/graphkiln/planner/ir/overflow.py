"""Keeps the index arithmetic of kernels within 64 bits.

A kernel's integers wrap. That does no harm to sums and products whose true value fits, as an offset into a
buffer does. But a division, a minimum or a comparison needs the true value of its operands, and those grow as
one view's index is put into the next. Two things hold them down:

- The planner stores a view, rather than compose an index that could overflow for a tensor in memory.
- Before a launch, the host bounds whatever is still in doubt, in arithmetic that does not wrap.
"""

from functools import lru_cache

from graphkiln.ir.module import Value
from graphkiln.ir.size import (
    Atom,
    BinaryOp,
    Size,
    Symbol,
    binaries_of,
    bounds,
    evaluate,
    maximum,
    product,
    symbols_of,
    terms_of,
    total,
    typical,
)
from graphkiln.ops.views import Index, Reshape
from graphkiln.planner.ir.expressions import Load, Store, walk
from graphkiln.planner.ir.indices import loops_of
from graphkiln.planner.ir.kernels import Kernel, volume

INDEX_LIMIT = 2**63
MAX_ELEMENTS = 2**40
"""In elements. With a larger one, the check before a launch may refuse a call that would have been right."""
MAX_NESTED_DIVISIONS = 3
"""Each level repeats the one beneath it several times, so the size of an index grows exponentially."""


def is_composable(value: Value, index: Index) -> bool:
    """Whether a kernel may read `value` at `index` through its operand. Only a reshape divides an index."""
    if not isinstance(value.op, Reshape) or all(isinstance(at, Symbol | int) for at in index):
        return True
    source = value.op.source_index(index, value.args[0].shape)
    if max(map(_nested_divisions, source), default=0) > MAX_NESTED_DIVISIONS:
        return False
    loops = volume(*loops_of(*index))
    elements = magnitude(value.type.count + loops)
    operands = (operand for at in source for operand in _exact_operands(at) if not _is_uniform(operand))
    return all(_stays_in_proportion(magnitude(operand), elements) for operand in operands)


def launch_bounds(kernel: Kernel) -> list[Size]:
    """The sizes that must fit in 64 bits for a launch to be right, of those that might not."""
    found: list[Size] = []
    for node in walk(*kernel.roots):
        for size in node.sizes:
            found += [x if _is_uniform(x) else magnitude(x) for x in _exact_operands(size)]
        exact = node.mask if isinstance(node, Load | Store) else node.sizes
        found += map(_uniform_part, exact)
    return [size for size in dict.fromkeys(found) if max(map(abs, bounds(size))) >= INDEX_LIMIT]


def _is_uniform(size: Size) -> bool:
    """Whether it is the same for every element of a launch."""
    return not loops_of(size)


def _uniform_part(size: Size) -> Size:
    terms = (coefficient * product(monomial) for monomial, coefficient in terms_of(size).items())
    return total(filter(_is_uniform, terms))


def _exact_operands(size: Size) -> list[Size]:
    return [operand for atom in binaries_of(size) for operand in (atom.left, atom.right)]


@lru_cache(maxsize=1 << 12)
def _nested_divisions(size: Size) -> int:
    deepest = 0
    for monomial in terms_of(size):
        for atom in monomial:
            if isinstance(atom, BinaryOp) and not _is_uniform(atom):
                beneath = max(_nested_divisions(atom.left), _nested_divisions(atom.right))
                deepest = max(deepest, beneath + 1 if atom.operation == "//" else beneath)
    return deepest


@lru_cache(maxsize=1 << 12)
def magnitude(size: Size) -> Size:
    """A bound on the absolute value over all the steps of the loops, as a size that mentions none of them.

    No term is taken to cancel another. So it still holds after a target has split or merged the loops.
    """
    terms = terms_of(size).items()
    return total(abs(coefficient) * product(map(_atom_magnitude, atoms)) for atoms, coefficient in terms)


def _atom_magnitude(atom: Atom) -> Size:
    if _is_uniform(atom):
        return maximum(atom, -atom)
    if isinstance(atom, Symbol):
        return maximum(atom.extent, 0)
    assert isinstance(atom, BinaryOp)
    if atom.operation != "//":
        return magnitude(atom.left) + magnitude(atom.right)
    if not _is_uniform(atom.right):
        return magnitude(atom.left)
    return BinaryOp("//", magnitude(atom.left), maximum(atom.right, -atom.right)) + 1


def _stays_in_proportion(bound: Size, elements: Size) -> bool:
    """Whether `bound` fits for every tensor up to the largest. The worst such tensor has one long axis."""
    if bounds(bound)[1] < INDEX_LIMIT:
        return True

    def holds_with(longest: Symbol) -> bool:
        def value_of(symbol: Symbol) -> int:
            return min(symbol.high, MAX_ELEMENTS) if symbol == longest else typical(symbol)

        allowed = max(evaluate(elements, value_of), MAX_ELEMENTS) * (INDEX_LIMIT // MAX_ELEMENTS)
        return evaluate(bound, value_of) < allowed

    return not isinstance(bound, int) and all(map(holds_with, symbols_of(bound)))
