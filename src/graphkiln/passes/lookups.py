"""Looks all the string inputs up in one host step. For a row or two, starting a step is most of its time."""

from itertools import accumulate

from graphkiln.ir.module import Module, Value
from graphkiln.ops.maps import Find
from graphkiln.passes.driver import Rewriter


class MergeLookups:
    __name__ = "merge_lookups"

    def __init__(self, module: Module) -> None:
        inputs = set(module.inputs)
        self._lookups = {
            instruction.results[0]: instruction.op
            for instruction in module.instructions
            if isinstance(instruction.op, Find) and inputs.issuperset(instruction.args)
        }
        self._starts = dict(zip(self._lookups, accumulate((x.shape[0] for x in self._lookups), initial=0)))
        self._merged: Value | None = None

    def __call__(self, b: Rewriter, value: Value) -> Value | None:
        if b.original not in self._lookups or len(self._lookups) == 1:
            return None
        if self._merged is None:
            b.context.origins = tuple(origin for x in self._lookups for origin in x.instruction.origins)
            merged = Find(tuple(keys for op in self._lookups.values() for keys in op.keys))
            self._merged = b.emit(merged, *(text for x in self._lookups for text in x.args))
        return b.narrow(self._merged, 0, self._starts[b.original], value.shape[0])
