import numpy as np
import pytest
from support import normal, run
from support.contrib import assert_agrees, contrib_model

import graphkiln as gk

HIDDEN, DEPTH = 5, 6


def inputs(count, is_full, memory_lengths=(1, 4)):
    found = 2 if is_full else DEPTH
    cell = normal(4, 2, 3), normal(count, 4 * HIDDEN, 3 + found) / 2, normal(count, 4 * HIDDEN, HIDDEN) / 2
    states = normal(count, 2, HIDDEN), normal(count, 2, HIDDEN, seed=1)
    optional = normal(count, 8 * HIDDEN), np.int32([4, 2]), *states, normal(count, 3 * HIDDEN)
    attention = normal(count, HIDDEN, 3), normal(count, DEPTH, 3), normal(count, 3), normal(2, 4, DEPTH)
    if not is_full:
        return [*cell, *[None] * 5, *attention]
    return [*cell, *optional, *attention, np.int32(memory_lengths), normal(count, HIDDEN + DEPTH, found)]


@pytest.mark.parametrize(("direction", "is_full"), [("forward", False), ("bidirectional", True)])
def test_agrees_with_onnx_runtime(target, direction, is_full):
    given = inputs(1 + (direction == "bidirectional"), is_full)
    assert_agrees(
        target, "AttnLSTM", given, symbolic=False, outputs=3, direction=direction, hidden_size=HIDDEN
    )


@pytest.mark.parametrize("length", [0, 5])
def test_the_lengths_must_lie_within_the_memory(length):
    with pytest.raises(gk.Error, match="'memory_seq_lens' must lie"):
        run(*contrib_model("AttnLSTM", *inputs(1, True, (length, 1))), "ref")
