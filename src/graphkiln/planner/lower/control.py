"""Plans branches and loops as labels and jumps around the steps of their sub-modules."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from graphkiln import ops
from graphkiln.ir.condition import equal, less
from graphkiln.ir.module import Instruction, Module, Value
from graphkiln.ir.size import Symbol
from graphkiln.planner.ir.plan import Assign, Buffer, BufferView, Jump, Label
from graphkiln.planner.layout import strides_after, strides_for
from graphkiln.planner.lower.builder import PlanBuilder, temporary
from graphkiln.planner.native import NATIVE_TYPES

Schedule: TypeAlias = Callable[[PlanBuilder, Module, Sequence[BufferView], Sequence[Buffer | None]], object]
"""Adds the steps of a module, given where its inputs are and where its outputs go."""


def plan_branches(builder: PlanBuilder, instruction: Instruction, op: ops.If, schedule: Schedule) -> None:
    """Both branches write to the same buffers."""
    condition, *operands = instruction.args
    locations = [_in_memory(builder, value) for value in operands]
    results = _result_buffers(builder, instruction)
    otherwise, end = Label(), Label()
    if isinstance(condition.op, ops.Sizes):
        builder.steps.append(Jump(otherwise, unless=equal(condition.op.elements[0], 1)))
    else:
        builder.steps.append(Jump(otherwise, unless=builder.row_major(condition)[0]))
    for module, closing in ((op.chosen, [Jump(end), otherwise]), (op.otherwise, [end])):
        schedule(builder, module, locations, results)
        builder.steps += [Assign(op.sizes_for(value.shape for value in module.outputs)), *closing]


def plan_loop(builder: PlanBuilder, instruction: Instruction, op: ops.Loop, schedule: Schedule) -> None:
    """The carried values live in the loop's results.

    A trip writes their successors elsewhere and copies them back at its end, so that all change together.
    """
    initial, operands = instruction.args[: op.carried], instruction.args[op.carried :]
    successors, rows = op.body.outputs[: op.carried], op.body.outputs[op.carried :]
    results = _result_buffers(builder, instruction)
    states, stacks = results[: op.carried], results[op.carried :]
    locations = [builder.locations[value] for value in instruction.results[: op.carried]]
    locations += [_in_memory(builder, value) for value in operands]
    for value, state in zip(initial, states):
        builder.copy_into(value, state)

    start, end = Label(), Label()
    builder.steps += [Assign(op.sizes_before([value.shape for value in initial])), start]
    builder.steps.append(Jump(end, unless=less(op.counter, op.limit)))
    if op.conditional:
        builder.steps.append(Jump(end, unless=states[0]))
    spares = [_buffer_for(value) for value in successors]
    schedule(builder, op.body, locations, [*spares, *[None] * len(rows)])
    for row, stack in zip(rows, stacks):
        _push(builder, row, stack, op.counter)
    for value, spare, state in zip(successors, spares, states):
        builder.locations[value] = BufferView(spare, strides_for(value.shape))
        builder.copy_into(value, state)
    builder.steps += [Assign(op.sizes_after([value.shape for value in op.body.outputs])), Jump(start), end]


def _push(builder: PlanBuilder, row: Value, stack: Buffer, position: Symbol) -> None:
    builder.reserve(stack, (position + 1) * row.type.count)
    builder.write(row, BufferView(stack, strides_for(row.shape), position * row.type.count))


def _buffer_for(value: Value) -> Buffer:
    is_native = value.dtype in NATIVE_TYPES
    return (
        temporary(value.dtype, value.type.count)
        if is_native
        else Buffer("host", value.dtype, value.type.count)
    )


def _result_buffers(builder: PlanBuilder, instruction: Instruction) -> list[Buffer]:
    for value in instruction.results:
        buffer = builder.destinations.get(value) or _buffer_for(value)
        builder.locations[value] = BufferView(buffer, strides_for(value.shape))
    return [builder.locations[value].buffer for value in instruction.results]


def _in_memory(builder: PlanBuilder, value: Value) -> BufferView:
    """A sub-module reads its inputs through strides. A value is copied only if none describe it."""
    if (location := builder.location_of(value)) is not None:
        return location
    if isinstance(value.op, ops.Slice):
        source, moves = _in_memory(builder, value.args[0]), zip(value.shape, value.op.steps)
        strides = tuple(0 if n == 1 else step * old for (n, step), old in zip(moves, source.strides))
        return BufferView(source.buffer, strides, source.offset(value.op.starts))
    if isinstance(value.op, ops.Reshape | ops.Transpose):
        source = _in_memory(builder, value.args[0])
        if (after := strides_after(value.op, value.args[0].shape, source.strides)) is not None:
            return BufferView(source.buffer, after, source.start)
    return builder.write(value, lambda strides: builder.scratch(value.type, strides))
