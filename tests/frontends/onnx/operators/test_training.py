import numpy as np
import pytest
from support import assert_close, node_model, normal, onnxruntime_outputs, run_node

import graphkiln as gk


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_cross_entropy_of_any_shape(target, reduction):
    attributes = {"reduction": reduction, "ignore_index": -1, "outputs": 2, "symbolic": True}
    model, _ = node_model("SoftmaxCrossEntropyLoss", normal(1, 1, 1), [[0]], normal(1), **attributes)
    compiled = gk.compile(model, target=target)
    for batch, classes, length in ((3, 5, 4), (1, 37, 19)):
        labels = np.random.default_rng(0).integers(-1, classes, (batch, length))
        feeds = {"x0": 30 * normal(batch, classes, length), "x1": labels, "x2": abs(normal(classes))}
        for actual, expected in zip(compiled.run(feeds).values(), onnxruntime_outputs(model, feeds)):
            assert_close(actual, expected)


def test_an_ignored_target_adds_nothing_even_if_its_score_is_infinite():
    scores = np.float32([[-np.inf, 0], [-2, -1]])
    assert run_node("ref", "NegativeLogLikelihoodLoss", scores, [7, 0], ignore_index=7) == 2


@pytest.mark.parametrize("label", [-1, 3])
def test_a_target_that_is_no_class_is_refused(target, label):
    with pytest.raises(gk.InputError, match="NegativeLogLikelihoodLoss 'node'"):
        run_node(target, "NegativeLogLikelihoodLoss", normal(2, 3), [0, label])
