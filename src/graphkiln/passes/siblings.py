"""Merges the GEMMs that share their lhs, such as those for queries, keys and values."""

from itertools import accumulate

import numpy as np

from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Module, Value
from graphkiln.ir.types import Array, is_float
from graphkiln.ops import MatMul, constant_of
from graphkiln.passes.driver import Rewriter
from graphkiln.passes.patterns import either_order, varies_along


@immutable
class _Sibling:
    gemm: Value
    weights: Array
    bias: Array | None
    result: Value
    """The GEMM, or its sum with the bias."""


class MergeSiblings:
    """Replaces each sibling by some columns of the merged GEMM."""

    __name__ = "merge_siblings"

    def __init__(self, module: Module) -> None:
        uses = module.uses()
        siblings: dict[Value, _Sibling] = {}
        for value in (result for instruction in module.instructions for result in instruction.results):
            if (
                value.op == MatMul()
                and value.rank == 2
                and is_float(value.dtype)
                and (weights := constant_of(value.args[1])) is not None
            ):
                siblings[value] = _Sibling(value, weights, None, value)
            for gemm, addend in either_order(value, "add"):
                if gemm in siblings and uses[gemm] == 1 and (bias := varies_along(addend, 1)) is not None:
                    siblings[gemm] = _Sibling(gemm, siblings[gemm].weights, bias, value)
        families: dict[Value, list[_Sibling]] = {}
        for sibling in siblings.values():
            families.setdefault(sibling.gemm.args[0], []).append(sibling)
        self._places = {
            sibling.result: (family, start)
            for family in families.values()
            if len(family) > 1
            for sibling, start in zip(family, accumulate((s.weights.shape[1] for s in family), initial=0))
        }
        self._merged: dict[Value, Value] = {}

    def __call__(self, b: Rewriter, value: Value) -> Value | None:
        if b.original not in self._places:
            return None
        family, start = self._places[b.original]
        left = family[0].gemm.args[0]
        if left not in self._merged:
            self._merged[left] = _merge(b, b.renamed[left], family)
        return b.narrow(self._merged[left], 1, start, value.shape[1])


def _merge(b: Rewriter, left: Value, family: list[_Sibling]) -> Value:
    instructions = [value.instruction for sibling in family for value in (sibling.gemm, sibling.result)]
    b.context.origins = tuple(dict.fromkeys(origin for i in instructions for origin in i.origins))
    merged = b.emit(MatMul(), left, b.constant(np.concatenate([sibling.weights for sibling in family], 1)))
    if all(sibling.bias is None for sibling in family):
        return merged
    nothing = np.array(-0.0).astype(left.dtype)  # Adding 0.0 would lose the sign of a zero.
    biases = [np.broadcast_to(nothing if s.bias is None else s.bias, s.weights.shape[1]) for s in family]
    return b.add(merged, b.constant(np.concatenate(biases)))
