"""Runs a module, one NumPy meaning after another."""

from collections.abc import Sequence

import numpy as np

from graphkiln.errors import Error, InputError
from graphkiln.ir.module import Instruction, Module, Op, map_sizes
from graphkiln.ir.size import Symbol, evaluate
from graphkiln.ir.types import Array
from graphkiln.ops.control import Bind, Check, If, range_complaint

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
    else:
        try:
            results = _execute(op, args, sizes)
        except Error as error:
            raise type(error)(instruction.blame(error)) from None
    if op.binds:
        for value, array in zip(instruction.results, results):
            for size, length in zip(value.shape, array.shape):
                if isinstance(size, Symbol) and size in op.binds:
                    sizes[size.name] = length
    return results


def _execute(op: Op, args: Sequence[Array], sizes: Bindings) -> Sequence[Array]:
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
    unbound = op.binds
    return apply(map_sizes(op, lambda size: size if size in unbound else evaluate(size, value_of)), args)


def apply(op: Op, args: Sequence[Array]) -> Sequence[Array]:
    """The results of an op whose sizes are all integers."""
    with np.errstate(all="ignore"):
        results = op.evaluate(*args)
    return results if isinstance(results, tuple) else (results,)
