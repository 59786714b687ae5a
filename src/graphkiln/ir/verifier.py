"""Checks that a module is well formed. A failure here is a bug in graphkiln, not in the user's model."""

from graphkiln.ir.module import Module, symbols_in
from graphkiln.ir.printer import describe
from graphkiln.ir.size import Symbol


def verify(module: Module, bound: frozenset[Symbol] = frozenset()) -> None:
    defined = set(module.inputs)
    for instruction in module.instructions:
        op, name = instruction.op, describe(instruction.op)
        assert defined.issuperset(instruction.args), f"{name} reads a value that is not defined yet"
        inferred = op.infer(*(arg.type for arg in instruction.args))
        expected = inferred if isinstance(inferred, tuple) else (inferred,)
        actual = tuple(result.type for result in instruction.results)
        assert actual == expected, f"{name} has the types {actual}, but its rule gives {expected}"
        bound |= set(op.binds)
        unbound = {symbol for symbol in symbols_in((op, *actual)) if symbol.kind != "input"} - bound
        assert not unbound, f"{name} uses {unbound} before anything binds it"
        for inner in op.modules:
            verify(inner, bound)
        defined.update(instruction.results)
    assert defined.issuperset(module.outputs), "an output is not defined"
