"""The models and feeds that are timed."""

from typing import NamedTuple

import numpy as np

_random = np.random.default_rng(1)


class Workload(NamedTuple):
    model: str
    feeds: dict[str, np.ndarray]
    tolerance: float = 1e-4


def noise(model: str, name: str, *shape: int) -> Workload:
    return Workload(model, {name: _random.normal(size=shape).astype(np.float32)})


def pictures(model: str, count: int = 1) -> Workload:
    return noise(model, "pixel_values", count, 3, 224, 224)


def page(height: int, width: int) -> Workload:
    """Lines of black blobs. In noise a detector finds nothing, and all that it returns is rounding error."""
    rows, columns = np.ogrid[:height, :width]
    ink = (_random.random((height // 2, width // 2)) < 0.5).repeat(2, 0).repeat(2, 1)
    picture = np.where(ink & (rows % 32 >= 18) & (columns % 10 >= 3), np.float32(-1), np.float32(1))
    return Workload("ocr-find", {"x": np.tile(picture, (1, 3, 1, 1))})


def text(model: str, count: int, length: int) -> Workload:
    words = _random.integers(2000, 25000, (count, length))
    return Workload(model, {"input_ids": words, "attention_mask": words * 0 + 1, "token_type_ids": words * 0})


def utterance(phonemes: int) -> Workload:
    """Piper's input has a blank after each phoneme. Its noise is off, so that engines can agree."""
    sounds = np.zeros((1, phonemes), np.int64)
    sounds[0, ::2] = _random.integers(14, 39, (phonemes + 1) // 2)
    scales = np.array([0, 1, 0], np.float32)
    return Workload("piper", {"input": sounds, "input_lengths": np.array([phonemes]), "scales": scales}, 1e-3)


LARGE = {
    "resnet50": pictures("resnet50"),
    "mobilenetv2": pictures("mobilenetv2"),
    "minilm-1x16": text("minilm", 1, 16),
    "minilm-8x128": text("minilm", 8, 128),
    "bert-1x128": text("bert", 1, 128),
    "vit": pictures("vit"),
    "piper": utterance(63),
}

OTHER = {
    "whisper-encoder": noise("whisper", "input_features", 1, 80, 3000),
    "wav2vec2-3s": noise("wav2vec2", "input_values", 1, 48000),
    "ocr-find": page(480, 640),
    "ocr-read": noise("ocr-read", "x", 3, 3, 48, 320),
    "resnet50-x3": pictures("resnet50", 3),
    "mobilenetv2-x5": pictures("mobilenetv2", 5),
    "minilm-3x37": text("minilm", 3, 37),
    "bert-1x9": text("bert", 1, 9),
    "bert-1x384": text("bert", 1, 384),
}
"""Other architectures, and odd batches and lengths."""

_sound = _random.normal(0, 0.1, (1, 576)).astype(np.float32)
SMALL = {
    "silero": Workload(
        "silero", {"input": _sound, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    ),
    "magika": Workload("magika", {"bytes": _random.integers(256, size=(1, 2048)).astype(np.int32)}),
}
"""Models so small that the cost of a call counts."""

GROUPS = {"large": LARGE, "other": OTHER, "small": SMALL}
WORKLOADS = LARGE | OTHER | SMALL
