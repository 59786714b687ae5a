"""These operators have no meaning but the one that ONNX Runtime gives them."""

import numpy as np
import pytest
from support import assert_close, node_model, normal, onnxruntime_outputs, parse, run, run_node
from support.attention import attend, merge, rotate, split

import graphkiln as gk


def ints(values):
    return np.array(values, np.int32)


def agrees(target, op_type, *inputs, **keywords):
    model, feeds = node_model(op_type, *inputs, domain="com.microsoft", num_heads=2, **keywords)
    for actual, expected in zip(run(model, feeds, target), onnxruntime_outputs(model, feeds), strict=True):
        assert_close(actual, expected)


QUERY, (KEY, VALUE), BIAS = normal(2, 3, 16), normal(2, 2, 5, 16), normal(48)
PAST = normal(2, 2, 2, 4, 8)
MASKS = {
    "lengths": ints([5, 2]),
    "keys": ints([[1, 1, 0, 1, 0], [0, 1, 1, 1, 1]]),
    "pairs": ints(normal(2, 3, 5) > -1),
}


@pytest.mark.parametrize("mask", MASKS)
def test_cross_attention(target, mask):
    agrees(target, "MultiHeadAttention", QUERY, KEY, VALUE, BIAS, MASKS[mask], normal(1, 2, 3, 5), scale=0.2)


def test_a_mild_filter_leaves_padding_some_weight(target):
    agrees(target, "MultiHeadAttention", QUERY, KEY, VALUE, None, MASKS["lengths"], mask_filter_value=-1.0)


def test_keys_that_are_heads_already(target):
    agrees(target, "MultiHeadAttention", QUERY, split(KEY, 2).copy(), split(VALUE, 2).copy(), BIAS)


def test_causal_attention_on_a_past(target):
    new = KEY[:, :3], VALUE[:, :3]
    agrees(target, "MultiHeadAttention", QUERY, *new, BIAS, None, None, *PAST, outputs=3, unidirectional=1)


@pytest.mark.parametrize("past", [(), PAST], ids=["no past", "past"])
def test_causal_attention_with_unequal_lengths_and_padding(target, past):
    def case(queries, keys):
        mask = ints(normal(2, keys + 4 * bool(len(past))) > -1)
        mask[:, 0] = 1
        inputs = normal(2, queries, 16), *normal(2, 2, keys, 16), None, mask, None, *past
        attributes = {"domain": "com.microsoft", "num_heads": 2, "unidirectional": 1}
        return node_model("MultiHeadAttention", *inputs, outputs=3, symbolic=True, **attributes)

    model = gk.compile(case(1, 1)[0], target=target)
    for lengths in (3, 5), (5, 3), (1, 5), (4, 4):
        proto, feeds = case(*lengths)
        assert_close(model.run(feeds)["y0"], onnxruntime_outputs(proto, feeds)[0])


def test_packed_layouts(target):
    packed = normal(2, 5, 2, 3, 8)
    queries, keys, values = packed.transpose(3, 0, 2, 1, 4)
    expected = merge(attend(queries, keys, values)[0]).astype(np.float32)
    for inputs in [packed], [merge(queries), packed[:, :, :, 1:]]:
        assert_close(
            run_node(target, "MultiHeadAttention", *inputs, domain="com.microsoft", num_heads=2), expected
        )


def test_any_length_with_a_shared_buffer(target):
    graph = """(float[B,T,16] q, float[B,T,16] k, float[B,T,16] v, float[B,2,C,8] pk, float[B,2,C,8] pv,
        int32 n) => (y, keys, values) { y, keys, values = com.microsoft.MultiHeadAttention<num_heads = 2,
        unidirectional = 1>(q, k, v, "", "", "", pk, pv, n) }"""
    model = gk.compile(parse(graph), target=target)
    for batch, tokens, filled, capacity in (1, 4, 0, 4), (2, 1, 70, 80), (3, 5, 2, 9):
        new, past = normal(3, batch, tokens, 16), normal(2, batch, 2, capacity, 8)
        feeds = dict(zip(("q", "k", "v", "pk", "pv", "n"), (*new, *past, filled)))
        present = past.copy()
        present[:, :, :, filled : filled + tokens] = [split(x, 2) for x in new[1:]]
        y, _ = attend(split(new[0], 2), *present, lambda n, i, j, filled=filled: j <= filled + i)
        for actual, expected in zip(model.run(feeds).values(), (merge(y).astype(np.float32), *present)):
            assert_close(actual, expected)
    assert model.stats.compilations == 1
    with pytest.raises(gk.InputError, match="do not fit in a cache"):
        model.run(feeds | {"n": 5})


WEIGHTS = normal(16, 48) / 4


@pytest.mark.parametrize("mask", [None, MASKS["lengths"], ints([5, 4, 1, 2]), MASKS["keys"], ints([5, 0])])
def test_projected_attention(target, mask):
    model, feeds = node_model("Attention", KEY, WEIGHTS, BIAS, mask, domain="com.microsoft", num_heads=2)
    # Where all is padding, ONNX Runtime rounds each score to the thousandths that -10000 leaves.
    atol = 2e-3 if mask is not None and mask.ndim == 1 and 0 in mask else None
    assert_close(run(model, feeds, target)[0], onnxruntime_outputs(model, feeds)[0], atol=atol)


def test_projected_attention_with_wider_values(target):
    agrees(
        target, "Attention", KEY, WEIGHTS, BIAS, None, None, normal(2, 2, 5, 5), qkv_hidden_sizes=[12, 12, 24]
    )


def test_projected_attention_on_a_past(target):
    mask = ints([[1] * 7, [0, 0, 1, 1, 1, 1, 1]])
    agrees(target, "Attention", QUERY, WEIGHTS, BIAS, mask, PAST, outputs=2, unidirectional=1)


def test_no_more_than_a_head_can_be_rotated():
    rotary = {"do_rotary": 1, "rotary_embedding_dim": 2**62}
    with pytest.raises(gk.ModelError, match="a head of 8 cannot rotate"):
        run_node("ref", "Attention", KEY, WEIGHTS, domain="com.microsoft", num_heads=2, **rotary)


def test_projected_attention_with_rotary_embedding(target):
    queries, keys, values = (split(x, 2) for x in np.split(KEY @ WEIGHTS, 3, 2))
    angles = np.arange(5)[:, None] * 10000 ** -(np.arange(4) / 4)
    turn = np.cos(angles), np.sin(angles), np.tile(np.arange(5), (2, 1))
    expected = merge(attend(rotate(queries, *turn), rotate(keys, *turn), values)[0]).astype(np.float32)
    actual = run_node(target, "Attention", KEY, WEIGHTS, domain="com.microsoft", num_heads=2, do_rotary=1)
    assert_close(actual, expected)
