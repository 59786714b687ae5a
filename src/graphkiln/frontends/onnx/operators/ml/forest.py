"""Decision trees as tables, and the walk through them that every sample makes in every tree at once.

Each branch asks whether one feature lies in a closed interval, which can express every kind of comparison.
A leaf leads to itself, so all walks can take the same number of steps and need no jumps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from graphkiln.frontends.onnx.operators.ml.common import any_true
from graphkiln.ir.condition import less
from graphkiln.ir.module import Value
from graphkiln.ir.size import Size, ceil_div
from graphkiln.ir.types import FLOAT64, INT32, Array, DType
from graphkiln.ops import Builder, Gather
from graphkiln.ops.nesting import Trip
from graphkiln.ops.reductions import Combiner, identity_of
from graphkiln.ops.rules import expect
from graphkiln.system.memory import require_memory

Aggregate: TypeAlias = Literal["AVERAGE", "SUM", "MIN", "MAX"]

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(7)

STEPS_PER_TRIP = 2
"""A walk takes this many steps in one kernel, before it looks whether every sample has reached a leaf."""


@dataclass(frozen=True)
class Forest:
    """The nodes are numbered through all trees: first the leaves, and then the branches."""

    roots: Array
    leaves: int

    # These have a row for each branch.
    features: Array
    modes: Array
    splits: Array
    children: Array
    """Where to go if the comparison is false, if it is true, and if the feature is NaN."""

    def depth(self) -> int:
        """The most branches on any way down."""
        measured = np.arange(self.leaves + len(self.children)) < self.leaves
        waiting, depth = np.arange(len(self.children)), 0
        while waiting.size:
            ready = measured[self.children[waiting]].all(axis=1)
            expect(bool(ready.any()), "the branches of a tree form a cycle")
            measured[self.leaves + waiting[ready]] = True
            waiting, depth = waiting[~ready], depth + 1
        return depth

    def intervals(self, dtype: DType) -> tuple[Array, Array]:
        """The lowest and the highest feature that pass each branch's test. For NEQ, that fail it."""
        splits, modes = self.splits.astype(dtype), self.modes
        with np.errstate(all="ignore"):
            above = np.where(splits == np.inf, np.nan, np.nextafter(splits, np.inf))
            below = np.where(splits == -np.inf, np.nan, np.nextafter(splits, -np.inf))
        low = np.where(np.isin(modes, (LEQ, LT)), -np.inf, np.where(modes == GT, above, splits))
        high = np.where(np.isin(modes, (GTE, GT)), np.inf, np.where(modes == LT, below, splits))
        return low, high


def walk(b: Builder, forest: Forest, rows: Value) -> Value:
    """The leaf that each sample reaches in each tree."""
    start = b.broadcast(b.constant(forest.roots, INT32), (rows.shape[0], len(forest.roots)))
    if not (depth := forest.depth()):
        return start
    expect(forest.features.min() >= 0, "the number of a feature is negative")
    last = int(forest.features.max())
    b.require(less(last, rows.shape[1]), f"the trees read feature {last}, but the input is {rows.type}")
    features, low, high = (
        np.pad(column, (forest.leaves, 0), "edge")
        for column in (forest.features, *forest.intervals(rows.dtype))
    )
    branches = np.where(forest.modes[:, None] == NEQ, forest.children[:, [1, 0, 2]], forest.children)
    children = np.concatenate([np.arange(forest.leaves).repeat(3), branches.ravel()]).astype(INT32)

    def step(b: Builder, nodes: Value) -> Value:
        x = b.emit(Gather((0, None)), rows, b.index(_look_up(b, features, nodes)))
        inside = b.map("and", b.le(_look_up(b, low, nodes), x), b.le(x, _look_up(b, high, nodes)))
        outcome = b.select(b.eq(x, x), b.cast(inside, INT32), 2)
        return _look_up(b, children, b.add(b.mul(nodes, 3), outcome))

    def descend(b: Builder, trip: Size, carried: Sequence[Value]) -> Trip:
        (nodes,) = carried
        for _ in range(min(depth, STEPS_PER_TRIP)):
            nodes = step(b, nodes)
        return Trip([nodes], again=any_true(b, b.le(forest.leaves, nodes)))

    (leaves,), _ = b.loop(descend, [start], ceil_div(depth, STEPS_PER_TRIP))
    return leaves


def _look_up(b: Builder, table: Array, nodes: Value) -> Value:
    """Most forests have one kind of comparison, and then one end of the intervals needs no table."""
    if (table == table[0]).all():
        return b.broadcast(b.constant(table[0]), nodes.shape)
    return b.take(b.constant(table), nodes, 0)


@dataclass(frozen=True)
class Votes:
    """Each gives a weight to one target, for the samples that reach one leaf."""

    leaves: Array
    targets: Array
    weights: Array


def predict(
    b: Builder, forest: Forest, votes: Votes, rows: Value, targets: int, aggregate: Aggregate
) -> Value:
    """`[sample, target]`: the votes of all trees, combined. A target with no vote gets 0."""
    expect(targets > 0 and len(forest.roots) > 0, "there must be at least one tree and one target")
    is_listed = (votes.targets >= 0) & (votes.targets < targets)
    expect(bool(is_listed.all()), f"a vote is for none of the {targets} targets")
    require_memory(max(forest.leaves, 1) * targets * rows.dtype.itemsize)
    combine: Combiner = "min" if aggregate == "MIN" else "max" if aggregate == "MAX" else "add"
    nothing = identity_of(combine, rows.dtype)
    table = np.full((forest.leaves, targets), nothing, rows.dtype)
    {"min": np.minimum, "max": np.maximum, "add": np.add}[combine].at(
        table, (votes.leaves, votes.targets), votes.weights
    )
    reached = b.take(b.constant(table), walk(b, forest, rows), 0)
    # Forests often tie. In float32, the order in which vectors add equal votes would pick the winner.
    wide = b.cast(reached, FLOAT64) if combine == "add" else reached
    scores = b.cast(b.squeeze(b.reduce(combine, wide, [1]), 1), rows.dtype)
    if aggregate == "AVERAGE":
        return b.div(scores, len(forest.roots))
    return b.select(b.eq(scores, nothing), 0, scores) if nothing else scores
