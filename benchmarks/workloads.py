"""The models and feeds that are timed."""

from typing import NamedTuple

import numpy as np

_random = np.random.default_rng(1)


class Workload(NamedTuple):
    model: str
    feeds: dict[str, np.ndarray]
    tolerance: float = 1e-4


def pictures(model: str, count: int = 1) -> Workload:
    return Workload(model, {"pixel_values": _random.normal(size=(count, 3, 224, 224)).astype(np.float32)})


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

_sound = _random.normal(0, 0.1, (1, 576)).astype(np.float32)
SMALL = {
    "silero": Workload(
        "silero", {"input": _sound, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    ),
    "magika": Workload("magika", {"bytes": _random.integers(256, size=(1, 2048)).astype(np.int32)}),
}
"""Models so small that the cost of a call counts."""

WORKLOADS = LARGE | SMALL
