"""Models whose loops end when their data says so, with feeds for them."""

import numpy as np

from support import node_model, parse

SUPPRESSION = parse("""(
    float[b, n, 4] boxes, float[b, c, n] scores, int64 most, float overlap, float lowest
) => (y) {
    y = NonMaxSuppression(boxes, scores, most, overlap, lowest)
}""")


def detections(images, classes, count, most):
    """Small boxes, of which some are empty or NaN, and scores with many ties."""
    random = np.random.default_rng(count)
    corners = random.random((images, count, 2), np.float32)
    boxes = np.concatenate(
        [corners, corners + random.choice([0, 0.1, 0.2, 0.3], corners.shape)], 2, dtype="f"
    )
    boxes[:, 5::11, 1] = np.nan
    scores = random.choice(np.float32([np.nan, -0.0, *np.arange(10) / 10]), (images, classes, count))
    limits = {"most": np.array(most), "overlap": np.array(0.2, "f"), "lowest": np.array(-1, "f")}
    return {"boxes": boxes, "scores": scores, **limits}


def forest(trees, modes, dtype=np.float32):
    """Lopsided trees of many depths, over five features. Each leaf has a weight of its own."""
    random, nodes, votes = np.random.default_rng(trees), [], []
    for tree in range(trees):
        leaves, count = [0], 1
        for _ in range(random.integers(1 if tree == 0 else 0, 30)):
            node = leaves.pop(random.choice([-1, 0]))
            test = random.integers(5), random.choice(modes), random.integers(-2, 3) / 2, random.integers(2)
            nodes.append((tree, node, *(x.item() for x in test), count, count + 1))
            leaves, count = [*leaves, count, count + 1], count + 2
        nodes += [(tree, leaf, 0, "LEAF", 0.0, 0, 0, 0) for leaf in leaves]
        votes += [(tree, leaf, tree, float(leaf)) for leaf in leaves]
    names = "treeids nodeids featureids modes values missing_value_tracks_true falsenodeids truenodeids"
    attributes = {f"nodes_{name}": column for name, column in zip(names.split(), zip(*nodes))}
    attributes |= zip(["target_treeids", "target_nodeids", "target_ids", "target_weights"], zip(*votes))
    x = samples(2, dtype)["x0"]
    return node_model(
        "TreeEnsembleRegressor", x, domain="ai.onnx.ml", symbolic=True, n_targets=trees, **attributes
    )[0]


def samples(count, dtype=np.float32):
    choices = np.array([np.nan, -np.inf, np.inf, *np.arange(-4, 5) / 4], dtype)
    return {"x0": np.random.default_rng(count).choice(choices, (count, 5))}
