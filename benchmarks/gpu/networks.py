"""Networks with random float16 weights, each as an ONNX file and as a PyTorch function."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.parser

from benchmarks import zoo


class Network(NamedTuple):
    """The first output of the file is what `forward` returns."""

    feeds: Callable[[int], dict[str, np.ndarray]]
    """For a batch size."""
    forward: Callable[..., Any]
    donations: Mapping[str, str] = {}
    """The outputs that are inputs, updated in place."""


def _exported(
    network: Any, feeds: Callable[[int], dict[str, np.ndarray]], path: Path, device: str
) -> Network:
    import torch

    examples = {name: torch.from_numpy(x) for name, x in feeds(2).items()}
    zoo.export(network.half(), examples, {name: {0: "batch"} for name in examples}, path, legacy=False)
    network.to(device)
    return Network(feeds, lambda **inputs: network(**inputs)[0])


def resnet50(path: Path, device: str, tiny: bool) -> Network:
    """A pass in training mode fits the normalisations, so that values stay near 1."""
    import torch
    import transformers

    def feeds(batch: int) -> dict[str, np.ndarray]:
        side = 16 if tiny else 224
        return {"pixel_values": np.random.default_rng(0).normal(size=(batch, 3, side, side)).astype("f2")}

    settings = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]} if tiny else {}
    network = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(num_labels=1000, **settings)
    )
    for name, weight in network.named_parameters():
        if name.endswith("layer.2.normalization.weight"):
            weight.data *= 0.2  # With branches at full strength, an untrained network magnifies all rounding.
    torch.optim.swa_utils.update_bn([torch.from_numpy(feeds(8)["pixel_values"]).float()], network)
    return _exported(network, feeds, path, device)


def bert(path: Path, device: str, tiny: bool) -> Network:
    import transformers

    def feeds(batch: int) -> dict[str, np.ndarray]:
        words = np.random.default_rng(0).integers(30_000, size=(batch, 5 if tiny else 128))
        return {"input_ids": words, "attention_mask": words * 0 + 1, "token_type_ids": words * 0}

    settings = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 1} if tiny else {}
    network = transformers.BertModel(transformers.BertConfig(**settings), add_pooling_layer=False)
    return _exported(network, feeds, path, device)


HEADS, SHARED_HEADS = 9, 3

_LAYER = """
    n@ = SimplifiedLayerNormalization(x@, gain)  packed@ = MatMul(n@, qkv@)
    a@, new_keys@, new_values@ = com.microsoft.GroupQueryAttention
        <num_heads = 9, kv_num_heads = 3, do_rotary = 1>
        (packed@, "", "", keys@, values@, last, total, cos, sin)
    o@ = MatMul(a@, out@)  h@ = Add(x@, o@)  m@ = SimplifiedLayerNormalization(h@, gain)
    g@ = MatMul(m@, gate@)  s@ = Sigmoid(g@)  silu@ = Mul(g@, s@)  u@ = MatMul(m@, up@)
    p@ = Mul(silu@, u@)  d@ = MatMul(p@, down@)  x# = Add(h@, d@)
"""


def decoder(path: Path, device: str, tiny: bool) -> Network:
    """One step of a model like SmolLM2-135M, which fills the last place in its cache."""
    layers, size, inner, words, length = (1, 16, 32, 50, 5) if tiny else (30, 64, 1536, 49152, 128)
    width, random = HEADS * size, np.random.default_rng(0)
    shapes = {"qkv": (width, width + 2 * SHARED_HEADS * size), "out": (width, width)}
    shapes |= {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
    shapes = {f"{name}{n}": shape for n in range(layers) for name, shape in shapes.items()}
    shapes |= {"embedding": (words, width), "head": (width, words)}
    angles = np.outer(np.arange(length), 1e5 ** -np.linspace(0, 1, size // 2, endpoint=False))
    weights = {name: random.standard_normal(shape, np.float32) * 0.02 for name, shape in shapes.items()}
    weights |= {"gain": np.ones(width), "cos": np.cos(angles), "sin": np.sin(angles)}
    weights = {name: array.astype(np.float16) for name, array in weights.items()}

    caches = [f"{part}{n}" for n in range(layers) for part in ("keys", "values")]
    cache_type = f"float16[batch, {SHARED_HEADS}, {length}, {size}]"
    proto = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        step (int64[batch, 1] tokens, int32[batch] last, {", ".join(f"{cache_type} {c}" for c in caches)})
        => (float16[batch, 1, {words}] logits, {", ".join(f"{cache_type} new_{c}" for c in caches)})
        <int32 total = {{{length}}}> {{
            x0 = Gather(embedding, tokens)
            {"".join(_LAYER.replace("@", str(n)).replace("#", str(n + 1)) for n in range(layers))}
            final = SimplifiedLayerNormalization(x{layers}, gain)  logits = MatMul(final, head) }}""")
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(proto, path)

    def feeds(batch: int) -> dict[str, np.ndarray]:
        past = {name: random.normal(size=(batch, SHARED_HEADS, length, size)).astype("f2") for name in caches}
        tokens, last = random.integers(words, size=(batch, 1)), np.full(batch, length - 1, np.int32)
        return {"tokens": tokens, "last": last, **past}

    return Network(feeds, _decoder_step(weights, layers, device), {f"new_{name}": name for name in caches})


def _decoder_step(weights: Mapping[str, np.ndarray], layers: int, device: str) -> Callable[..., Any]:
    import torch
    from torch.nn import functional

    w = {name: torch.from_numpy(array).to(device) for name, array in weights.items()}

    def normalized(x: Any) -> Any:
        return functional.rms_norm(x, w["gain"].shape, w["gain"], 1e-5)

    def turned(x: Any) -> Any:
        (low, high), cos, sin = x.chunk(2, -1), w["cos"][-1], w["sin"][-1]
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    def step(tokens: Any, last: Any, **caches: Any) -> Any:
        x = w["embedding"][tokens]
        for n in range(layers):
            keys, values = caches[f"keys{n}"], caches[f"values{n}"]
            heads = (normalized(x) @ w[f"qkv{n}"]).view(len(x), -1, 1, keys.shape[-1])
            q, k, v = heads.split([HEADS, SHARED_HEADS, SHARED_HEADS], 1)
            keys[:, :, -1:], values[:, :, -1:] = turned(k), v
            attended = functional.scaled_dot_product_attention(turned(q), keys, values, enable_gqa=True)
            x = x + attended.reshape(x.shape) @ w[f"out{n}"]
            m = normalized(x)
            x = x + (functional.silu(m @ w[f"gate{n}"]) * (m @ w[f"up{n}"])) @ w[f"down{n}"]
        return normalized(x) @ w["head"]

    return step


NETWORKS = {"resnet50": resnet50, "bert": bert, "decoder": decoder}
