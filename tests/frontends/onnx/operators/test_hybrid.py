import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support import assert_close, node_model, normal, run
from support.attention import rotary_tables
from support.contrib import assert_agrees, contrib_model

import graphkiln as gk
from graphkiln.frontends.onnx.operators.hybrid.recurrence import CHUNK


def unit_keys(*shape):
    keys = normal(*shape, seed=1)
    return keys / np.linalg.norm(keys, axis=-1, keepdims=True)


def decays(*shape):
    return -abs(normal(*shape, seed=3)) / 4


def rates(*shape):
    return 1 / (1 + np.exp(normal(*shape, seed=4)))


def attention_inputs(batch, count, heads=(2, 2, 2), decay=2, beta=2, state=True):
    """`heads` are those of the queries, the keys and the values. The others are widths."""
    return [
        normal(batch, count, heads[0] * 6),
        unit_keys(batch, count, heads[1], 6).reshape(batch, count, heads[1] * 6),
        normal(batch, count, heads[2] * 5, seed=2),
        normal(batch, heads[2], 6, 5) if state else None,
        decays(batch, count, decay) if decay else None,
        rates(batch, count, beta) if beta else None,
    ]


@pytest.mark.parametrize(
    ("rule", "heads", "form"),
    [
        ("gated_delta", (2, 2, 4), {"decay": 4, "beta": 4}),
        ("gated_delta", (4, 1, 2), {"decay": 12, "beta": 1}),
        ("delta", (2, 2, 2), {"state": False}),
        ("gated", (4, 2, 2), {"beta": 0}),
        ("linear", (1, 1, 1), {"decay": 0, "beta": 0}),
    ],
)
def test_linear_attention(target, rule, heads, form):
    sizes = (2, 2 * CHUNK + 3), (1, 1), (3, 1), (2, 2), (1, CHUNK), (2, 0), (0, 3)
    calls = [attention_inputs(*size, heads, **form) for size in sizes]
    attributes = {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule}
    assert_agrees(target, "LinearAttention", *calls, outputs=2, **attributes)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_linear_attention_with_fixed_shapes(target, count):
    attributes = {"q_num_heads": 2, "kv_num_heads": 2, "scale": 0.7, "state_window": 0, "chunk_size": 16}
    assert_agrees(
        target, "LinearAttention", attention_inputs(2, count), symbolic=False, outputs=2, **attributes
    )


def test_keys_that_repeat_and_decays_that_wipe_the_state(target):
    repeating, wiping = attention_inputs(1, 2 * CHUNK), attention_inputs(1, 2 * CHUNK)
    repeating[1][:], repeating[4][:], repeating[5][:] = repeating[1][:, :1], 0, 1
    wiping[4][0, 3], wiping[4][0, CHUNK + 2] = -np.inf, -1e8
    assert_agrees(target, "LinearAttention", repeating, wiping, outputs=2, q_num_heads=2, kv_num_heads=2)


@pytest.mark.parametrize(
    ("heads", "extra"),
    [((4, 2, 2), {"opset": 27, "outputs": 2}), ((1, 1, 2), {"opset": 29, "outputs": 3, "v_num_heads": 2})],
)
def test_the_standard_linear_attention_keeps_the_type_of_its_state(target, heads, extra):
    inputs = attention_inputs(2, 5, heads)
    inputs = [x if x.ndim == 4 else x.astype(np.float16) for x in inputs]
    attributes = {"q_num_heads": heads[0], "kv_num_heads": heads[1], **extra}
    proto, feeds = node_model("LinearAttention", *inputs, **attributes)
    for found, expected in zip(
        run(proto, feeds, target), ReferenceEvaluator(proto).run(None, feeds), strict=True
    ):
        assert_close(found, expected)


def delta_net_inputs(rows, batch, offsets=None, packed=False, by_key=False, gated=False, counts=None):
    parts = [normal(*rows, 2, 6), unit_keys(*rows, 2, 6), normal(*rows, 4, 5)]
    if packed:
        parts = [np.concatenate([part.reshape(*rows, -1) for part in parts], -1), None, None]
    return [
        *parts,
        offsets and np.int32(offsets),
        decays(*rows, 4, 6) if by_key else decays(*rows, 4),
        rates(*rows, 4),
        normal(batch, 4, 5, 6),
        normal(4) if gated else None,
        normal(24 if by_key else 4, seed=1) if gated else None,
        counts and np.int32(counts),
    ]


@pytest.mark.parametrize(
    ("form", "attributes"),
    [
        ({}, {"scale": 0.5}),
        ({"packed": True, "gated": True}, {"gate_activation": "qwen", "beta_activation": "sigmoid"}),
        ({"by_key": True, "gated": True}, {"gate_activation": "kda", "gate_lower_bound": -2.0}),
    ],
)
def test_gated_delta_net(target, form, attributes):
    calls = [delta_net_inputs(rows, rows[0], **form) for rows in ((2, CHUNK + 3), (1, 1))]
    assert_agrees(target, "GatedDeltaNet", *calls, outputs=3, qk_l2_norm=bool(form), **attributes)


def test_gated_delta_net_finds_the_batch_from_the_state(target):
    calls = [delta_net_inputs((total,), 2, counts=[2, 9]) for total in (10, 2)]
    calls = [[*call, np.int32([active])] for call in calls for active in (0, 1)]
    assert_agrees(target, "GatedDeltaNet", *calls, outputs=3, state_update_capacity=3)


def test_gated_delta_net_on_a_ragged_batch(target):
    calls = [
        delta_net_inputs((offsets[-1],), len(counts), offsets, counts=counts)
        for offsets, counts in (([0, 1, CHUNK + 4, CHUNK + 4, CHUNK + 6], [3, 2, 1, -1]), ([0, 1], [1]))
    ]
    assert_agrees(target, "GatedDeltaNet", *calls, outputs=3, state_update_capacity=3)


@pytest.mark.parametrize(
    ("taps", "attributes"), [(4, {"activation": "silu"}), (3, {"dilation": 2}), (1, {})], ids=str
)
def test_varlen_causal_conv(target, taps, attributes):
    def inputs(*offsets):
        state = normal(len(offsets) - 1, 5, (taps - 1) * attributes.get("dilation", 1))
        counts = np.arange(len(state), dtype=np.int32) + 1
        bias = normal(5) if taps > 3 else None
        return [normal(offsets[-1], 5), normal(5, 1, taps), np.int32(offsets), bias, state, counts]

    calls = inputs(0, 7, 8, 10), inputs(0, 1)
    assert_agrees(
        target, "VarlenCausalConvWithState", *calls, outputs=3, state_update_capacity=2, **attributes
    )


POSITIONS = np.random.default_rng(0).integers(0, 20, (3, 2, 5))
X, STREAMS, FLAT = normal(2, 3, 12), normal(2, 5, 3, 4), normal(2, 5, 12)
SMALL_CASES = [
    (
        "MRotaryEmbedding",
        [normal(2, 5, 48), POSITIONS, *rotary_tables(20, 8)],
        {"mrope_section": [3, 3, 2], "mrope_layout": 1, "num_heads": 2, "rotary_embedding_dim": 16},
    ),
    (
        "MRotaryEmbedding",
        [normal(2, 3, 5, 16), POSITIONS, *rotary_tables(20, 8)],
        {"mrope_section": [1, 4, 3], "interleaved": 1, "scale": 1.5},
    ),
    (
        "MRotaryEmbedding",
        [normal(2, 3, 5, 16), POSITIONS, *rotary_tables(20, 8)],
        {"mrope_section": [1, 6, 1], "mrope_layout": 1},
    ),
    ("LinearAttentionGate", [X * 20, normal(12), -abs(normal(12, seed=1)), -X], {"outputs": 2}),
    ("LinearAttentionGate", [X, normal(12), normal(12, seed=1)], {}),
    ("GatedRMSNorm", [X, normal(4), X[::-1].copy()], {}),
    ("GatedRMSNorm", [X, normal(12), -X], {"activation": "sigmoid", "epsilon": 0.1}),
    ("GatedAdd", [X, X[::-1].copy(), normal(2, 3, 1)], {}),
    ("ScaledSiLU", [X], {"alpha": 0.3}),
    ("ScaledSiLU", [X, np.array(-2, np.float32)], {"alpha": 0.3}),
    ("BranchwiseRMSNorm", [STREAMS], {"epsilon": 0.1}),
    ("BranchwiseRMSNorm", [STREAMS, normal(12)], {}),
    ("BranchwiseRMSNorm", [FLAT, normal(4)], {"num_branches": 3}),
    ("BranchwiseRMSNorm", [FLAT, normal(3, 4)], {"num_branches": 3}),
    ("HyperConnectionPreMix", [STREAMS, normal(2, 5, 3)], {"reduction_scale": 0.25}),
    ("HyperConnectionPreMix", [STREAMS, normal(2, 5, 3, 1)], {}),
    ("HyperConnectionPreMix", [FLAT, -FLAT], {"num_branches": 3}),
    ("HyperConnectionPostMix", [STREAMS, normal(2, 5, 4), normal(2, 5, 3), normal(2, 5, 3, 3)], {}),
    ("HyperConnectionPostMix", [FLAT, normal(2, 5, 4), STREAMS], {"num_branches": 3}),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("op_type", "inputs", "attributes"), SMALL_CASES)
def test_the_operators_without_state(target, op_type, inputs, attributes, dtype):
    wide = (1, 2) if op_type == "LinearAttentionGate" else ()
    inputs = [x if n in wide or x.dtype.kind != "f" else x.astype(dtype) for n, x in enumerate(inputs)]
    assert_agrees(target, op_type, inputs, **attributes)


HEADS = {"q_num_heads": 2, "kv_num_heads": 2, "outputs": 2}
CONVOLVED = [normal(4, 5), normal(5, 1, 2), np.int32([0, 1, 4]), None, normal(2, 5, 1)]


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "complaint"),
    [
        ("LinearAttention", attention_inputs(1, 2), HEADS | {"state_window": 2}, "'state_window' is 2"),
        ("LinearAttention", attention_inputs(1, 2, decay=0), HEADS, "needs 'decay'"),
        ("LinearAttention", attention_inputs(1, 2, decay=3), HEADS, "'decay' is"),
        ("LinearAttention", attention_inputs(1, 2, (2, 3, 2)), HEADS, "'key' is"),
        ("LinearAttention", attention_inputs(1, 2, (3, 2, 2)), HEADS | {"q_num_heads": 3}, "evenly"),
        ("GatedDeltaNet", delta_net_inputs((5,), 2), {}, "evenly"),
        ("GatedDeltaNet", delta_net_inputs((5,), 2, [0, 9, 5]), {}, "must rise"),
        ("GatedDeltaNet", delta_net_inputs((1, 2), 1, gated=True), {}, "'gate_activation'"),
        ("GatedDeltaNet", delta_net_inputs((1, 2), 1), {"update_rule": "delta"}, "takes no 'decay'"),
        ("VarlenCausalConvWithState", CONVOLVED, {"dilation": 2}, "'initial_state' must"),
        ("VarlenCausalConvWithState", CONVOLVED, {"state_update_capacity": 2}, "'capture_count'"),
        ("VarlenCausalConvWithState", [*CONVOLVED, None, normal(4, 2, 5)], {}, "not supported"),
        ("GatedAdd", [X, X, X, normal(12, 1)], {}, "not supported"),
        ("GatedRMSNorm", [X, normal(5), X], {}, "cannot be split"),
        ("HyperConnectionPreMix", [STREAMS, FLAT], {}, "must end in"),
        ("MRotaryEmbedding", SMALL_CASES[1][1], {"mrope_section": [3, 3, 3]}, "'mrope_section' is"),
        (
            "MRotaryEmbedding",
            [normal(2, 3, 5, 16), POSITIONS + 20, *rotary_tables(20, 8)],
            {"mrope_section": [3, 3, 2]},
            "out of",
        ),
    ],
)
def test_refusals(op_type, inputs, attributes, complaint):
    with pytest.raises(gk.Error, match=complaint):
        run(*contrib_model(op_type, *inputs, **attributes), "ref")


@pytest.mark.parametrize("offsets", [[0, 9, 4], [0, 2, 5], [-1, 2, 4]], ids=str)
def test_offsets_are_checked_before_they_are_used(target, offsets):
    inputs = [*CONVOLVED[:2], np.int32(offsets), *CONVOLVED[3:]]
    with pytest.raises(gk.InputError, match="must rise"):
        run(*contrib_model("VarlenCausalConvWithState", *inputs), target)
