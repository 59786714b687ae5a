import numpy as np
import pytest
from support import normal, run
from support.contrib import assert_agrees, contrib_model, integers

import graphkiln as gk


@pytest.mark.parametrize("size", [1, 3])
def test_repeat_block(target, size):
    shapes = (3, 20), (1, 3), (2, 2), (2, 0), (0, 4)
    calls = [[integers(3, *shape, dtype=np.int64), normal(shape[0], 5)] for shape in shapes]
    assert_agrees(target, "NGramRepeatBlock", *calls, ngram_size=size)


@pytest.mark.parametrize("token", [-1, 5])
def test_a_blocked_token_must_be_in_the_vocabulary(token):
    with pytest.raises(gk.Error, match="out of range"):
        run(*contrib_model("NGramRepeatBlock", np.array([[token]]), normal(1, 5), ngram_size=1), "ref")


@pytest.mark.parametrize("predicts", [False, True])
def test_bifurcation(target, predicts):
    rng, calls = np.random.default_rng(0), []
    for _ in range(60):
        source = rng.integers(0, 3, rng.integers(9))
        start = rng.integers(len(source) + 1)
        predicted = np.append(source[start:], 1)
        predicted[rng.random(len(predicted)) < 0.2] = 2
        calls.append(
            [source, rng.integers(0, 3, rng.integers(5)), np.array(start), predicted if predicts else None]
        )
    assert_agrees(target, "BifurcationDetector", *calls, outputs=2, min_ngram_size=1 + predicts)


def test_predictions_must_cover_the_rest_of_the_source():
    tokens = np.arange(4)
    with pytest.raises(gk.Error, match="one token more"):
        run(*contrib_model("BifurcationDetector", tokens, tokens, np.array(0), tokens, outputs=2), "ref")
