"""A place in a Triton function, at which sizes and the nodes of a body have names.

Loops are spread over the lanes of blocks with two axes. Whatever depends on neither stays a scalar. Positions
are int32 where their bounds or the kernel's assumptions allow, and else int64.
"""

from __future__ import annotations

import copy
import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from graphkiln.ir.immutable import immutable
from graphkiln.ir.size import (
    BinaryOp,
    Expr,
    Size,
    Symbol,
    bounds,
    ceil_div,
    index_symbol,
    maximum,
    moves,
    never_negative,
    product,
    symbols_of,
    terms_of,
    total,
)
from graphkiln.ir.types import BOOL, FLOAT32, INT64, DType
from graphkiln.ops.views import unflatten
from graphkiln.planner.ir import expressions
from graphkiln.planner.ir.expressions import Mask, ScalarExpr
from graphkiln.planner.ir.kernels import Kernel, volume
from graphkiln.targets.gpu.codegen import arithmetic, assumptions
from graphkiln.targets.gpu.source import MAX_PROGRAMS, TritonSource
from graphkiln.targets.gpu.target import Arch

HEADER = """\
import triton.language as tl
from triton.language.extra import libdevice

from graphkiln.targets.gpu.codegen import device_functions as device


"""


def block_for(extent: Size, most: int, least: int = 1) -> int:
    """A power of two that holds all of a short loop, or is one of the equal parts of a long one."""
    length = bounds(extent)[1]
    block = min(1 << max(length - 1, 0).bit_length(), most)
    while isinstance(extent, int) and block > 32 and -length % block > length // 2:
        block //= 2
    return max(block, least)


def _is_wide(size: Size) -> bool:
    return max(map(abs, bounds(size))) >= assumptions.INT32_LIMIT


@immutable
class Flavour:
    """What a kernel is written for."""

    arch: Arch
    precision: str = "fp32"
    is_narrow: bool = False
    """Whether it assumes that positions fit in 32 bits."""
    is_aligned: bool = False
    """Whether it assumes that rows are whole vectors."""

    def uses_matrix_units(self, dtype: DType) -> bool:
        return dtype in self.arch.matrix_types and (dtype != FLOAT32 or self.precision == "tf32")


class BlockScope:
    def __init__(self, kernel: Kernel, flavour: Flavour) -> None:
        self._kernel, self.flavour = kernel, flavour
        accesses = (
            node
            for node in expressions.walk(*kernel.roots)
            if isinstance(node, expressions.Load | expressions.Store)
        )
        self._slots = dict(sorted({access.slot: access.dtype for access in accesses}.items()))
        self._names: ChainMap[Any, str] = ChainMap({s: f"argument{n}" for n, s in enumerate(kernel.symbols)})
        self._tails: tuple[tuple[frozenset[Symbol] | None, str], ...] = ()
        """Which lanes lie within their loops, for the loops that end in the middle of a block."""
        self._lines: list[str] = []
        self._indent = "    "
        self._numbers = itertools.count()
        self._programs: Size = 0
        self._program_number = "tl.program_id(0)"
        self._narrowed: list[Size] = []
        self._multiples: dict[Size, int] = {}
        self._assumed: list[Size] = []
        if flavour.arch.overlaps_launches:
            self.line("device.await_previous_launch()")
        for symbol in kernel.symbols if flavour.is_narrow else ():
            self._narrowed.append(symbol)
            self._names[symbol] = self.let(f"{self._names[symbol]}.to(tl.int32)", "size")
        for size, multiple in assumptions.multiples_for_vectors(kernel).items() if flavour.is_aligned else ():
            self.assume(-(size % multiple))
            vectors = f"({self.size(size)} >> {multiple.bit_length() - 1})"
            self._names[size] = self.let(f"{vectors} * {multiple}", "i")  # Triton sees that it is a multiple.
            self._multiples[size] = multiple

    # ------------------------------------------------------------ text

    def line(self, text: str) -> None:
        self._lines.append(f"{self._indent}{text}\n")

    def let(self, text: str, hint: str = "v") -> str:
        """Nothing that a model names reaches the source."""
        if text.isidentifier():
            return text
        name = f"{hint}{next(self._numbers)}"
        self.line(f"{name} = {text}")
        return name

    def assume(self, size: Size) -> None:
        """Have the kernel launched only where this is not negative."""
        self._assumed.append(size)

    def code(self, warps: int = 4, stages: int = 1, uses_scratch: bool = False) -> TritonSource:
        sizes = {f"argument{n}": "i64" for n in range(len(self._kernel.symbols))}
        slots = {f"slot{n}": "*" + arithmetic.stored_name(dtype) for n, dtype in self._slots.items()}
        parameters, name = {**sizes, **slots, "scratch": "*i32", "fault": "*i64"}, self._kernel.kind
        assumed = *self._assumed, *assumptions.within_int32(self._narrowed)
        return TritonSource(
            name=name,
            source=f"{HEADER}def {name}({', '.join(parameters)}):\n{''.join(self._lines)}",
            parameters=tuple(parameters.values()),
            slots=tuple(self._slots),
            programs=self._programs,
            warps=warps,
            stages=stages,
            may_start_early=self.flavour.arch.overlaps_launches,
            uses_scratch=uses_scratch,
            assumptions=tuple(size for size in assumed if not never_negative(size)),
        )

    # ------------------------------------------------------------ loops

    def at(self, names: Mapping[Any, str]) -> BlockScope:
        """A scope within this one, in which more loops or nodes have values."""
        inner = copy.copy(self)
        inner._names = self._names.new_child(dict(names))
        return inner

    def _counter(self, hint: str, extent: Size, text: str) -> Size:
        if extent == 1:
            return 0
        symbol = index_symbol(f"{hint}#{next(self._numbers)}", extent)
        is_wide = _is_wide(symbol) and not self._assume_narrow(symbol)
        self._names[symbol] = self.let(f"tl.cast({text}, tl.int64)" if is_wide else text, hint)
        return symbol

    def tiles(self, *counts: Size) -> list[Size]:
        """Where this program is in a grid of this shape."""
        self._programs = product(counts)
        program: Size = 0
        if self._programs != 1:
            last = min(max(bounds(self._programs)[1], 1), MAX_PROGRAMS) - 1
            program = Symbol(f"program#{next(self._numbers)}", "index", 0, last, self._programs)
            self._names[program] = self.let(self._program_number, "program")
        return [self._counter("tile", n, self.size(at)) for n, at in zip(counts, unflatten(program, counts))]

    def more_programs(self, count: Size) -> BlockScope:
        """Add some to the launch. In their scope they are numbered from 0."""
        first, self._programs = self._programs, self._programs + maximum(count, 0)
        number = self.let(f"tl.program_id(0) - tl.cast({self.size(first)}, tl.int32)", "number")
        inner = self.branch(f"({number} >= 0) & (tl.program_id(0) < {self.size(self._programs)})")
        inner._program_number = number
        return inner

    def distribute(
        self, loops: Sequence[Symbol], block: int, axis: int, tile: Size, summed: bool = False
    ) -> BlockScope:
        """The scope of one block of the steps of some loops, which are counted as one loop.

        Past their end, nothing that depends on them is read. If they are `summed`, nothing at all is.
        """
        inner, flat = self.at({}), tile * block
        if block > 1:
            flat += inner._counter(
                "lane", block, f"tl.arange(0, {block})[{('None, :', ':, None')[1 - axis]}]"
            )
        positions = unflatten(flat, tuple(loop.extent for loop in loops))
        inner._names.update({loop: inner.size(position) for loop, position in zip(loops, positions)})
        if not never_negative(volume(*loops) - 1 - flat) and volume(*loops) % block != 0:
            inner = inner.only_where(
                f"{inner.size(flat)} < {inner.size(volume(*loops))}", () if summed else loops
            )
        return inner

    def only_where(self, condition: str, loops: Sequence[Symbol] = ()) -> BlockScope:
        inner = self.at({})
        inner._tails += ((frozenset(loops) or None, self.let(condition, "live")),)
        return inner

    def branch(self, condition: str) -> BlockScope:
        """A scope whose lines run only in the programs where a scalar is true."""
        return self._nested(f"if {condition}:")

    def _nested(self, heading: str) -> BlockScope:
        self.line(heading)
        inner = self.at({})
        inner._indent += "    "
        return inner

    def steps(
        self, count: Size, first: str = "0", stop: str | None = None, max_unrolled: int = 1
    ) -> Iterator[tuple[BlockScope, Size]]:
        """A loop, or its body for each of a few steps. All their loads can then be on their way at once."""
        if isinstance(count, int) and 0 < count <= max_unrolled and stop is None:
            yield from ((self.at({}), step) for step in range(count))
            return
        name = f"step{next(self._numbers)}"
        inner = self._nested(f"for {name} in range({first}, {stop or self.size(count)}):")
        yield inner, inner._counter("step", count, name)

    def blocks(
        self, loops: Sequence[Symbol], block: int, axis: int, max_unrolled: int = 1
    ) -> Iterator[BlockScope]:
        """Go through some loops a block at a time."""
        for scope, step in self.steps(ceil_div(volume(*loops), block), max_unrolled=max_unrolled):
            yield scope.distribute(loops, block, axis, step)

    def within(self, loops: Sequence[Symbol], text: str, otherwise: str) -> str:
        """A value in the lanes that lie within these loops, and another in the rest."""
        live = self.holds((), *self._live(frozenset(loops)))
        return text if live == "True" else self.let(f"tl.where({live}, {text}, {otherwise})")

    def _live(self, symbols: frozenset[Symbol]) -> list[str]:
        return [name for loops, name in self._tails if loops is None or not loops.isdisjoint(symbols)]

    # ------------------------------------------------------------ sizes

    def size(self, size: Size) -> str:
        if not isinstance(size, Expr):
            wrapped = (size + 2**63) % 2**64 - 2**63  # An offset is right modulo 2**64.
            return arithmetic.constant(wrapped, INT64) if _is_wide(size) else str(size)
        if size not in self._names:
            assert not isinstance(size, Symbol), f"{size} has no value here"
            text = self._binary(size) if isinstance(size, BinaryOp) else self._polynomial(size)
            self._names[size] = self.let(text, "i")
        return self._names[size]

    def type_for(self, *sizes: Size) -> str:
        return "tl.int32" if all(not _is_wide(x) or self._assume_narrow(x) for x in sizes) else "tl.int64"

    def _assume_narrow(self, size: Size) -> bool:
        if self.flavour.is_narrow:
            self._narrowed.append(size)
        return self.flavour.is_narrow

    def _polynomial(self, size: Expr) -> str:
        """The terms of outer loops come first, so that their sum can be hoisted."""
        reach = sum(max(map(abs, bounds(c * product(monomial)))) for monomial, c in size.terms.items())
        may_overflow = _is_wide(reach) and not self._assume_narrow(size)
        order, texts = {key: number for number, key in enumerate(self._names)}, []
        terms = sorted(
            self._terms(size), key=lambda t: max(map(order.__getitem__, symbols_of(*t)), default=-1)
        )
        for term in terms:
            factors = [self.size(factor) for factor in term if factor != 1] or ["1"]
            if may_overflow and len(term) > 1:
                factors[-1] = f"tl.cast({factors[-1]}, tl.int64)"
            texts.append(" * ".join(reversed(factors)))
        return " + ".join(texts)

    def _terms(self, size: Expr) -> Iterator[tuple[Size, ...]]:
        """The factors of each. One that is assumed to be a multiple stays whole."""
        for moving, factor in assumptions.factors_of(size).items():
            if whole := next((each for each in self._multiples if factor % each == 0), None):
                yield factor // whole, whole, *moving
            else:
                for monomial, coefficient in terms_of(factor).items():
                    yield coefficient, *monomial, *moving

    def _binary(self, size: BinaryOp) -> str:
        left, right = self.size(size.left), self.size(size.right)
        if size.operation != "//":
            return f"tl.{size.operation}imum({left}, {right})"
        if never_negative(size.left) and never_negative(size.right):
            least = self._multiples.get(size.right, 1)  # Only where nothing is read is the divisor zero.
            return f"{left} // {right if bounds(size.right)[0] > 0 else f'tl.maximum({right}, {least})'}"
        integer = self.type_for(size.left, size.right)
        return f"device.floor_quotient(tl.cast({left}, {integer}), tl.cast({right}, {integer}))"

    def _not_negative(self, size: Size) -> str:
        """Triton keeps accesses wide only if it sees a rising position compared with a bound."""
        terms = (coefficient * product(monomial) for monomial, coefficient in terms_of(size).items())
        moving = total(filter(moves, terms))
        if never_negative(-moving):
            return f"({self.size(-moving)} < {self.size(size - moving + 1)})"
        return f"({self.size(moving)} >= {self.size(moving - size)})"

    def holds(self, mask: Mask, *more: str) -> str:
        conditions = [*(self._not_negative(size) for size in mask if not never_negative(size)), *more]
        return " & ".join(conditions) or "True"

    # ------------------------------------------------------------ memory

    def _pointer(self, access: expressions.Load | expressions.Store) -> str:
        indirect = {symbol: self.value(index) for symbol, index in access.indirect}
        start = f"slot{access.slot}"
        if access.dtype != self._slots[access.slot]:
            start += f".to(tl.pointer_type({arithmetic.type_name(access.dtype)}))"
        return f"{start} + {(self.at(indirect) if indirect else self).size(access.offset)}"

    def read(self, access: expressions.Load | expressions.Store, *conditions: str) -> str:
        inside = self.holds(access.mask, *self._live(access.symbols), *conditions)
        pointer = self._pointer(access)
        text = f"tl.load({pointer})" if inside == "True" else f"device.load({pointer}, {inside})"
        return self.let(f"{text} != 0" if access.dtype == BOOL else text)

    def write(self, store: expressions.Store, value: str | None = None) -> None:
        inside = self.holds(store.mask, *(name for _, name in self._tails), *self.in_range_conditions(store))
        self.line(f"device.store({self._pointer(store)}, {value or self.value(store.value)}, {inside})")

    def in_range_conditions(self, store: expressions.Store) -> list[str]:
        return [
            self._in_range(index) for _, index in store.indirect if isinstance(index, expressions.Checked)
        ]

    # ------------------------------------------------------------ nodes

    def value(self, node: ScalarExpr) -> str:
        if node not in self._names:
            self._names[node] = self.let(self._compute(node))
        return self._names[node]

    def value_as(self, node: ScalarExpr, dtype: DType) -> str:
        return self.value(node if node.dtype == dtype else expressions.Apply(dtype, "cast", (node,)))

    def _compute(self, node: ScalarExpr) -> str:
        match node:
            case expressions.Literal():
                return arithmetic.literal(node)
            case expressions.Position(size=size):
                return f"tl.cast({self.size(size)}, tl.int64)"
            case expressions.Inside(mask=mask):
                return f"tl.cast({self.holds(mask)}, tl.int1)"
            case expressions.Load():
                return self.read(node)
            case expressions.Checked(index=index, length=length, mask=mask, check=check):
                matters = self.holds(mask, *self._live(node.symbols))
                operands = self.value_as(index, INT64), self.value(expressions.position(length))
                return f"device.checked({', '.join(operands)}, {matters}, fault, {check})"
            case expressions.Apply(function="cast", args=[x]):
                return arithmetic.cast(self.value(x), x.dtype, node.dtype)
            case expressions.Apply(function="bitcast", args=[x]):
                return f"{self.value(x)}.to({arithmetic.type_name(node.dtype)}, bitcast=True)"
            case expressions.Apply(function=function, args=args):
                return arithmetic.apply(function, args[-1].dtype, *map(self.value, args))
        raise AssertionError(f"{node} should have been given a value")

    def _in_range(self, node: expressions.Checked) -> str:
        length = self.value(expressions.position(node.length))
        return self.let(f"device.in_range({self.value_as(node.index, INT64)}, {length})")
