import numpy as np
import pytest
from support import assert_close, node_model, normal, onnxruntime_outputs, run, run_node

import graphkiln as gk

X, SKIP = normal(2, 2, 3, 20)
GAMMA, BETA, BIAS = normal(3, 20)


def agrees(target, op_type, *inputs, compared=None, domain="com.microsoft", **keywords):
    model, feeds = node_model(op_type, *inputs, domain=domain, **keywords)
    actual, expected = run(model, feeds, target), onnxruntime_outputs(model, feeds)
    for position in compared or range(len(expected)):
        assert_close(actual[position], expected[position])


@pytest.mark.parametrize(("scale", "axis"), [(GAMMA, -1), (X[0], 1)])
def test_simplified_layer_normalization(target, scale, axis):
    agrees(target, "SimplifiedLayerNormalization", X, scale, domain="", outputs=2, axis=axis, epsilon=0.1)


@pytest.mark.parametrize("skip", [SKIP, SKIP[:1], SKIP[0]])
def test_skip_normalizations(target, skip):
    agrees(target, "SkipLayerNormalization", X, skip, GAMMA, BETA, BIAS, outputs=4, compared=(0, 3))
    agrees(target, "SkipSimplifiedLayerNormalization", X, skip, GAMMA, BIAS, outputs=4, compared=(0, 3))


def test_the_statistics_of_a_skip_normalization(target):
    inputs = X, SKIP, GAMMA
    _, mean, factor = run_node(target, "SkipLayerNormalization", *inputs, domain="com.microsoft", outputs=3)
    assert_close(mean, (X + SKIP).mean(2, keepdims=True))
    assert_close(factor, 1 / (X + SKIP).std(2, keepdims=True))


def test_squares_that_overflow_half_precision(target):
    x, ones = np.full((1, 1, 8), 300, np.float16), np.ones(8, np.float16)
    actual = run_node(target, "SkipSimplifiedLayerNormalization", x, x, ones, domain="com.microsoft")
    assert_close(actual, ones.reshape(x.shape))


def test_embed_layer_normalization(target):
    ids, segments, mask, positions = np.array(
        [[[3, 0, 6], [1, 1, 5]], [[0, 1, 1], [0, 0, 1]], [[1, 1, 0], [1, 1, 1]], [[4, 2, 0], [1, 1, 3]]],
        np.int32,
    )
    words, places, kinds = normal(7, 20), normal(5, 20), normal(2, 20)
    op_type = "EmbedLayerNormalization"
    agrees(target, op_type, ids, segments, words, places, kinds, GAMMA, BETA, mask, positions, outputs=3)
    agrees(target, op_type, ids, None, words, places, None, GAMMA, BETA, outputs=2)
    with pytest.raises(gk.InputError, match="out of range"):
        agrees(target, op_type, -ids, None, words, places, None, GAMMA, BETA, outputs=2)


def test_group_norms(target):
    x, skip = normal(2, 3, 4, 20), normal(2, 20)

    def expected(x):
        groups = x.reshape(2, 12, 5, 4)
        centered = groups - groups.mean((1, 3), keepdims=True)
        return (centered / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)).reshape(x.shape) * GAMMA + BETA

    def norm(op_type, x, *extras, **keywords):
        return run_node(
            target, op_type, x, GAMMA, BETA, *extras, domain="com.microsoft", groups=5, **keywords
        )

    assert_close(norm("GroupNorm", x, activation=1), expected(x) / (1 + np.exp(-expected(x))))
    first = norm("GroupNorm", np.moveaxis(x, 3, 1), activation=0, channels_last=0)
    assert_close(first, np.moveaxis(expected(x), 3, 1))
    y, total = norm("SkipGroupNorm", x, skip, BIAS, activation=0, outputs=2)
    assert_close(total, x + skip[:, None, None] + BIAS)
    assert_close(y, expected(total))
