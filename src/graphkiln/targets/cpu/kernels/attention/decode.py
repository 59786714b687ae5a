"""Attention for one query. Vectors run along the rows of the keys and of the values, as memory does."""

import math

from graphkiln.ir.size import Symbol, stride_of
from graphkiln.ops.rules import integers
from graphkiln.planner.ir.expressions import Load
from graphkiln.planner.ir.kernels import TiledAttention
from graphkiln.targets.cpu.codegen.arithmetic import reduce_lanes
from graphkiln.targets.cpu.codegen.scope import VectorScope
from graphkiln.targets.cpu.codegen.vector_math import softmax_weight
from graphkiln.targets.cpu.kernels.attention.softmax import is_kept, score_of, shift_for
from graphkiln.targets.cpu.llvm.values import F32, Reg
from graphkiln.targets.cpu.target import CpuTarget
from graphkiln.targets.memory import CACHE_LINE

KEY_BLOCK = 64
MAX_VECTORS = 16
"""The query and the sums are kept in variables, so a head may be only this long."""


def suits(kernel: TiledAttention, target: CpuTarget) -> bool:
    rows = (kernel.keys, kernel.depth), (kernel.values, kernel.feature)
    longest = max(integers([loop.extent for _, loop in rows]))
    return longest <= MAX_VECTORS * target.lanes and all(
        stride_of(load.offset, loop) == 1 for load, loop in rows
    )


def attend(kernel: TiledAttention, scope: VectorScope) -> None:
    fn, lanes = scope.fn, scope.target.lanes
    first = scope.value(kernel.first).max(0)
    stop = scope.value(kernel.stop).min(scope.size(kernel.key.extent))
    query = _row(scope, kernel.queries, kernel.depth)
    accumulators = [fn.variable(fn.constant(0, F32.times(lanes))) for _ in _vectors(scope, kernel.feature)]
    row_max = fn.variable(scope.value(kernel.sink))
    row_sum = fn.variable(softmax_weight(row_max.value - shift_for(row_max.value)))
    weights = scope.frame.scratch(F32, KEY_BLOCK)

    for start in fn.range((first < stop).select(first - first % lanes, stop), stop, KEY_BLOCK):
        end = (start + KEY_BLOCK).min(stop)
        highest = fn.variable(row_max.value.splat(lanes))
        for at in fn.range(start, end, lanes):
            products = _products(kernel, scope, query, at, first, stop)
            keys = scope.vector(kernel.key, lanes, at // lanes)
            seen = (keys.size(kernel.key) >= first) & (keys.size(kernel.key) < stop)
            scores = seen.select(score_of(kernel, keys, products), -math.inf)
            (weights + (at - start)).store(scores)
            highest.value = highest.value.max(scores)

        old_max, row_max.value = row_max.value, reduce_lanes("max", highest.value)
        shift, added = shift_for(row_max.value), fn.variable(highest.value.like(0))
        for at in fn.range(0, end - start, lanes):
            weight = softmax_weight((weights + at).load(lanes) - shift)
            (weights + at).store(weight)
            added.value += weight
        rescale = softmax_weight(old_max - shift)
        row_sum.value = row_sum.value.fma(rescale, reduce_lanes("add", added.value))
        for total in accumulators:
            total.value *= rescale
        for key in fn.range(start.max(first), end):
            _prefetch(scope.at({kernel.key: key + KEY_BLOCK}), kernel.keys, kernel.depth)
            for total, part in zip(
                accumulators, _row(scope.at({kernel.key: key}), kernel.values, kernel.feature)
            ):
                total.value = part.fma(weights[key - start], total.value)

    kept, share = is_kept(kernel, scope, row_sum.value), 1 / row_sum.value
    for features, total in zip(_vectors(scope, kernel.feature), accumulators):
        features.write(kernel.store, kept.select(total.value * share, 0))


def _products(
    kernel: TiledAttention, scope: VectorScope, query: list[Reg], at: Reg, first: Reg, stop: Reg
) -> Reg:
    """The query's product with each of a vector of keys. Those that it does not see are never read."""
    fn, lanes = scope.fn, scope.target.lanes
    partial = fn.array(F32.times(lanes), lanes)
    for lane in fn.range(0, lanes):
        key = scope.at({kernel.key: (at + lane).max(first).min(stop - 1)})
        _prefetch(key, kernel.values, kernel.feature)
        total = query[0].like(0)
        for left, right in zip(query, _row(key, kernel.keys, kernel.depth)):
            total = left.fma(right, total)
        partial[lane] = total
    vectors = [partial[lane] for lane in range(lanes)]
    while len(vectors) > 1:  # Adding neighbouring lanes leaves room for a second vector's sums.
        even, odd = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
        vectors = [a.shuffle(even, b) + a.shuffle(odd, b) for a, b in zip(vectors[::2], vectors[1::2])]
    return vectors[0]


def _vectors(scope: VectorScope, loop: Symbol) -> list[VectorScope]:
    (length,), lanes = integers([loop.extent]), scope.target.lanes
    return [scope.vector(loop, lanes, n, whole=(n + 1) * lanes <= length) for n in range(-(-length // lanes))]


def _row(scope: VectorScope, load: Load, loop: Symbol) -> list[Reg]:
    return [part.value(load).splat(part.lanes) for part in _vectors(scope, loop)]


def _prefetch(scope: VectorScope, load: Load, loop: Symbol) -> None:
    for part in _vectors(scope, loop)[:: CACHE_LINE // scope.target.isa.vector_bytes]:
        part.pointer(load)[0].prefetch()
