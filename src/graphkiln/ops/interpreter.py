"""Runs a module, one NumPy meaning after another."""

import math
from collections.abc import Sequence

import numpy as np

from graphkiln.errors import Error, InputError
from graphkiln.ir.module import Instruction, Module, Op, map_sizes
from graphkiln.ir.size import Size, Symbol, evaluate
from graphkiln.ir.types import Array, shape_problem
from graphkiln.ops.control import Bind, Check, If, Loop, range_complaint
from graphkiln.ops.leaves import Constant
from graphkiln.ops.views import Reshape, View
from graphkiln.system.memory import require_memory

Bindings = dict[str, int]
"""The value of each symbol, by name."""


def interpret(module: Module, inputs: Sequence[Array], sizes: Bindings) -> list[Array]:
    """The module's outputs, which may be views of its inputs and constants. Adds to `sizes` as it goes."""
    values = dict(zip(module.inputs, inputs))
    readers = module.uses()
    for instruction in module.instructions:
        results = execute(instruction, [values[arg] for arg in instruction.args], sizes)
        values.update(zip(instruction.results, results))
        for arg in set(instruction.args):
            readers[arg] -= 1
            if not readers[arg]:
                del values[arg]
    return [values[output] for output in module.outputs]


def execute(instruction: Instruction, args: Sequence[Array], sizes: Bindings) -> Sequence[Array]:
    """Run one instruction, and bind the symbols that stand for the sizes of its results."""
    op = instruction.op
    if isinstance(op, If):
        results: Sequence[Array] = interpret(op.chosen if args[0] else op.otherwise, args[1:], sizes)
    elif isinstance(op, Loop):
        results = _run_loop(op, args, sizes)
    else:
        try:
            results = _execute(instruction, args, sizes)
        except Error as error:
            raise type(error)(instruction.blame(error)) from None
    if op.binds:
        for value, array in zip(instruction.results, results):
            for size, length in zip(value.shape, array.shape):
                if isinstance(size, Symbol) and size in op.binds:
                    sizes[size.name] = length
    return results


def _run_loop(op: Loop, args: Sequence[Array], sizes: Bindings) -> list[Array]:
    def value_of(size: Size) -> int:
        return evaluate(size, lambda symbol: sizes[symbol.name])

    def assign(new: dict[Symbol, Size]) -> None:
        sizes.update({symbol.name: value_of(size) for symbol, size in new.items()})

    carried, trips = list(args[: op.carried]), []
    assign(op.sizes_before([arg.shape for arg in args]))
    while value_of(op.counter) < value_of(op.limit) and (not op.conditional or carried[0]):
        outputs = interpret(op.body, [*carried, *args[op.carried :]], sizes)
        assign(op.sizes_after([output.shape for output in outputs]))
        carried = outputs[: op.carried]
        trips.append(outputs[op.carried :])
    if not trips:
        return carried + [np.empty([*map(value_of, t.shape)], t.dtype) for t in op.types[op.carried :]]
    return carried + [np.stack(column) for column in zip(*trips)]


def specialize(instruction: Instruction, sizes: Bindings) -> Op:
    """The op with integers for the sizes that it does not bind. Raises if its results would not fit."""
    op = instruction.op

    def value_of(size: Size) -> int:
        return evaluate(size, lambda symbol: sizes[symbol.name])

    for result in instruction.results:
        shape = [0 if size in op.binds else value_of(size) for size in result.shape]
        if problem := shape_problem(shape):
            raise InputError(problem)
        if not isinstance(op, Constant | View) or isinstance(op, Reshape):
            require_memory(math.prod(shape) * result.dtype.itemsize)
    return map_sizes(op, lambda size: size if size in op.binds else value_of(size)) if op.has_symbols else op


def _execute(instruction: Instruction, args: Sequence[Array], sizes: Bindings) -> Sequence[Array]:
    op = instruction.op

    def value_of(symbol: Symbol) -> int:
        return sizes[symbol.name]

    if isinstance(op, Bind):
        for symbol, value in zip(op.symbols, args[0].tolist()):
            if not symbol.low <= value <= symbol.high:
                raise InputError(range_complaint(value, symbol))
            sizes[symbol.name] = value
        return ()
    if isinstance(op, Check):
        if not op.condition.holds(value_of):
            raise InputError(op.condition.explain(op.complaint, value_of))
        return ()
    return apply(specialize(instruction, sizes), args)


def apply(op: Op, args: Sequence[Array]) -> Sequence[Array]:
    """The results of an op whose sizes are all integers."""
    try:
        if op.only_looks:
            results = op.evaluate(*args)
        else:
            with np.errstate(all="ignore"):
                results = op.evaluate(*args)
    except MemoryError:
        raise InputError("it takes more memory than there is") from None
    return results if isinstance(results, tuple) else (results,)
