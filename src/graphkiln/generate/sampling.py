"""Chooses the next token from its logits."""

import math

import numpy as np
import onnx
from onnx import helper

from graphkiln.errors import InputError
from graphkiln.ir.types import FLOAT64, Array
from graphkiln.runtime.model import compile

_NUMBER = int | float | np.integer | np.floating


class Sampler:
    """Applies the temperature, keeps the `top_k` likeliest tokens, and of those the `top_p` share."""

    def __init__(
        self, vocab_size: int, temperature: float, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        if not isinstance(temperature, _NUMBER) or not 0 <= temperature < math.inf:
            raise InputError(f"temperature must be a finite number that is 0 or more, not {temperature!r}")
        if top_k is not None and (not isinstance(top_k, int | np.integer) or top_k < 1):
            raise InputError(f"top_k must be a positive whole number or None, not {top_k!r}")
        if top_p is not None and (not isinstance(top_p, _NUMBER) or not 0 <= top_p <= 1):
            raise InputError(f"top_p must be a number from 0 to 1 or None, not {top_p!r}")
        self._temperature = float(temperature)
        self._top_k = min(int(top_k or vocab_size), vocab_size)
        self._top_p = 1.0 if top_p is None else float(top_p)
        self._draw = compile(_multinomial(self._top_k), threads=1, seed=seed) if temperature else None

    @property
    def is_greedy(self) -> bool:
        return self._draw is None

    def choose(self, logits: Array) -> int:
        if self._draw is None:
            return int(logits.argmax())
        logits = logits.astype(FLOAT64)
        tokens = np.arange(len(logits))
        if self._top_k < len(logits):
            tokens = np.sort(np.argpartition(logits, -self._top_k)[-self._top_k :])
        with np.errstate(over="ignore", invalid="ignore"):
            scores = (logits[tokens] - logits.max()) / self._temperature
        if self._top_p < 1:
            scores[scores < _least_within(scores, self._top_p)] = -np.inf
        return int(tokens[self._draw.run({"scores": scores[None]})["choice"].item()])


def _least_within(scores: Array, share: float) -> float:
    """The lowest score among the fewest tokens whose probabilities add up to `share`."""
    descending = np.sort(scores)[::-1]
    mass = np.cumsum(np.exp(descending))
    return float(descending[np.searchsorted(mass, share * mass[-1])])


def _multinomial(classes: int) -> onnx.ModelProto:
    graph = helper.make_graph(
        [helper.make_node("Multinomial", ["scores"], ["choice"], "sampler")],
        "sampler",
        [helper.make_tensor_value_info("scores", onnx.TensorProto.DOUBLE, [1, classes])],
        [helper.make_empty_tensor_value_info("choice")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)])
