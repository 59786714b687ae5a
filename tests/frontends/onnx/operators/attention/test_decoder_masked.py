import numpy as np
import pytest
from onnx import TensorProto
from support import assert_close, normal, onnxruntime_outputs, run
from support.contrib import assert_agrees, contrib_model, integers

import graphkiln as gk

NAME = "DecoderMaskedMultiHeadAttention"
SHARED = {"num_heads": 2, "past_present_share_buffer": 1}


def step(earlier, beams):
    rows = 2 * (beams or 1)
    new = [normal(rows, 1, 8, seed=seed) for seed in range(3)]
    mask = integers(2, rows, earlier + 1) | (np.arange(earlier + 1) == earlier)
    caches = [normal(rows, 2, 7, 4, seed=seed) for seed in range(2)]
    indirection = (np.int32([beams]), integers(beams, 2, beams, 7)) if beams else (None, None)
    return [*new, mask, normal(1, 2, 1, earlier + 1), *caches, np.int32([earlier]), *indirection, normal(24)]


@pytest.mark.parametrize(("earlier", "beams"), [(4, None), (4, 3), (0, 2)])
def test_self_attention(target, earlier, beams):
    model, feeds = contrib_model(NAME, *step(earlier, beams), outputs=4, output_qk=1, scale=0.3, **SHARED)
    model.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT
    for actual, expected in zip(run(model, feeds, target), onnxruntime_outputs(model, feeds), strict=True):
        assert_close(actual, expected)


def test_cross_attention(target):
    inputs = [normal(2, 1, 8), normal(2, 2, 5, 4), normal(2, 2, 5, 4, seed=1), integers(2, 2, 5)]
    assert_agrees(target, NAME, [*inputs, *[None] * 6, normal(24)], symbolic=False, num_heads=2)


def test_a_packed_query_holds_the_key_and_the_value():
    inputs = step(3, None)
    packed = contrib_model(NAME, np.concatenate(inputs[:3], 2), None, None, *inputs[3:], outputs=3, **SHARED)
    expected = onnxruntime_outputs(*contrib_model(NAME, *inputs, outputs=3, **SHARED))
    assert_close(run(*packed, "ref")[0], expected[0])


def test_the_indirection_must_name_a_beam():
    model, feeds = contrib_model(NAME, *step(4, 2), outputs=3, **SHARED)
    with pytest.raises(gk.Error, match="names no beam"):
        run(model, feeds | {"x9": feeds["x9"] + 1}, "ref")
