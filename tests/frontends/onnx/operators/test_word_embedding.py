import numpy as np
import pytest
from support import Const, normal, run
from support.contrib import assert_agrees, contrib_model

import graphkiln as gk

WEIGHTS = Const(normal(4, 1, 3, 2)), Const(normal(4)), Const(normal(6, 2))


def test_words_shorter_and_longer_than_the_window(target):
    words = np.int32([[1, 2, 3, 4, 5], [5, 0, 0, 0, 0], [2, 2, 1, 4, 0], [3, 0, 1, 1, 2]])
    calls = [[x, *WEIGHTS] for x in (words, words[:2, :3], words[:0])]
    assert_agrees(target, "WordConvEmbedding", *calls, conv_window_size=3)


def test_an_empty_word_gets_zeros():
    (result,) = run(*contrib_model("WordConvEmbedding", np.int32([[0, 0, 0], [1, 0, 0]]), *WEIGHTS), "ref")
    assert not result[0].any() and result[1].all()


@pytest.mark.parametrize(("word", "complaint"), [([1, 2], "does not fit"), ([1, 6, 1], "out of range")])
def test_bad_words_are_refused(word, complaint):
    with pytest.raises(gk.Error, match=complaint):
        run(*contrib_model("WordConvEmbedding", np.int32([word]), *WEIGHTS), "ref")
