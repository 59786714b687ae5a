"""Decision trees as tables, and the votes of their leaves."""

from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from graphkiln.ir.condition import less
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Value
from graphkiln.ir.types import FLOAT64, INT32, Array, DType
from graphkiln.ops import Builder
from graphkiln.ops.reductions import Combiner, identity_of
from graphkiln.ops.rules import expect
from graphkiln.ops.trees import TreeWalk
from graphkiln.system.memory import require_memory

Aggregate: TypeAlias = Literal["AVERAGE", "SUM", "MIN", "MAX"]

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(7)


@immutable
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
    if not (depth := forest.depth()):
        return b.broadcast(b.constant(forest.roots, INT32), (rows.shape[0], len(forest.roots)))
    expect(forest.features.min() >= 0, "the number of a feature is negative")
    last = int(forest.features.max())
    expect(last < 2**31, f"the number of a feature, {last}, is too large")
    b.require(less(last, rows.shape[1]), f"the trees read feature {last}, but the input is {rows.type}")
    features, low, high = (
        np.pad(column, (forest.leaves, 0), "edge")
        for column in (forest.features, *forest.intervals(rows.dtype))
    )
    branches = np.where(forest.modes[:, None] == NEQ, forest.children[:, [1, 0, 2]], forest.children)
    children = np.concatenate([np.arange(forest.leaves).repeat(3).reshape(-1, 3), branches])
    # Most forests have one kind of comparison, and then one end of the intervals needs no table.
    low, high = (np.broadcast_to(end[0], end.shape) if (end == end[0]).all() else end for end in (low, high))
    tables = forest.roots.astype(INT32), features.astype(INT32), low, high, children.astype(INT32)
    return b.emit(TreeWalk(forest.leaves, depth), rows, *map(b.constant, tables))


@immutable
class Votes:
    """Each gives a weight to one target, for the samples that reach one leaf."""

    leaves: Array
    targets: Array
    weights: Array


def _boosting_rounds(forest: Forest, votes: Votes, targets: int) -> Array | None:
    """`[round, target]`: the roots, if each tree votes for just one target. -1 fills a few gaps.

    A sample then takes one number from each tree, where it would otherwise take one for each target.
    """
    if targets == 1:
        return None
    lowest, highest = (np.full(forest.leaves + len(forest.children), start) for start in (targets, 0))
    np.minimum.at(lowest, votes.leaves, votes.targets)
    np.maximum.at(highest, votes.leaves, votes.targets)
    for _ in range(forest.depth()):
        lowest[forest.leaves :] = lowest[forest.children].min(1)
        highest[forest.leaves :] = highest[forest.children].max(1)
    owners = highest[forest.roots]
    counts = np.unique(owners, return_counts=True)[1]
    if (lowest[forest.roots] < owners).any() or int(counts.max()) * targets > 1.5 * len(owners):
        return None
    order, rounds = owners.argsort(stable=True), np.full((counts.max(), targets), -1)
    rounds[np.arange(len(owners)) - (counts.cumsum() - counts).repeat(counts), owners[order]] = forest.roots[
        order
    ]
    return rounds


def predict(
    b: Builder, forest: Forest, votes: Votes, rows: Value, targets: int, aggregate: Aggregate
) -> Value:
    """`[sample, target]`: the votes of all trees, combined. A target with no vote gets 0."""
    expect(targets > 0 and len(forest.roots) > 0, "there must be at least one tree and one target")
    is_listed = (votes.targets >= 0) & (votes.targets < targets)
    expect(bool(is_listed.all()), f"a vote is for none of the {targets} targets")
    combine: Combiner = "min" if aggregate == "MIN" else "max" if aggregate == "MAX" else "add"
    nothing = identity_of(combine, rows.dtype)

    def reached_votes(forest: Forest, columns: Array, width: int) -> Value:
        require_memory(max(forest.leaves, 1) * width * rows.dtype.itemsize)
        table = np.full((forest.leaves, width), nothing, rows.dtype)
        combiner = {"min": np.minimum, "max": np.maximum, "add": np.add}[combine]
        combiner.at(table, (votes.leaves, columns), votes.weights)
        return b.take(b.constant(table), walk(b, forest, rows), 0)

    if (rounds := _boosting_rounds(forest, votes, targets)) is None:
        reached = reached_votes(forest, votes.targets, targets)
    else:
        reached = reached_votes(
            replace(forest, roots=rounds.clip(0).ravel()), np.zeros_like(votes.targets), 1
        )
        reached = b.reshape(reached, (rows.shape[0], *rounds.shape))
        reached = b.select(b.constant(rounds >= 0), reached, nothing)
    # Forests often tie. In float32, the order in which vectors add equal votes would pick the winner.
    wide = b.cast(reached, FLOAT64) if combine == "add" else reached
    scores = b.cast(b.squeeze(b.reduce(combine, wide, [1]), 1), rows.dtype)
    if aggregate == "AVERAGE":
        return b.div(scores, len(forest.roots))
    return b.select(b.eq(scores, nothing), 0, scores) if nothing else scores
