"""Tree ensembles. ONNX has two ways to write them down, and both become a `Forest`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.ml.common import (
    Transform,
    as_rows,
    best_label,
    both_classes,
    either,
    expect_lengths,
    ml_operator,
    transformed,
)
from graphkiln.frontends.onnx.operators.ml.forest import EQ, LEQ, MEMBER, Aggregate, Forest, Votes, predict
from graphkiln.frontends.onnx.registry import Floats, Ints, Strings
from graphkiln.ir.module import Value
from graphkiln.ir.types import FLOAT32, FLOAT64, INT64, Array, is_float
from graphkiln.ops import Builder
from graphkiln.ops.rules import expect


def _children(false: Array, true: Array, missing_is_true: Ints | Array) -> Array:
    return np.stack(
        [false, true, np.where(missing_is_true, true, false) if len(missing_is_true) else false], 1
    )


# ---------------------------------------------------------------- branches and leaves in separate lists


@ml_operator("TreeEnsemble", since=5)
def tree_ensemble(
    b: Builder,
    x: Value,
    *,
    tree_roots: Ints,
    nodes_featureids: Ints,
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_truenodeids: Ints,
    nodes_trueleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_falseleafs: Ints,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_hitrates: Array | None = None,  # A hint for speed.
    membership_values: Array | None = None,
    leaf_targetids: Ints,
    leaf_weights: Array,
    n_targets: int = 1,
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    post_transform: Literal[0, 1, 2, 3, 4] = 0,
) -> Value:
    branches, leaves = len(nodes_featureids), len(leaf_targetids)
    modes, splits, weights = nodes_modes.ravel(), nodes_splits.ravel(), leaf_weights.ravel()
    expect(
        all(is_float(t.dtype) for t in (x, splits, weights)), "the input, splits and weights must be floats"
    )
    expect(bool(np.isin(modes, range(MEMBER + 1)).all()), "'nodes_modes' holds an unknown comparison")
    expect_lengths(leaves, leaf_weights=weights)
    expect_lengths(
        branches,
        nodes_modes=modes,
        nodes_splits=splits,
        nodes_truenodeids=nodes_truenodeids,
        nodes_trueleafs=nodes_trueleafs,
        nodes_falsenodeids=nodes_falsenodeids,
        nodes_falseleafs=nodes_falseleafs,
        nodes_missing_value_tracks_true=nodes_missing_value_tracks_true or modes,
    )

    def numbered(positions: Ints, is_leaf: Ints | bool) -> Array:
        found = np.array(positions, INT64)
        exists = (found >= 0) & (found < np.where(is_leaf, leaves, branches))
        expect(bool(exists.all()), "a tree leads to a node that does not exist")
        return np.where(is_leaf, found, found + leaves)

    false, true = numbered(nodes_falsenodeids, nodes_falseleafs), numbered(nodes_truenodeids, nodes_trueleafs)
    children = _children(false, true, nodes_missing_value_tracks_true)
    forest = Forest(numbered(tree_roots, False), leaves, np.array(nodes_featureids), modes, splits, children)
    if MEMBER in modes:
        if membership_values is None:
            raise ModelError("'membership_values' is missing")
        forest = _without_sets(forest, membership_values.ravel())
    votes = Votes(np.arange(leaves), np.array(leaf_targetids, INT64), weights)
    scores = predict(b, forest, votes, as_rows(b, x), n_targets, get_args(Aggregate)[aggregate_function])
    return transformed(b, scores, get_args(Transform)[post_transform], x.dtype)


def _without_sets(forest: Forest, members: Array) -> Forest:
    """Turn each test for membership into a binary search. In `members`, a NaN ends each set."""
    tests = np.flatnonzero(forest.modes == MEMBER)
    sets = np.split(members, np.flatnonzero(np.isnan(members)) + 1)
    expect(len(sets) >= len(tests), f"'membership_values' has too few sets for {len(tests)} nodes")
    branches = list(zip(forest.features, forest.modes, forest.splits, forest.children))

    def search(values: Array, feature: int, outside: int, inside: int, missing: int) -> tuple[Any, ...]:
        if len(values) <= 1:
            return feature, EQ, values[0] if len(values) else np.nan, (outside, inside, missing)
        lower, upper = np.array_split(values, 2)
        branches.extend([search(half, feature, outside, inside, missing) for half in (upper, lower)])
        end = forest.leaves + len(branches)
        return feature, LEQ, lower[-1], (end - 2, end - 1, missing)

    for test, values in zip(tests, sets):
        branches[test] = search(
            np.unique(values[~np.isnan(values)]), forest.features[test], *forest.children[test]
        )
    return Forest(forest.roots, forest.leaves, *map(np.array, zip(*branches)))


# ---------------------------------------------------------------- all nodes in one list

_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")


class _NodeList:
    """Nodes that are known by the id of their tree and an id of their own. A tree's first is its root."""

    def __init__(
        self,
        trees: Ints,
        ids: Ints,
        features: Ints,
        modes: Strings,
        splits: Array,
        false: Ints,
        true: Ints,
        missing_is_true: Ints,
    ) -> None:
        columns = trees, ids, features, modes, splits, false, true, missing_is_true or trees
        expect(len(set(map(len, columns))) == 1, "the attributes 'nodes_*' differ in length")
        if unknown := set(modes) - {*_MODES, "LEAF"}:
            raise ModelError(f"'nodes_modes' holds the unknown comparison {min(unknown)!r}")
        leaves = [n for n, mode in enumerate(modes) if mode == "LEAF"]
        branches = [n for n, mode in enumerate(modes) if mode != "LEAF"]
        self._numbers = {(trees[n], ids[n]): number for number, n in enumerate(leaves + branches)}
        expect(len(self._numbers) == len(trees), "two nodes of one tree have the same id")
        if_false, if_true = (self._numbered((trees[n], way[n]) for n in branches) for way in (false, true))
        self.forest = Forest(
            self._numbered((trees[n], ids[n]) for n in np.unique(trees, return_index=True)[1]),
            len(leaves),
            np.array(features)[branches],
            np.array([_MODES.index(modes[n]) for n in branches]),
            splits[branches],
            _children(if_false, if_true, np.array(missing_is_true)[branches] if missing_is_true else ()),
        )

    def votes(self, trees: Ints, ids: Ints, targets: Ints, weights: Array) -> Votes:
        expect(len(trees) == len(ids) == len(targets) == len(weights), "the lists of votes differ in length")
        nodes = self._numbered(zip(trees, ids))
        counted = nodes < self.forest.leaves  # Some converters give branches votes, which no sample gets.
        return Votes(nodes[counted], np.array(targets)[counted], weights[counted])

    def _numbered(self, nodes: Iterable[tuple[int, int]]) -> Array:
        try:
            return np.array([self._numbers[node] for node in nodes], INT64)
        except KeyError as error:
            raise ModelError("the tree {} has no node {}".format(*error.args[0])) from None


def _numbers(name: str, floats: Floats, tensor: Array | None) -> Array:
    found = (
        either(name, floats=floats, tensor=tensor) if floats or tensor is not None else np.zeros(0, FLOAT32)
    )
    expect(is_float(found.dtype), f"the {name} must be floats")
    return found


def _scores(
    b: Builder, x: Value, forest: Forest, votes: Votes, base: Array, targets: int, aggregate: Aggregate
) -> Value:
    rows = b.cast(as_rows(b, x), FLOAT64) if forest.splits.dtype == FLOAT64 else as_rows(b, x)
    scores = predict(b, forest, votes, rows, targets, aggregate)
    expect(len(base) in (0, targets), f"there are {len(base)} base values for {targets} scores")
    return b.add(scores, b.constant(base, scores.dtype)) if len(base) else scores


@ml_operator("TreeEnsembleRegressor")
def tree_ensemble_regressor(
    b: Builder,
    x: Value,
    *,
    nodes_treeids: Ints,
    nodes_nodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: Strings,
    nodes_values: Floats = (),
    nodes_values_as_tensor: Array | None = None,
    nodes_truenodeids: Ints,
    nodes_falsenodeids: Ints,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_hitrates: Floats = (),  # A hint for speed, like the next.
    nodes_hitrates_as_tensor: Array | None = None,
    target_treeids: Ints,
    target_nodeids: Ints,
    target_ids: Ints,
    target_weights: Floats = (),
    target_weights_as_tensor: Array | None = None,
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    n_targets: int = 1,
    aggregate_function: Aggregate = "SUM",
    post_transform: Transform = "NONE",
) -> Value:
    splits = _numbers("thresholds", nodes_values, nodes_values_as_tensor)
    ways = nodes_falsenodeids, nodes_truenodeids, nodes_missing_value_tracks_true
    nodes = _NodeList(nodes_treeids, nodes_nodeids, nodes_featureids, nodes_modes, splits, *ways)
    weights = _numbers("weights", target_weights, target_weights_as_tensor)
    votes = nodes.votes(target_treeids, target_nodeids, target_ids, weights)
    base = _numbers("base values", base_values, base_values_as_tensor)
    return transformed(
        b, _scores(b, x, nodes.forest, votes, base, n_targets, aggregate_function), post_transform
    )


@ml_operator("TreeEnsembleClassifier")
def tree_ensemble_classifier(
    b: Builder,
    x: Value,
    *,
    class_treeids: Ints,
    class_nodeids: Ints,
    class_ids: Ints,
    class_weights: Floats = (),
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: Ints = (),
    classlabels_strings: Strings = (),
    nodes_treeids: Ints,
    nodes_nodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: Strings,
    nodes_values: Floats = (),
    nodes_values_as_tensor: Array | None = None,
    nodes_truenodeids: Ints,
    nodes_falsenodeids: Ints,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_hitrates: Floats = (),  # A hint for speed, like the next.
    nodes_hitrates_as_tensor: Array | None = None,
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    post_transform: Transform = "NONE",
) -> tuple[Value, Value]:
    labels = either("class labels", ints=classlabels_int64s, strings=classlabels_strings)
    splits = _numbers("thresholds", nodes_values, nodes_values_as_tensor)
    ways = nodes_falsenodeids, nodes_truenodeids, nodes_missing_value_tracks_true
    nodes = _NodeList(nodes_treeids, nodes_nodeids, nodes_featureids, nodes_modes, splits, *ways)
    weights = _numbers("weights", class_weights, class_weights_as_tensor)
    votes = nodes.votes(class_treeids, class_nodeids, class_ids, weights)
    base = _numbers("base values", base_values, base_values_as_tensor)
    if len(labels) == 2 and set(class_ids) in ({0}, {1}):
        # For two classes, converters write only the score of the second, under either id.
        base = base[[class_ids[0]]] if len(base) == 2 else base
        score = _scores(b, x, nodes.forest, replace(votes, targets=0 * votes.targets), base, 1, "SUM")
        is_probability = post_transform in ("NONE", "PROBIT") and weights.min() >= 0
        scores = both_classes(b, score, whole=int(is_probability))
    else:
        scores = _scores(b, x, nodes.forest, votes, base, len(labels), "SUM")
    return best_label(b, scores, labels), transformed(b, scores, post_transform)
