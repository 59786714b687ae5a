"""Writes one function as LLVM assembly. Generators and `with` blocks stand for its loops and branches.

The body of `for i in fn.range(...)` runs once in Python, and emits the body of a loop in the generated code.
Whatever changes from one trip to the next lives in a `variable`, which LLVM keeps in a register.

The loops are known here, so common subexpressions and loop invariants are dealt with as they are written.
That is far cheaper than to have LLVM find them, and leaves it less to read.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import field
from functools import cached_property
from typing import TypeVar

from graphkiln.ir.immutable import mutable
from graphkiln.targets.cpu.llvm.machine_code import ZERO_BYTES
from graphkiln.targets.cpu.llvm.values import BIT, I64, PTR, Int, Pointer, Reg, RegOrNumber, Type

ZEROS = f"@zeros = external constant [{ZERO_BYTES} x i8], align 64"

Case = TypeVar("Case", bound=int)


def spelt_bytes(contents: bytes) -> str:
    """A constant array of one byte or more, with its type."""
    return f'[{len(contents)} x i8] c"\\{contents.hex(chr(92))}"'


def text_constant(words: str) -> tuple[str, str]:
    """The name and the definition of a string for C."""
    contents = words.replace("\0", r"\x00").encode(errors="backslashreplace") + b"\0"
    name = f"text_{hashlib.sha256(contents).hexdigest()[:32]}"
    return name, f"@{name} = private unnamed_addr constant {spelt_bytes(contents)}"


@mutable
class Region:
    """A function's body, a loop or a branch. Its lines join those around it when it ends."""

    depth: int
    is_loop: bool = False
    is_certain: bool = True
    """Whether every way into it reaches the line that is being written."""
    is_open: bool = True
    lines: list[str] = field(default_factory=list)


class Function:
    """A function is compiled and cached by itself, and named after its contents."""

    def __init__(
        self, purpose: str, parameters: Sequence[Type], result: Type | None = None, is_hot: bool = False
    ) -> None:
        self._purpose, self._result = purpose, result
        self.is_hot = is_hot
        """Whether it is worth all of LLVM's passes. Such functions are few and small."""
        self._numbers = itertools.count()
        self._variables: list[str] = []
        self._computed: dict[str, Reg] = {}
        self._declarations: dict[str, str] = {}
        self.regions = [Region(0)]
        """The loops and branches that are being written, each within the one before."""
        self.parameters = [Reg(self, type_, f"%p{n}") for n, type_ in enumerate(parameters)]
        self.callees: dict[Function, None] = {}

    @cached_property
    def _body(self) -> str:
        lines = [*self._variables, *self.regions[0].lines, "unreachable" if self._result else "ret void"]
        body = "\n".join(line if line.endswith(":") else "  " + line for line in lines)
        return f"({', '.join(map(str, self.parameters))}) nounwind {{\n{body}\n}}\n"

    @cached_property
    def name(self) -> str:
        contents = "\n".join([*self._declarations.values(), str(self._result), self._body])
        return f"{self._purpose}_{hashlib.sha256(contents.encode()).hexdigest()[:32]}"

    def __str__(self) -> str:
        return str(Bundle([self]))

    # ------------------------------------------------------------ values

    def do(self, *lines: str) -> None:
        self.regions[-1].lines += lines

    def emit(self, type_: Type, instruction: str) -> Reg:
        """An instruction that has an effect, or depends on one. It stays where it is written."""
        return self._place(type_, instruction, self.regions[-1])

    def compute(self, type_: Type, instruction: str, *operands: Reg, may_trap: bool = False) -> Reg:
        """An instruction that only its operands decide. It is done once, outside the loops it can leave."""
        if type_.lanes.bit_count() > 1:  # LLVM takes such a vector from one block to another lane by lane.
            return self.emit(type_, instruction)
        known = self._computed.get(instruction)
        if known is None or not known.region.is_open:
            known = self._computed[instruction] = self._place(
                type_, instruction, self._home(operands, may_trap)
            )
        return known if known.type == type_ else Reg(self, type_, known.name, region=known.region)

    def _home(self, operands: Sequence[Reg], may_trap: bool) -> Region:
        """What may trap moves only to where it is certain to be needed."""
        home = self.regions[-1]
        depth = max(x.region.depth if x.region.is_open else home.depth for x in operands)
        for region in self.regions[:depth:-1]:
            if may_trap and not region.is_certain:
                break
            if region.is_loop:
                home = self.regions[region.depth - 1]
        return home

    def _place(self, type_: Type, instruction: str, region: Region) -> Reg:
        name = f"%v{next(self._numbers)}"
        region.lines.append(f"{name} = {instruction}")
        return Reg(self, type_, name, region=region)

    def constant(self, number: float, type_: Type) -> Reg:
        return Reg(self, type_, type_.spell(number), number)

    def vector(self, numbers: Sequence[int], scalar: Type) -> Reg:
        return Reg(self, scalar.times(len(numbers)), f"<{', '.join(f'{scalar} {n}' for n in numbers)}>")

    def integer(self, value: Int) -> Reg:
        return value if isinstance(value, Reg) else self.constant(value, I64)

    def matched(self, *operands: RegOrNumber, lanes: int = 1) -> list[Reg]:
        """The operands as registers of one type."""
        types = [operand.type for operand in operands if isinstance(operand, Reg)] or [I64]
        common = types[0].times(max(lanes, *(type_.lanes for type_ in types)))
        return [x.splat(common.lanes) if isinstance(x, Reg) else self.constant(x, common) for x in operands]

    def sum(self, terms: Iterable[Reg]) -> Reg:
        return sum(terms, self.integer(0))

    def zeros(self) -> Reg:
        return self.constant_data("zeros", ZEROS)

    def constant_data(self, name: str, declaration: str) -> Reg:
        self._declarations[name] = declaration
        return Reg(self, PTR, f"@{name}")

    def text(self, words: str) -> Reg:
        """The address of a string for C."""
        return self.constant_data(*text_constant(words))

    def array(self, element: Type, count: int) -> Pointer:
        """Memory on the stack."""
        name = f"%v{next(self._numbers)}"
        self._variables.append(f"{name} = alloca {element}, i32 {count}")
        return Pointer(Reg(self, PTR, name), element)

    def variable(self, initial: Int) -> Pointer:
        initial = self.integer(initial)
        variable = self.array(initial.type, 1)
        variable.value = initial
        return variable

    # ------------------------------------------------------------ calls

    def address_of(self, callee: Function) -> Reg:
        self.callees[callee] = None
        self._declare(callee.name, callee._result, [str(p.type) for p in callee.parameters])
        return Reg(self, PTR, f"@{callee.name}")

    def _declare(self, name: str, result: Type | None, parameters: Sequence[str]) -> None:
        self._declarations[name] = f"declare {result or 'void'} @{name}({', '.join(parameters)}) nounwind"

    def _call(self, callee: Function | Reg | str, result: Type | None, args: Sequence[Argument]) -> str:
        texts = [
            a if isinstance(a, str) else str(a.address if isinstance(a, Pointer) else self.integer(a))
            for a in args
        ]
        if isinstance(callee, str):
            types = [text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in texts]
            self._declare(callee, result, types)
            target = f"@{callee}"
        else:
            target = (self.address_of(callee) if isinstance(callee, Function) else callee).name
        return f"call {result or 'void'} {target}({', '.join(texts)})"

    def call(self, callee: Function | Reg | str, result: Type, *args: Argument) -> Reg:
        """Call generated code, an address, or by its name an intrinsic or a function of the C library."""
        return self.emit(result, self._call(callee, result, args))

    def run(self, callee: Function | Reg | str, *args: Argument) -> None:
        """Call a function for its effect."""
        self.do(self._call(callee, None, args))

    def intrinsic(self, name: str, *operands: RegOrNumber) -> Reg:
        args = self.matched(*operands)
        type_ = args[0].type
        return self.compute(type_, self._call(f"llvm.{name}.{type_.suffix}", type_, args), *args)

    # ------------------------------------------------------------ control

    @contextmanager
    def _region(self, is_loop: bool = False, is_certain: bool = True) -> Iterator[None]:
        self.regions.append(region := Region(len(self.regions), is_loop, is_certain))
        yield
        self.regions.pop().is_open = False
        self.do(*region.lines)

    def _label(self) -> str:
        return f"L{next(self._numbers)}"

    def _continue_at(self, label: str, jump_to: str | None = None) -> None:
        self.do(f"br label %{jump_to or label}", f"{label}:")

    def _leave_if(self, condition: Reg, label: str, depth: int) -> None:
        """The label ends the region at this depth."""
        onward = self._label()
        self.do(f"br {condition}, label %{label}, label %{onward}", f"{onward}:")
        self._may_have_left(depth)

    def _may_have_left(self, depth: int) -> None:
        for region in self.regions[depth:]:
            region.is_certain = False

    def finish(self, result: Int | None = None) -> None:
        """Return from the function."""
        self.do(f"ret {'void' if result is None else self.integer(result)}", f"{self._label()}:")
        self._may_have_left(0)

    @contextmanager
    def when(self, condition: Reg, is_rare: bool = False) -> Iterator[None]:
        """What is rare is laid out apart, so that the usual way takes no jump."""
        assert condition.type == BIT
        start, end = self._label(), self._label()
        with self._region(is_certain=bool(condition.number)):
            weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if is_rare else ""
            self.do(f"br {condition}, label %{start}, label %{end}{weights}", f"{start}:")
            yield
        self._continue_at(end)

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Reg], None]]:
        """An endless loop. Gives a function that leaves it if a condition holds."""
        start, end, depth = self._label(), self._label(), len(self.regions)
        with self._region(is_loop=True):
            self._continue_at(start)
            yield lambda condition: self._leave_if(condition, end, depth)
        self._continue_at(end, jump_to=start)

    def range(self, start: Int, stop: Int, step: Int = 1) -> Iterator[Reg]:
        """The first trip is tested for apart, so that there is a place for what every trip needs."""
        first, last, stride = (self.integer(each).number for each in (start, stop, step))
        if first is not None and last is not None and stride is not None and 0 < last - first <= stride:
            with self._region():  # Only -O2 would see that this is no loop.
                yield self.integer(start)
            return
        counter = self.variable(start)
        with self.when(self.integer(start) < stop), self.repeat() as leave_if:
            position = counter.value
            yield position
            following = self.emit(I64, f"add nsw {position}, {self.integer(step).name}")
            counter.value = following
            # LLVM can count down, and so drop a counter, only in a loop that ends on an equality.
            leave_if(following.eq(stop) if stride == 1 else following >= stop)

    def switch(self, value: Reg, cases: Sequence[Case]) -> Iterator[Case]:
        """Yields each case, for its code to be emitted. Any other value does nothing."""
        labels, end = [self._label() for _ in cases], self._label()
        table = " ".join(f"{value.type} {int(case)}, label %{label}" for case, label in zip(cases, labels))
        with self._region(is_certain=False):
            self.do(f"switch {value}, label %{end} [{table}]")
            for case, label in zip(cases, labels):
                with self._region():
                    self.do(f"{label}:")
                    yield case
                self.do(f"br label %{end}")
        self.do(f"{end}:")


class Bundle:
    """Functions that are compiled and cached as one module. That is quicker if they are small."""

    def __init__(self, functions: Sequence[Function]) -> None:
        self._functions = functions
        self.name = " ".join(function.name for function in functions)
        self.is_hot = any(function.is_hot for function in functions)

    def __str__(self) -> str:
        declarations = {name: line for each in self._functions for name, line in each._declarations.items()}
        for each in self._functions:
            declarations.pop(each.name, None)
        definitions = (f"define {f._result or 'void'} @{f.name}{f._body}" for f in self._functions)
        return "\n".join([*declarations.values(), *definitions])


Argument = Reg | Pointer | int | str
"""A string is an argument already spelt in LLVM's syntax."""
