"""Compares small models with ONNX Runtime: `python -m benchmarks.architectures [NAME...]`.

Each has random weights, goes through both of PyTorch's exporters, and is run on two shapes that they never
saw. The files are kept beside the zoo's, and making them needs the `export` extra.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import graphkiln as gk
from benchmarks import engines, zoo
from benchmarks.timing import print_table

WORDS = 100
TRACED, CALLS = (2, 4), [(1, 3), (3, 5)]
"""A batch size, and a measure of length."""


def text(batch: int, length: int) -> dict[str, np.ndarray]:
    mask = np.arange(5 * length) < np.linspace(5 * length, 2, batch)[:, None]
    words = np.random.default_rng(length).integers(WORDS, size=mask.shape)
    return {"input_ids": words, "attention_mask": mask.astype(np.int64)}


def translation(batch: int, length: int) -> dict[str, np.ndarray]:
    return text(batch, length) | {"decoder_input_ids": text(batch, length - 1)["input_ids"]}


def pictures(batch: int, length: int) -> dict[str, np.ndarray]:
    shape = batch, 3, 32 * length, 32 * length + 64
    return {"pixel_values": np.random.default_rng(length).standard_normal(shape, np.float32)}


def frames(batch: int, length: int) -> dict[str, np.ndarray]:
    return {"input": np.random.default_rng(length).standard_normal((batch, 5 * length, 24), np.float32)}


def transformer(kind: str, backbone: dict[str, Any] | None = None, **settings: Any) -> Callable[[], Any]:
    def make() -> Any:
        import transformers

        extra = {"backbone_config": transformers.ResNetConfig(**backbone)} if backbone else {}
        network = getattr(transformers, kind)
        return network(network.config_class(**settings, **extra))

    return make


def lstm() -> Any:
    import torch

    return torch.nn.LSTM(24, 32, num_layers=2, batch_first=True, bidirectional=True)


_LAYERS = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4)  # noqa: C408
_EAGER = {"attn_implementation": "eager"}  # PyTorch cannot export the default attention of some models.
_RESNET = {"embedding_size": 16, "hidden_sizes": [16, 32, 48, 64], "depths": [1] * 4}
_DETECTOR = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 10, "init_std": 0.1}

ARCHITECTURES = {
    "t5": (
        translation,
        transformer(
            "T5ForConditionalGeneration",
            vocab_size=WORDS,
            d_model=64,
            d_ff=96,
            num_layers=2,
            use_cache=False,
            **_EAGER,
        ),
    ),
    "llama": (
        text,
        transformer(
            "LlamaForTokenClassification", vocab_size=WORDS, num_key_value_heads=2, use_cache=False, **_LAYERS
        ),
    ),
    "deberta": (
        text,
        transformer(
            "DebertaV2Model",
            vocab_size=WORDS,
            relative_attention=True,
            position_buckets=8,
            pos_att_type=["p2c", "c2p"],
            **_LAYERS,
        ),
    ),
    "detr": (pictures, transformer("DetrForObjectDetection", _RESNET, **_DETECTOR)),
    "yolos": (
        pictures,
        transformer("YolosForObjectDetection", image_size=[64, 96], num_detection_tokens=10, **_LAYERS),
    ),
    "swin": (pictures, transformer("SwinModel", embed_dim=16, depths=[2, 2], num_heads=[2, 4], **_EAGER)),
    "convnext": (pictures, transformer("ConvNextV2Model", hidden_sizes=[16, 32, 48, 64], depths=[1] * 4)),
    "segformer": (
        pictures,
        transformer("SegformerForSemanticSegmentation", depths=[1] * 4, decoder_hidden_size=32),
    ),
    "lstm": (frames, lstm),
}


def exported(name: str, exporter: str) -> Path:
    path = zoo.FOLDER / "architectures" / f"{name}-{exporter}.onnx"
    if not path.exists():
        import torch

        feeds, make = ARCHITECTURES[name]
        examples, others = feeds(*TRACED), feeds(*CALLS[0])
        varying = {
            key: {
                axis: f"{key}_{axis}" if axis else "batch"
                for axis in range(x.ndim)
                if x.shape[axis] != others[key].shape[axis]
            }
            for key, x in examples.items()
        }
        torch.manual_seed(0)
        path.parent.mkdir(parents=True, exist_ok=True)
        tensors = {key: torch.from_numpy(x) for key, x in examples.items()}
        zoo.export(make(), tensors, varying, path, legacy=exporter == "legacy")
    return path


def compare(name: str, exporter: str) -> list[str]:
    path, errors = exported(name, exporter), []
    model = gk.compile(path)
    for feeds in (ARCHITECTURES[name][0](*call) for call in CALLS):
        pairs = zip(model.run(feeds).values(), engines.onnxruntime(path, feeds, 1)(), strict=True)
        for actual, expected in pairs:
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            errors.append(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    return [
        name,
        exporter,
        f"{np.max(errors):.0e}",
        str(model.stats.compilations),
        str(model.stats.host_steps),
    ]


if __name__ == "__main__":
    rows = [
        compare(name, exporter) for name in sys.argv[1:] or ARCHITECTURES for exporter in ("dynamo", "legacy")
    ]
    print_table(["architecture", "exporter", "relative error", "compilations", "host steps"], rows)
