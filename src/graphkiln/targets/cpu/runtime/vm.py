"""The native loop that plays a tape, so that Python has no part in a run."""

from graphkiln.targets.cpu.codegen.arithmetic import apply, floor_quotient
from graphkiln.targets.cpu.llvm.function import Function
from graphkiln.targets.cpu.llvm.values import I64, PTR, U8, Pointer, Reg, Type
from graphkiln.targets.cpu.runtime import thread_pool
from graphkiln.targets.cpu.runtime.bytecode import FAULT_REGISTERS, INSTRUCTION_WORDS, Fixed, Verb

SLICE_NANOSECONDS = 100_000_000
INSTALMENT_WORK = 1 << 25
"""For each thread, in vector instructions. That is 5 ms of a product, and far more of a copy."""


def _instalment(
    registers: Pointer, kernel: Reg, operands: Pointer, units: Reg, work: Reg, ahead: thread_pool.Ahead
) -> Reg:
    """Run the next units of a launch, which for most launches is all. Returns whether they were the last."""
    threads, first = registers[Fixed.THREADS], registers[Fixed.UNITS_DONE]
    instalments = work.at_least(0) // (threads * INSTALMENT_WORK) + 1
    count = (((units - 1) // (instalments * threads) + 1) * threads).at_most(units - first)
    thread_pool.launch(registers, kernel, operands, first, count, work // instalments, ahead)
    is_done = (first + count).eq(units)
    registers[Fixed.UNITS_DONE] = is_done.select(0, first + count)
    return is_done


def play() -> Function:
    """Takes the address of the registers, and the word to start at."""
    fn = Function("play", [PTR, I64], I64)
    registers, position = fn.parameters[0].pointing_at(I64), fn.variable(fn.parameters[1])
    tape = registers[Fixed.TAPE].pointing_at(I64)
    started = thread_pool.now(fn)
    clock = fn.variable(started)
    with fn.repeat():
        here = position.value
        verb, a, b, c = (tape[here + n] for n in range(INSTRUCTION_WORDS))
        position.value = here + INSTRUCTION_WORDS
        for case in fn.switch(verb, list(Verb)):
            if case == Verb.LAUNCH:
                kernel, units, work = (registers[tape[b + n]] for n in range(3))
                with fn.when(units > 0):
                    ahead = thread_pool.Ahead(*(registers[tape[c + n]] for n in range(2)))
                    is_done = _instalment(registers, kernel.bits_as(PTR), tape + (b + 3), units, work, ahead)
                    position.value = is_done.select(position.value, here)
                before, clock.value = clock.value, thread_pool.now(fn)
                registers[a] += clock.value - before
                with fn.when(registers[FAULT_REGISTERS[0]].ne(0)):
                    fn.finish(here)
                continue
            left, right = registers[b], registers[c]
            match case:
                case Verb.ADD | Verb.MUL:
                    exact = apply(case.name.lower(), *(x.to(Type("int", 128)) for x in (left, right)))
                    with fn.when(exact.to(I64).to(exact.type).ne(exact)):
                        fn.finish(here)
                    registers[a] = exact.to(I64)
                case Verb.DIV:
                    registers[a] = floor_quotient(left, right)
                case Verb.MIN | Verb.MAX:
                    registers[a] = apply(case.name.lower(), left, right)
                case Verb.LOAD | Verb.LOAD_BYTE:
                    registers[a] = (left + right).pointing_at(I64 if case == Verb.LOAD else U8).load().to(I64)
                case Verb.JUMP_IF:
                    position.value = (left <= right).select(a, position.value)
                    clock.value = thread_pool.now(fn)
                case Verb.STOP_IF:
                    with fn.when(left < right):
                        fn.finish(here)
        with fn.when(clock.value - started > SLICE_NANOSECONDS):
            fn.finish(~position.value)
    return fn
