"""What a kernel may assume of its sizes to run faster. The host checks it before each launch."""

import math
from collections import defaultdict
from collections.abc import Iterable

from graphkiln.ir.size import (
    Monomial,
    Size,
    Symbol,
    never_negative,
    product,
    terms_of,
    total,
)
from graphkiln.planner.ir.expressions import Load, Store, walk
from graphkiln.planner.ir.indices import loops_of
from graphkiln.planner.ir.kernels import Kernel
from graphkiln.planner.ir.overflow import magnitude

VECTOR_BYTES = 16
"""The widest load."""
MAX_MULTIPLE = 8
"""Asking for more would turn away too many sizes, for the sake of bytes alone."""
INT32_LIMIT = 2**31


def factors_of(size: Size) -> dict[Monomial, Size]:
    """For each product of positions in `size`, its factor, which is the same throughout a launch."""
    factors: dict[Monomial, Size] = defaultdict(int)
    for monomial, coefficient in terms_of(size).items():
        moving = tuple(atom for atom in monomial if loops_of(atom))
        factors[moving] += coefficient * product(atom for atom in monomial if atom not in moving)
    return factors


def _without_common_factor(size: Size) -> tuple[int, Size]:
    terms = terms_of(size)
    common = math.gcd(*terms.values()) or 1
    return common, total(coefficient // common * product(atoms) for atoms, coefficient in terms.items())


def multiples_for_vectors(kernel: Kernel) -> dict[Size, int]:
    """What some sizes must be multiples of, for the rows that the kernel goes along to be whole vectors."""
    multiples: dict[Size, int] = {}
    for access in (node for node in walk(*kernel.roots) if isinstance(node, Load | Store)):
        lanes = min(VECTOR_BYTES // access.dtype.itemsize, MAX_MULTIPLE)
        is_a_side_input = len(loops_of(access.offset)) == 1 < len(kernel.loops)
        sizes = [] if is_a_side_input else _lengths_and_pitches(access.offset)
        if all(size % lanes == 0 for size in sizes if isinstance(size, int)):
            for common, rest in map(_without_common_factor, filter(None, sizes)):
                if common % lanes:
                    multiples[rest] = max(multiples.get(rest, 1), lanes // math.gcd(lanes, common))
    return multiples


def _lengths_and_pitches(offset: Size) -> list[Size]:
    factors = factors_of(offset)
    for moving, factor in factors.items():
        if factor == 1 and len(moving) == 1 and isinstance(along := moving[0], Symbol):
            return [along.extent, *(other for key, other in factors.items() if key != moving)]
    return []


def within_int32(sizes: Iterable[Size]) -> list[Size]:
    """Sizes that are not negative if all of these fit in 32 bits."""
    largest: list[Size] = []
    for bound in dict.fromkeys(map(magnitude, sizes)):
        if not any(never_negative(other - bound) for other in largest):
            largest = [*(other for other in largest if not never_negative(bound - other)), bound]
    return [INT32_LIMIT - 1 - bound for bound in largest]
