import ml_dtypes
import numpy as np
import pytest
from support import Const, assert_close, assert_native, node_model, normal, onnxruntime_outputs, run

import graphkiln as gk

E, H, INNER = 6, 64, 96
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}


def layer(op_type, weights, *, x=None, logits=None, given=Const, tokens="T", **attributes):
    """The first axis of the input is symbolic, unless `tokens` is a number."""
    x = normal(5, H) if x is None else x
    logits = normal(x.size // x.shape[-1], len(weights[0]), dtype=x.dtype) if logits is None else logits
    rest = [None if each is None else given(each) for each in weights]
    model, feeds = node_model(op_type, x, logits, *rest, domain="com.microsoft", **attributes)
    if tokens == "T":
        for value, name in zip(model.graph.input, ["T" if x.ndim == 2 else "B", "T"]):
            value.type.tensor_type.shape.dim[0].dim_param = name
    return model, feeds


def floats(fused=1, count=E, inner=INNER, bias=True):
    first, last = normal(count, fused * inner, H) / 8, normal(count, H, inner, seed=1) / 8
    return [first, normal(*first.shape[:2]) if bias else None, last, normal(count, H) if bias else None]


def packed(codes, bits):
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % (8 // bits))])
    return sum(codes[..., n :: 8 // bits] << (n * bits) for n in range(8 // bits)).astype(np.uint8)


def quantized(bits, block=0, zero_points=False, fused=2, count=E, inner=INNER, dtype=np.float32):
    """The inputs of QMoE, and those of the MoE that it stands for."""
    random, inputs, points, plain = np.random.default_rng(bits), [], [], []
    for columns, depth in (fused * inner, H), (H, inner):
        codes = random.integers(0, 2**bits, (count, columns, depth))
        scales = (normal(count, columns, depth // (block or depth)) / 2 ** (bits + 1)).astype(dtype)
        offsets = (
            random.integers(0, 2**bits, scales.shape) if zero_points else np.full(scales.shape, 2**bits // 2)
        )
        steps = codes - offsets.repeat(block or depth, 2)
        bias = normal(count, columns, dtype=dtype)
        plain += [(steps * scales.repeat(block or depth, 2)).astype(np.float32), bias.astype(np.float32)]
        inputs += [packed(codes, bits), scales if block else scales[..., 0], bias]
        points.append(packed(offsets if block else offsets[..., 0], bits) if zero_points else None)
    return [*inputs, None, None, None, *points], plain


def like_onnxruntime(target, model, feeds, **tolerance):
    """For a prompt, for one token and for none."""
    compiled = gk.compile(model, target=target)
    for count in None, 1:
        some = {name: x[:count] if name in ("x0", "x1") else x for name, x in feeds.items()}
        assert_close(compiled.run(some)["y0"], onnxruntime_outputs(model, some)[0], **tolerance)
    assert compiled.run(feeds | {name: feeds[name][:0] for name in ("x0", "x1")})["y0"].shape == (0, H)
    assert_native(compiled, target)


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"activation_type": "gelu", "k": 2, "normalize_routing_weights": 1},
        {"activation_type": "silu", "k": E},
        {"activation_type": "identity", "k": 3},
        CLAMPED | {"k": 3, "normalize_routing_weights": 1},
    ],
    ids=str,
)
def test_moe(target, attributes):
    weights = floats(1 + attributes.get("swiglu_fusion", 0), bias=attributes.get("k") != 2)
    like_onnxruntime(target, *layer("MoE", weights, x=normal(43, H), **attributes))


@pytest.mark.parametrize(
    ("bits", "block", "zero_points"),
    [(4, 0, False), (4, 32, True), (8, 0, True), (2, 16, True)],
)
def test_qmoe(target, bits, block, zero_points):
    attributes = CLAMPED | {"k": 2, "expert_weight_bits": bits} | ({"block_size": block} if block else {})
    like_onnxruntime(
        target, *layer("QMoE", quantized(bits, block, zero_points)[0], x=normal(43, H), **attributes)
    )


@pytest.mark.parametrize(("bits", "level", "zero_points"), [(4, 4, False), (8, 0, True)])
def test_blocks_may_round_their_activations_as_onnxruntime_does(target, bits, level, zero_points):
    inputs, plain = quantized(bits, 32, zero_points)
    attributes = {"expert_weight_bits": bits, "block_size": 32, "accuracy_level": level}
    model, feeds = layer("QMoE", inputs, k=2, **SWIGLU, **attributes)
    (exact,) = onnxruntime_outputs(*layer("MoE", plain, k=2, normalize_routing_weights=1, **SWIGLU))
    ours, theirs = (
        np.linalg.norm(y - exact) for (y,) in (run(model, feeds, target), onnxruntime_outputs(model, feeds))
    )
    assert theirs / 2 < ours < 1.25 * theirs


@pytest.mark.parametrize(
    ("quant_type", "bits", "block", "scale_type", "normalize"),
    [
        ("int", 4, 32, np.float32, 0),
        ("int", 2, 64, np.float32, 1),
        ("int", 3, 32, np.float16, 0),
        ("fp4", 4, 32, ml_dtypes.float8_e8m0fnu, 1),
        ("nvfp4", 4, 16, ml_dtypes.float8_e4m3fn, 0),
    ],
)
def test_formats_that_were_made_for_gpus(target, quant_type, bits, block, scale_type, normalize):
    random, inputs, dtype = np.random.default_rng(0), [], np.float16 if bits == 3 else np.float32
    for columns, depth in (256, H), (H, 128):
        scales = random.uniform(0.02, 0.1, (E, columns, depth // block)).astype(scale_type)
        inputs += [random.integers(0, 256, (E, columns, depth * bits // 8), np.uint8), scales, None]
    if quant_type != "int":  # ONNX Runtime rounds these weights to 16 bits, which powers of two survive.
        inputs += [None] * 7 + [*np.exp2(random.integers(-2, 2, (2, E))).astype(np.float32)]
    attributes = {"quant_type": quant_type, "expert_weight_bits": bits, "block_size": block, "k": 2}
    attributes |= {"weights_prepacked": int(bits != 3), "normalize_routing_weights": normalize}
    x, logits = normal(9, H, dtype=dtype), normal(9, E, dtype=dtype).round()
    like_onnxruntime(target, *layer("QMoE", inputs, x=x, logits=logits, **attributes, **SWIGLU))


def test_weights_that_are_fed(target):
    like_onnxruntime(target, *layer("MoE", floats(2), given=np.asarray, k=2, **SWIGLU))
    inputs, _ = quantized(4, 32, True)
    like_onnxruntime(target, *layer("QMoE", inputs, given=np.asarray, k=2, block_size=32, **SWIGLU))


def test_a_length_that_fills_no_whole_word(target):
    like_onnxruntime(target, *layer("QMoE", quantized(4, fused=1, inner=10)[0], k=2))


def test_float16(target):
    inputs, _ = quantized(4, 32, dtype=np.float16)
    x = normal(5, H, dtype=np.float16)
    like_onnxruntime(target, *layer("QMoE", inputs, x=x, k=2, block_size=32, **SWIGLU))
    halves = [each.astype(np.float16) for each in floats()]
    logits, wide = normal(5, E, dtype=np.float16), [each.astype(np.float32) for each in halves]
    (expected,) = onnxruntime_outputs(*layer("MoE", wide, x=x.astype("f"), logits=logits.astype("f"), k=2))
    assert_close(run(*layer("MoE", halves, x=x, logits=logits, k=2), target)[0], expected.astype(np.float16))


@pytest.mark.parametrize("shape", [(1, 1, H), (2, 7, H)])
def test_fixed_sizes_and_a_batch(target, shape):
    model, feeds = layer("MoE", floats(), x=normal(*shape), tokens=None, k=2)
    assert_close(run(model, feeds, target)[0], onnxruntime_outputs(model, feeds)[0])


def test_equal_logits_and_the_shapes_of_early_models(target):
    first, bias, last, _ = floats()
    weights = [first.reshape(E, H, INNER), bias, last.reshape(E, INNER, H)]
    like_onnxruntime(target, *layer("MoE", weights, logits=normal(5, E).round(), k=3))


@pytest.mark.parametrize("normalize", [0, 1])
def test_router_weights(target, normalize):
    shares = normal(5, E, seed=1) + 1
    shares[2] = 0
    inputs = [*quantized(4, fused=1)[0], None, shares]
    model, feeds = layer("QMoE", inputs, tokens=None, k=3, normalize_routing_weights=normalize)
    assert_close(run(model, feeds, target)[0], onnxruntime_outputs(model, feeds)[0])


def test_the_layouts_of_a_gated_layer_agree(target):
    """ONNX Runtime's CPU takes only the first."""
    both, bias, *last = floats(2)
    (expected,) = onnxruntime_outputs(*layer("MoE", [both, bias, *last], k=2, **CLAMPED))
    gate, linear = ([both[:, n::2], bias[:, n::2]] for n in (0, 1))
    halves = [np.concatenate(pair, 1) for pair in zip(gate, linear)]
    for fusion, weights in (2, [*halves, *last]), (0, [*gate, *last, *linear]):
        model, feeds = layer("MoE", weights, k=2, **CLAMPED | {"swiglu_fusion": fusion})
        assert_close(run(model, feeds, target)[0], expected)


@pytest.mark.parametrize(
    ("attributes", "function"),
    [
        ({"activation_type": "relu2"}, lambda y: np.maximum(y, 0) ** 2),
        (
            {"activation_type": "geglu", "swiglu_fusion": 1},
            lambda y: (g := y[:, ::2]) / 2 * (1 + np.tanh(0.7978846 * (g + 0.044715 * g**3))) * y[:, 1::2],
        ),
        (
            SWIGLU | {"swiglu_limit": 0.5, "swiglu_limit_after_activation": 1},
            lambda y: np.minimum(y[:, ::2] / (1 + np.exp(-y[:, ::2])), 0.5) * y[:, 1::2].clip(-0.5, 0.5),
        ),
    ],
)
def test_activations_that_only_the_schema_has(attributes, function):
    weights = floats(1 + attributes.get("swiglu_fusion", 0), count=1, bias=False)
    model, feeds = layer("MoE", weights, **attributes)
    assert_close(run(model, feeds)[0], function(feeds["x0"] @ weights[0][0].T) @ weights[2][0].T)


def test_an_expert_that_is_not_chosen_has_no_effect(target):
    weights, logits = floats(), normal(9, E)
    logits[:, 2] = -9
    (expected,) = run(*layer("MoE", weights, x=normal(9, H), logits=logits, k=2), target)
    for each in weights:
        each[2] = np.nan
    assert_close(run(*layer("MoE", weights, x=normal(9, H), logits=logits, k=2), target)[0], expected, 0, 0)


def test_a_token_has_the_same_bits_alone_and_in_a_prompt():
    model, feeds = layer("QMoE", quantized(4, 32)[0], x=normal(50, H), k=2, block_size=32, **SWIGLU)
    compiled = gk.compile(model)
    alone = compiled.run({name: x[7:8] for name, x in feeds.items()})["y0"]
    assert_close(alone, compiled.run(feeds)["y0"][7:8], 0, 0)


def test_on_a_gpu(gpu):
    like_onnxruntime("gpu", *layer("MoE", floats(inner=16), k=2))
    inputs, _ = quantized(4, 32, True, inner=32)
    like_onnxruntime("gpu", *layer("QMoE", inputs, k=2, block_size=32, **CLAMPED))


@pytest.mark.parametrize(
    ("attributes", "complaint"),
    [
        ({"k": E + 1}, "'k' is 7"),
        ({"k": 0}, "'k' is 0"),
        ({"use_sparse_mixer": 1}, "use_sparse_mixer"),
        ({"weights_prepacked": 1}, "in tiles of 4 × 64"),
        ({"quant_type": "fp4"}, "weights_prepacked"),
        ({"quant_type": "fp4", "weights_prepacked": 1}, "global_scale"),
        ({"quant_type": "fp8"}, "quant_type"),
        ({"activation_type": "swiglu"}, "needs FC3"),
        (SWIGLU, "'fc1_experts_weights' must be"),
        ({"block_size": 16}, "'fc2_scales' must be"),
        ({"block_size": 40}, "blocks of 40"),
        ({"expert_weight_bits": 8}, "must be|blocks of"),
    ],
)
def test_refusals(attributes, complaint):
    with pytest.raises(gk.Error, match=complaint):
        run(*layer("QMoE", quantized(4, 32, fused=1)[0], **{"block_size": 32} | attributes))


def test_logits_for_other_tokens_are_refused():
    with pytest.raises(gk.Error, match="router_probs"):
        run(*layer("MoE", floats(), logits=normal(4, E), tokens=None))
