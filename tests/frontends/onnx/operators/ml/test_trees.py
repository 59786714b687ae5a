"""Random forests of every kind of branch, against a walk through one tree at a time."""

import operator

import numpy as np
import pytest
from onnx import helper
from onnx.numpy_helper import from_array
from support import assert_close, node_model, run, run_node

import graphkiln as gk

COMPARISONS = [operator.le, operator.lt, operator.ge, operator.gt, operator.eq, operator.ne]
NAMES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
MEMBER = 6
VALUES = np.array([-np.inf, -2, -1, 0, 1, 2, 3, 4, np.inf])
X = np.random.default_rng(0).choice([*VALUES, np.nan, 0.5], (70, 3))
TARGETS = 3


def random_tree(rng, depth, modes):
    """A leaf is (target, weight). A branch is a dict."""
    if depth == 0:
        return int(rng.integers(TARGETS)), float(rng.integers(-9, 9))
    false, true = (random_tree(rng, int(d), modes) for d in rng.permutation([depth - 1, rng.integers(depth)]))
    return {
        "feature": int(rng.integers(3)),
        "mode": int(rng.integers(modes)),
        "split": float(rng.choice(VALUES)),
        "members": rng.choice(VALUES, rng.integers(7)).tolist(),
        "missing": int(rng.integers(2)),
        "ways": (false, true),
    }


def naive(trees, aggregate):
    found = np.zeros((len(X), TARGETS))
    for row, scores in zip(X, found):
        votes = []
        for node in trees:
            while isinstance(node, dict):
                x, mode = row[node["feature"]], node["mode"]
                holds = x in node["members"] if mode == MEMBER else COMPARISONS[mode](x, node["split"])
                node = node["ways"][node["missing"] if np.isnan(x) else int(holds)]
            votes.append(node)
        for target in {target for target, _ in votes}:
            weights = [weight for voted, weight in votes if voted == target]
            scores[target] = [sum(weights) / len(trees), sum(weights), min(weights), max(weights)][aggregate]
    return found


def flat(node):
    return [node, *(n for way in node["ways"] for n in flat(way))] if isinstance(node, dict) else [node]


def as_separate_lists(trees, dtype):
    nodes = [node for tree in trees for node in flat(tree)]
    branches, leaves = ([n for n in nodes if isinstance(n, kind)] for kind in (dict, tuple))
    position = {id(node): n for group in (branches, leaves) for n, node in enumerate(group)}
    members = [x for node in branches if node["mode"] == MEMBER for x in (*node["members"], np.nan)]
    attributes = {
        "tree_roots": [position[id(tree)] for tree in trees],
        "nodes_featureids": [node["feature"] for node in branches],
        "nodes_modes": from_array(np.uint8([node["mode"] for node in branches])),
        "nodes_splits": from_array(np.array([node["split"] for node in branches], dtype)),
        "nodes_missing_value_tracks_true": [node["missing"] for node in branches],
        "membership_values": from_array(np.array(members, dtype)),
        "leaf_targetids": [target for target, _ in leaves],
        "leaf_weights": from_array(np.array([weight for _, weight in leaves], dtype)),
    }
    for way, name in enumerate(["false", "true"]):
        attributes[f"nodes_{name}nodeids"] = [position[id(node["ways"][way])] for node in branches]
        attributes[f"nodes_{name}leafs"] = [int(isinstance(node["ways"][way], tuple)) for node in branches]
    return attributes


def as_one_list(trees):
    nodes, votes = [], []
    for number, tree in enumerate(trees):
        ids = {id(node): 10 * n for n, node in enumerate(flat(tree))}
        for node in flat(tree):
            if isinstance(node, tuple):
                nodes.append((number, ids[id(node)], 0, "LEAF", 0.0, 0, 0, 0))
                votes.append((number, ids[id(node)], *node))
            else:
                test = node["feature"], NAMES[node["mode"]], node["split"], node["missing"]
                nodes.append((number, ids[id(node)], *test, *(ids[id(way)] for way in node["ways"])))
    names = "treeids nodeids featureids modes values missing_value_tracks_true falsenodeids truenodeids"
    attributes = {f"nodes_{name}": column for name, column in zip(names.split(), zip(*nodes))}
    return attributes | dict(
        zip(["target_treeids", "target_nodeids", "target_ids", "target_weights"], zip(*votes))
    )


@pytest.mark.parametrize(
    ("aggregate", "dtype"), [(0, "float64"), (1, "float16"), (2, "float32"), (3, "float32")]
)
def test_tree_ensemble(target, aggregate, dtype):
    rng = np.random.default_rng(aggregate)
    trees = [random_tree(rng, depth, MEMBER + 1) for depth in (1, 3, 4, 7)]
    attributes = as_separate_lists(trees, dtype) | {"n_targets": TARGETS, "aggregate_function": aggregate}
    proto, feeds = node_model(
        "TreeEnsemble", X.astype(dtype), domain="ai.onnx.ml", symbolic=True, **attributes
    )
    proto.opset_import[-1].CopyFrom(helper.make_opsetid("ai.onnx.ml", 5))
    model = gk.compile(proto, target=target)
    assert_close(model.run(feeds)["y0"], naive(trees, aggregate).astype(dtype))
    assert model.run({"x0": feeds["x0"][:0]})["y0"].shape == (0, TARGETS)
    assert target == "ref" or model.stats.host_steps == 0


def regress(target, x, **attributes):
    return run_node(target, "TreeEnsembleRegressor", x, domain="ai.onnx.ml", **attributes)


@pytest.mark.parametrize("depths", [(0, 0), (0, 2, 9)])
def test_regressor(target, depths):
    rng = np.random.default_rng(7)
    trees = [random_tree(rng, depth, MEMBER) for depth in depths]
    found = regress(
        target, np.float32(X), **as_one_list(trees), n_targets=TARGETS, base_values=[1.0, 2.0, 3.0]
    )
    assert_close(found, np.float32(naive(trees, 1) + np.array([1, 2, 3])))


def voting_for(voted, node):
    if isinstance(node, tuple):
        return voted, node[1]
    return node | {"ways": tuple(voting_for(voted, way) for way in node["ways"])}


@pytest.mark.parametrize("aggregate", range(4))
@pytest.mark.parametrize("owners", [[0, 1, 2, 0, 1, 2], [2, 0, 0, 2, 1], [2, 0], [1, 1, 1]])
def test_boosted_trees_that_each_vote_for_one_target(target, aggregate, owners):
    rng = np.random.default_rng(aggregate)
    trees = [voting_for(owner, random_tree(rng, depth, MEMBER)) for depth, owner in enumerate(owners)]
    name = ["AVERAGE", "SUM", "MIN", "MAX"][aggregate]
    found = regress(target, np.float32(X), **as_one_list(trees), n_targets=TARGETS, aggregate_function=name)
    assert_close(found, np.float32(naive(trees, aggregate)))


STUMP = {"feature": 0, "mode": 0, "split": 1.0, "missing": 0, "ways": ((0, 0.75), (0, 0.25))}


def test_thresholds_in_double_precision_are_not_rounded(target):
    attributes = as_one_list([STUMP]) | {"nodes_values": None}
    attributes["nodes_values_as_tensor"] = from_array(np.array([1 - 1e-12, 0, 0]))
    assert regress(target, np.float32([[1], [0]]), **attributes).tolist() == [[0.75], [0.25]]


@pytest.mark.parametrize(
    ("change", "scores"),
    [
        ({}, [[0.75, 0.25], [0.25, 0.75]]),
        ({"class_ids": [1, 1]}, [[0.75, 0.25], [0.25, 0.75]]),
        ({"class_weights": [2.0, -1.0], "base_values": [0.5]}, [[0.5, -0.5], [-2.5, 2.5]]),
        ({"class_ids": [1, 0]}, [[0.25, 0], [0, 0.75]]),
    ],
)
def test_two_classes_may_share_one_score(target, change, scores):
    attributes = {name.replace("target_", "class_"): value for name, value in as_one_list([STUMP]).items()}
    attributes |= {"classlabels_int64s": [5, 9], "domain": "ai.onnx.ml", "outputs": 2, **change}
    labels, found = run_node(target, "TreeEnsembleClassifier", np.int64([[0], [2]]), **attributes)
    assert (labels.tolist(), found.tolist()) == ([5, 9], scores)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "form a cycle"),
        ({"nodes_truenodeids": [77, 0, 0]}, "the tree 0 has no node 77"),
        ({"nodes_nodeids": [0, 10, 10]}, "the same id"),
        ({"nodes_featureids": [4, 0, 0]}, r"read feature 4, but the input is float32\[1, 2\]"),
        ({"nodes_featureids": [-1, 0, 0]}, "negative"),
        ({"nodes_modes": ["BRANCH_MAYBE", "LEAF", "LEAF"]}, "BRANCH_MAYBE"),
        ({"nodes_values": [1.0]}, "differ in length"),
        ({"target_ids": [0, 1]}, "none of the 1 targets"),
        ({"base_values": [1.0, 2.0]}, "2 base values for 1 scores"),
    ],
)
def test_a_damaged_tree_is_refused(change, message):
    attributes = as_one_list([STUMP]) | change
    with pytest.raises(gk.ModelError, match=message):
        run(
            *node_model("TreeEnsembleRegressor", np.float32([[0, 0]]), domain="ai.onnx.ml", **attributes),
            "ref",
        )
