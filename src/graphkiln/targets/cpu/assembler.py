"""Assembles a plan into bytecode: the arithmetic for its sizes and addresses, its launches and its jumps."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from graphkiln.ir.condition import Condition
from graphkiln.ir.size import (
    BinaryOp,
    Expr,
    Size,
    Symbol,
    ceil_div,
    maximum,
    terms_of,
)
from graphkiln.planner.ir.kernels import Gemm, Kernel
from graphkiln.planner.ir.overflow import INDEX_LIMIT, launch_bounds
from graphkiln.planner.ir.plan import (
    Assign,
    Buffer,
    HostStep,
    Jump,
    Label,
    Launch,
    Plan,
    ReadSizes,
    Require,
    Reserve,
    Step,
)
from graphkiln.targets.cpu.codegen.frame import EmittedKernel
from graphkiln.targets.cpu.runtime.bytecode import Bytecode, Exit, GrowableBlock, Opcode, Reserved
from graphkiln.targets.memory import CACHE_LINE, DATA_FIELD


def assemble(plan: Plan, codes: Mapping[Kernel, EmittedKernel]) -> Bytecode:
    done = _Assembler(plan, codes)
    return Bytecode(
        words=done.words,
        initial=done.initial,
        exits=done.exits,
        kernels=list(done.kernels.values()),
        symbols=done.symbols,
        addresses=done.addresses,
        arrays=done.arrays,
        blocks=done.blocks,
        timers=done.timers,
        arena_top=done.arena_top,
    )


def _next_weights(plan: Plan) -> dict[Launch, Buffer | None]:
    """For each launch, the packed weights of the first GEMM after it, if it is known which those are."""
    found: dict[Launch, Buffer | None] = {}
    weights = None
    for step in reversed(plan.steps):
        if isinstance(step, Launch):
            found[step] = weights
            weights = next((buffer for buffer in step.slots if buffer.kind == "packed"), weights)
            if isinstance(step.kernel, Gemm) and step.kernel.chooses_matrix:
                weights = None
    return found


class _Assembler:
    def __init__(self, plan: Plan, codes: Mapping[Kernel, EmittedKernel]) -> None:
        self.words: list[int] = []
        self.initial = [0] * (max(Reserved) + 1)
        self.exits: dict[int, Exit] = {}
        self.symbols: dict[str, int] = {}
        self.addresses: dict[Buffer, int] = {}
        self.kernels = {kernel: self._register() for kernel in codes}
        self.timers: dict[Launch | HostStep, int] = {}
        self.blocks = {
            n: GrowableBlock(self._register(), self._register()) for n in set(plan.blocks.values())
        }
        self.addresses |= {buffer: self.blocks[number].address for buffer, number in plan.blocks.items()}

        self._plan, self._codes = plan, codes
        self._checked = {kernel: launch_bounds(kernel) for kernel in codes}
        self._next_weights = _next_weights(plan)
        self._constants: dict[int, int] = {}
        self._calculated: dict[Expr, int] = {}
        self._labels: dict[Label, int] = {}
        self._mentions: dict[int, Label | list[int]] = {}

        outputs = [buffer for buffer, _ in plan.outputs if buffer.kind == "output"]
        self.arrays = {buffer: self._register() for buffer in (*plan.inputs, *outputs)}
        for buffer, array in self.arrays.items():
            self._emit(Opcode.LOAD, self.address(buffer), array, self._size(DATA_FIELD))
        self.arena_top = self._place_arena()
        for step in plan.steps:
            self._step(step)
        self._stop("end")
        self._link()

    # ------------------------------------------------------------ registers

    def _register(self, initial: int = 0) -> int:
        self.initial.append(initial)
        return len(self.initial) - 1

    def address(self, buffer: Buffer) -> int:
        if buffer not in self.addresses:
            self.addresses[buffer] = self._register()
        return self.addresses[buffer]

    def _symbol(self, symbol: Symbol) -> int:
        if symbol.name not in self.symbols:
            self.symbols[symbol.name] = self._register()
        return self.symbols[symbol.name]

    def _size(self, size: Size) -> int:
        if not isinstance(size, Expr):
            if size not in self._constants:
                self._constants[size] = self._register(min(max(size, -(2**63)), 2**63 - 1))
            return self._constants[size]
        if isinstance(size, Symbol):
            return self._symbol(size)
        if size not in self._calculated:
            self._calculated[size] = self._calculate(size)
        return self._calculated[size]

    def _check_fits(self, size: Size) -> None:
        """Working it out stops the VM at an overflow. A constant that is too large was clamped, though."""
        register = self._size(size)
        if any(abs(coefficient) >= INDEX_LIMIT for coefficient in terms_of(size).values()):
            self._combine(Opcode.MUL, register, self._size(2))

    def _calculate(self, size: Expr) -> int:
        if isinstance(size, BinaryOp):
            opcode = {"//": Opcode.DIV, "min": Opcode.MIN, "max": Opcode.MAX}[size.operation]
            return self._combine(opcode, self._size(size.left), self._size(size.right))
        terms = []
        for monomial, coefficient in size.terms.items():
            factors: list[Size] = (
                [*monomial, coefficient] if coefficient != 1 or not monomial else [*monomial]
            )
            terms.append(self._combine(Opcode.MUL, *map(self._size, factors)))
        return self._combine(Opcode.ADD, *terms)

    def _combine(self, opcode: Opcode, *registers: int) -> int:
        return functools.reduce(lambda a, b: self._emit(opcode, self._register(), a, b), registers)

    # ------------------------------------------------------------ instructions

    def _emit(self, opcode: Opcode, a: int, b: int, c: int) -> int:
        self.words += [opcode, a, b, c]
        return a

    def _stop_if_less(self, left: int, right: int, exit_: Exit) -> None:
        self.exits[len(self.words)] = exit_
        self._emit(Opcode.STOP_IF, 0, left, right)

    def _stop(self, exit_: Exit) -> None:
        self._stop_if_less(self._size(0), self._size(1), exit_)

    def _truth(self, condition: Condition) -> int:
        """A register that is positive where the condition holds."""
        left, right = self._size(condition.left), self._size(condition.right)
        gap = self._combine(Opcode.ADD, right, self._combine(Opcode.MUL, left, self._size(-1)))
        if condition.relation == "<=":
            return self._combine(Opcode.ADD, self._combine(Opcode.MIN, gap, self._size(0)), self._size(1))
        distance = self._combine(Opcode.MAX, gap, self._combine(Opcode.MUL, gap, self._size(-1)))
        if condition.relation == "!=":
            return distance
        return self._combine(Opcode.ADD, self._size(1), self._combine(Opcode.MUL, distance, self._size(-1)))

    def _place_arena(self) -> int:
        """Each buffer starts where the highest of those beneath it ends. Returns where the arena ends."""
        ends: dict[Buffer, int] = {}
        for buffer, beneath in self._plan.arena.items():
            floors = [ends[other] for other in beneath] or [Reserved.ARENA]
            start = self._combine(
                Opcode.MAX, Reserved.ARENA, *floors
            )  # A guarded run needs a register for each.
            lines = ceil_div(maximum(buffer.bytes, 0), CACHE_LINE)
            self.addresses[buffer] = start
            ends[buffer] = self._combine(Opcode.ADD, start, self._size(lines * CACHE_LINE))
        covered = {other for beneath in self._plan.arena.values() for other in beneath}
        top = self._combine(Opcode.MAX, Reserved.ARENA, *(end for b, end in ends.items() if b not in covered))
        self._stop_if_less(Reserved.ARENA_END, top, "arena")
        return top

    def _step(self, step: Step) -> None:
        match step:
            case Launch(kernel=kernel, slots=slots):
                code = self._codes[kernel]
                for size in self._checked[kernel]:
                    self._check_fits(size)
                sizes = map(self._size, (code.units, code.work, *kernel.symbols))
                operands = [self.kernels[kernel], *sizes, *map(self.address, slots)]
                self.exits[len(self.words)], self._mentions[len(self.words) + 2] = step, operands
                weights = self._next_weights[step]
                ahead = (self.address(weights), self._size(weights.bytes)) if weights else [self._size(0)] * 2
                self._mentions[len(self.words) + 3] = list(ahead)
                self.timers[step] = self._emit(Opcode.LAUNCH, self._register(), 0, 0)
            case HostStep(instruction=instruction):
                for buffer in step.buffers:
                    self.address(buffer)
                self.timers[step] = self._register()
                self._stop(step)
                self._rebind(*instruction.op.binds)
            case ReadSizes(source=source, symbols=symbols):
                for number, (symbol, register) in enumerate(zip(symbols, self._rebind(*symbols))):
                    self._emit(Opcode.LOAD, register, self.address(source), self._size(8 * number))
                    self._stop_if_less(register, self._size(symbol.low), step)
                    self._stop_if_less(self._size(symbol.high), register, step)
            case Assign(sizes=sizes):
                values = [
                    self._combine(Opcode.ADD, self._size(size), self._size(0)) for size in sizes.values()
                ]
                for register, value in zip(self._rebind(*sizes), values):
                    self._emit(Opcode.ADD, register, value, self._size(0))
            case Require(condition=condition):
                self._stop_if_less(self._truth(condition), self._size(1), step)
            case Reserve(buffer=buffer, count=count):
                capacity = self.blocks[self._plan.blocks[buffer]].capacity
                self._stop_if_less(capacity, self._size(count * buffer.dtype.itemsize), step)
            case Label():
                self._labels[step] = len(self.words)
                self._calculated.clear()  # Another path leads here, which may not have calculated them.
            case Jump(target=target, unless=unless):
                truth = zero = self._size(0)
                if isinstance(unless, Buffer):
                    truth = self._emit(Opcode.LOAD_BYTE, self._register(), self.address(unless), zero)
                elif unless is not None:
                    truth = self._truth(unless)
                self._mentions[len(self.words) + 1] = target
                self._emit(Opcode.JUMP_IF, 0, truth, zero)

    def _rebind(self, *symbols: Symbol) -> list[int]:
        self._calculated = {
            size: at for size, at in self._calculated.items() if size.symbols.isdisjoint(symbols)
        }
        return [self._symbol(symbol) for symbol in symbols]

    def _link(self) -> None:
        """Fill in the targets of jumps, and put the operands of launches after the last instruction."""
        for word, mention in self._mentions.items():
            if isinstance(mention, Label):
                self.words[word] = self._labels[mention]
            else:
                self.words[word] = len(self.words)
                self.words += mention
