import numpy as np
import pytest
from support import Const, normal, run
from support.contrib import assert_agrees, contrib_model, integers

import graphkiln as gk

HASHING = {"max_ngram_size": 4, "n_head_per_ngram": 2, "pad_id": 7}


@pytest.mark.parametrize(("dtype", "outputs"), [(np.float32, 2), (np.float16, 1)])
def test_gate(target, dtype, outputs):
    def inputs(tokens, gain):
        given = [normal(2, tokens, 3, 8), normal(2, tokens, 3, 8, seed=1) * gain, normal(2, tokens, 8)]
        return [x.astype(dtype) for x in (*given, *(normal(3, 8, seed=seed) for seed in range(3)))]

    assert_agrees(
        target, "EngramGate", inputs(5, 1), inputs(1, 0), inputs(0, 1), outputs=outputs, epsilon=0.01
    )


def tables(dtype):
    return integers(np.iinfo(dtype).max, 5, dtype=dtype), integers(999, 6, low=1, dtype=dtype)


def extras(batch, dtype):
    return integers(4, batch, 3, dtype=dtype), integers(99, 6, dtype=dtype), np.array(2, dtype)


@pytest.mark.parametrize(
    ("dtype", "has_extras", "resets"), [(np.int64, 0, 1), (np.int32, 1, 1), (np.int64, 1, 0)]
)
def test_hashes(target, dtype, has_extras, resets):
    def inputs(*shape):
        optional = (*extras(shape[0], dtype), integers(2, *shape, seed=1)) if has_extras else ()
        return [integers(4, *shape, dtype=dtype), *tables(dtype), *optional]

    calls = inputs(3, 20), inputs(2, 1), inputs(2, 0)
    assert_agrees(target, "NGramHashMapping", *calls, outputs=2, reset_on_eos=resets, **HASHING)


@pytest.mark.parametrize("has_past", [False, True])
def test_hashes_of_packed_requests(target, has_past):
    def inputs(*lengths):
        count, bounds = len(lengths), np.cumsum([0, *lengths], dtype=np.int32)
        past, offsets, end = extras(count, np.int64)
        earlier = (past, integers(5, count, 3, low=3)) if has_past else (None, None)
        ids, segments = integers(4, bounds[-1], dtype=np.int64), integers(5, bounds[-1], low=3, seed=1)
        counts = integers(5, count, low=-1)
        return [ids, *tables(np.int64), bounds, earlier[0], offsets, end, segments, earlier[1], counts]

    attributes = HASHING | {"reset_on_eos": 1, "state_update_capacity": 3}
    assert_agrees(target, "VarlenNGramHashMapping", inputs(9, 1, 2, 5), inputs(1), outputs=4, **attributes)


@pytest.mark.parametrize(
    ("bounds", "sizes", "complaint"),
    [
        ([0, 2, 2, 4], 5, "must rise"),
        ([0, 5], 5, "must rise"),
        ([1, 4], 5, "must rise"),
        ([0, 4], 0, "positive"),
    ],
)
def test_bad_requests_and_sizes_are_refused(bounds, sizes, complaint):
    inputs = integers(4, 4), Const([3] * 4, np.int32), np.full(6, sizes, np.int32), np.int32(bounds)
    with pytest.raises(gk.Error, match=complaint):
        run(*contrib_model("VarlenNGramHashMapping", *inputs, **HASHING), "ref")
