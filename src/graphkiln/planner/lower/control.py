"""Plans branches and loops as labels and jumps around the steps of their sub-modules."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from graphkiln import ops
from graphkiln.ir.condition import equal, less
from graphkiln.ir.module import Instruction, Module, Value
from graphkiln.ir.size import Symbol
from graphkiln.planner.ir.plan import Assign, Buffer, Jump, Label, Place
from graphkiln.planner.layout import strides_after, strides_for
from graphkiln.planner.lower.builder import Storage, temporary
from graphkiln.planner.native import NATIVE_TYPES

Schedule: TypeAlias = Callable[[Storage, Module, Sequence[Place], Sequence[Buffer | None]], object]
"""Adds the steps of a module, given where its inputs are and where its outputs go."""


def plan_branches(storage: Storage, instruction: Instruction, op: ops.If, schedule: Schedule) -> None:
    """Both branches write to the same buffers."""
    condition, *operands = instruction.args
    places = [_in_memory(storage, value) for value in operands]
    results = _result_buffers(storage, instruction)
    otherwise, end = Label(), Label()
    if isinstance(condition.op, ops.Sizes):
        storage.steps.append(Jump(otherwise, unless=equal(condition.op.elements[0], 1)))
    else:
        storage.steps.append(Jump(otherwise, unless=storage.row_major(condition)[0]))
    for module, closing in ((op.chosen, [Jump(end), otherwise]), (op.otherwise, [end])):
        schedule(storage, module, places, results)
        storage.steps += [Assign(op.sizes_for(value.shape for value in module.outputs)), *closing]


def plan_loop(storage: Storage, instruction: Instruction, op: ops.Loop, schedule: Schedule) -> None:
    """The carried values live in the loop's results.

    A trip writes their successors elsewhere and copies them back at its end, so that all change together.
    """
    initial, operands = instruction.args[: op.carried], instruction.args[op.carried :]
    successors, rows = op.body.outputs[: op.carried], op.body.outputs[op.carried :]
    results = _result_buffers(storage, instruction)
    states, stacks = results[: op.carried], results[op.carried :]
    places = [storage.places[value] for value in instruction.results[: op.carried]]
    places += [_in_memory(storage, value) for value in operands]
    for value, state in zip(initial, states):
        storage.copy_into(value, state)

    start, end = Label(), Label()
    storage.steps += [Assign(op.sizes_before([value.shape for value in initial])), start]
    storage.steps.append(Jump(end, unless=less(op.counter, op.limit)))
    if op.conditional:
        storage.steps.append(Jump(end, unless=states[0]))
    spares = [_buffer_for(value) for value in successors]
    schedule(storage, op.body, places, [*spares, *[None] * len(rows)])
    for row, stack in zip(rows, stacks):
        _push(storage, row, stack, op.counter)
    for value, spare, state in zip(successors, spares, states):
        storage.places[value] = Place(spare, strides_for(value.shape))
        storage.copy_into(value, state)
    storage.steps += [Assign(op.sizes_after([value.shape for value in op.body.outputs])), Jump(start), end]


def _push(storage: Storage, row: Value, stack: Buffer, position: Symbol) -> None:
    storage.reserve(stack, (position + 1) * row.type.count)
    storage.write(row, Place(stack, strides_for(row.shape), position * row.type.count))


def _buffer_for(value: Value) -> Buffer:
    is_native = value.dtype in NATIVE_TYPES
    return (
        temporary(value.dtype, value.type.count)
        if is_native
        else Buffer("host", value.dtype, value.type.count)
    )


def _result_buffers(storage: Storage, instruction: Instruction) -> list[Buffer]:
    for value in instruction.results:
        buffer = storage.destinations.get(value) or _buffer_for(value)
        storage.places[value] = Place(buffer, strides_for(value.shape))
    return [storage.places[value].buffer for value in instruction.results]


def _in_memory(storage: Storage, value: Value) -> Place:
    """A sub-module reads its inputs through strides. A value is copied only if none describe it."""
    if (place := storage.place_of(value)) is not None:
        return place
    if isinstance(value.op, ops.Reshape | ops.Transpose):
        source = _in_memory(storage, value.args[0])
        if (strides := strides_after(value.op, value.args[0].shape, source.strides)) is not None:
            return Place(source.buffer, strides, source.start)
    return storage.write(value, lambda strides: storage.scratch(value.type, strides))
