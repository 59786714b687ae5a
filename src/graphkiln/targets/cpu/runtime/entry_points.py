"""The native runtime. Python calls these functions, and so does the C API of an exported model.

A context is the address of its registers. The text of its last error lies after them.
"""

from functools import cache

from graphkiln.targets.cpu.llvm.function import Function
from graphkiln.targets.cpu.llvm.values import I64, PTR, U8, U64, Pointer, Reg
from graphkiln.targets.cpu.runtime import heap, thread_pool, vm
from graphkiln.targets.cpu.runtime.bytecode import (
    FAULT_REGISTERS,
    SCRATCH_BYTES,
    Block,
    Field,
    Opcode,
    Reserved,
)
from graphkiln.targets.cpu.runtime.workers import EntryPoints
from graphkiln.targets.cpu.target import CpuTarget


@cache
def entry_points(target: CpuTarget) -> EntryPoints[Function]:
    interpreter = vm.interpreter(target)
    return EntryPoints(
        create=_create(target),
        output_shapes=_output_shapes(interpreter),
        run=interpreter,
        last_error=_last_error(),
        destroy=_destroy(),
        create_pool=thread_pool.create_pool(),
        add_worker=thread_pool.add_worker(target),
    )


def _create(target: CpuTarget) -> Function:
    fn = Function("create", [PTR, PTR, I64, I64, I64], I64)
    bytecode, kernels = (parameter.pointing_at(I64) for parameter in fn.parameters[:2])
    weights, pool, threads = fn.parameters[2:]
    context = heap.zeroed(fn, bytecode[Field.REGISTERS] * 8 + bytecode[Field.MESSAGE_BYTES])
    with fn.when(context.eq(0)):
        fn.finish(0)
    registers = context.pointing_at(I64)
    for number in fn.range(0, bytecode[Field.REGISTERS]):
        registers[number] = bytecode[bytecode[Field.INITIAL] + number]
    for number in fn.range(0, bytecode[Field.KERNELS]):
        registers[bytecode[Field.FIRST_KERNEL] + number] = kernels[number]
    for number in fn.range(0, bytecode[Field.WEIGHTS]):
        registers[bytecode[bytecode[Field.WEIGHT_REGISTERS] + number]] += weights
    registers[Reserved.BYTECODE] = bytecode.address.bitcast(I64)
    registers[Reserved.POOL], registers[Reserved.THREADS] = pool, threads
    registers[Reserved.TRUSTED] = 2**63 - 1
    with fn.when(~heap.resize(registers + Reserved.SCRATCH, SCRATCH_BYTES, 0, target)):
        heap.free(context)
        fn.finish(0)
    fn.finish(context)
    return fn


def _output_shapes(interpreter: Function) -> Function:
    """It also clears what an earlier call has left, if that was stopped midway."""
    fn = Function("output_shapes", [PTR], I64)
    registers = fn.parameters[0].pointing_at(I64)
    registers[FAULT_REGISTERS[0]] = registers[Reserved.UNITS_DONE] = 0
    registers[Reserved.ONLY_SHAPES] = 1
    position = fn.call(interpreter, I64, registers, Field.START)
    registers[Reserved.ONLY_SHAPES] = 0
    fn.finish(position)
    return fn


def _last_error() -> Function:
    fn = Function("last_error", [PTR, I64], PTR)
    registers, position = fn.parameters[0].pointing_at(I64), fn.parameters[1]
    bytecode = registers[Reserved.BYTECODE].pointing_at(I64)
    message = bytecode + _message_at(bytecode, position, registers)
    text = (registers + bytecode[Field.REGISTERS]).cast(U8)
    length = fn.variable(0)
    for part in fn.range(0, message[0]):
        source, count = message[2 * part + 1], message[2 * part + 2]
        with fn.when(count < 0):
            length.value += _write_number(text + length.value, registers[source])
        for offset in fn.range(0, count):
            text[length.value] = bytecode.cast(U8)[source + offset]
            length.value += 1
    text[length.value] = 0
    fn.finish(text.address)
    return fn


def _message_at(bytecode: Pointer, position: Reg, registers: Pointer) -> Reg:
    fn = bytecode.fn
    message = fn.variable(bytecode[Field.OVERFLOW])
    for case in fn.switch(bytecode[position], [Opcode.STOP_IF, Opcode.LAUNCH, Opcode.GROW, Opcode.REPLACE]):
        if case == Opcode.STOP_IF:
            message.value = bytecode[position + 1]
        elif case == Opcode.LAUNCH:
            message.value = bytecode[bytecode[position + 3] + 1 + registers[FAULT_REGISTERS[0]]]
        else:
            message.value = bytecode[Field.NO_MEMORY]
    return message.value


def _write_number(text: Pointer, number: Reg) -> Reg:
    """In decimal. Returns how many characters that took."""
    fn, is_negative = text.fn, number < 0
    magnitude, signs = is_negative.select(0 - number, number).to(U64), is_negative.to(I64)
    rest, length = fn.variable(magnitude), fn.variable(signs)
    with fn.repeat() as leave_if:
        rest.value //= 10
        length.value += 1
        leave_if(rest.value.eq(0))
    text[0], rest.value = ord("-"), magnitude
    for digit in fn.range(0, length.value - signs):
        text[length.value - 1 - digit] = (rest.value % 10 + ord("0")).to(U8)
        rest.value //= 10
    return length.value


def _destroy() -> Function:
    fn = Function("destroy", [PTR])
    registers = fn.parameters[0].pointing_at(I64)
    for number in fn.range(0, registers[Reserved.BYTECODE].pointing_at(I64)[Field.BLOCKS]):
        heap.free(registers[number * Block.SIZE + (Reserved.SCRATCH + Block.ALLOCATION)])
    heap.free(registers.address.bitcast(I64))
    return fn
