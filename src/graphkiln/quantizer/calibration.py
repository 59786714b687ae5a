"""Runs the float model on the caller's data, and records what its activations hold."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from graphkiln.errors import InputError
from graphkiln.frontends.onnx import Source
from graphkiln.ir.types import FLOAT64, Array
from graphkiln.quantizer.editing import with_outputs
from graphkiln.runtime.model import Model
from graphkiln.runtime.options import Options

Feeds: TypeAlias = Mapping[str, Any]
Samples: TypeAlias = Iterable[tuple[str, Feeds]]
"""The feeds of typical calls, each with what an error is to call it."""


class Statistics:
    """What each channel of one tensor has held. Every row of a batch is an example of its own."""

    def __init__(self, axis: int | None) -> None:
        self._axis = axis  # With None, the whole tensor is one channel.
        self._highest: Array = np.zeros((2, 2, 1), FLOAT64)  # [runner-up or record, below or above, channel]
        self._sums: Array = np.zeros(1, FLOAT64)
        self.count = 0

    def record(self, tensor: Array) -> None:
        tensor = np.atleast_2d(tensor)
        rows = tensor[:, None] if self._axis is None else np.moveaxis(tensor, self._axis, 1)
        rows = rows.reshape(*rows.shape[:2], -1)
        extremes = np.stack([-rows.min(2), rows.max(2)], 1)
        earlier = np.broadcast_to(self._highest, (2, *extremes.shape[1:]))
        self._highest = np.sort(np.concatenate([earlier, extremes]), 0)[-2:]
        self._sums = self._sums + rows.sum((0, 2), FLOAT64)
        self.count += rows[:, 0].size

    def means(self) -> Array:
        return self._sums / self.count

    def reaches(self) -> Array:
        """How far below and above zero each channel may go, on other data too.

        A record is likely to be beaten by as much as it beat the runner-up. So few examples, or ones that
        differ, leave more headroom.
        """
        runner_up, record = self._highest
        return np.asarray(2 * record - runner_up)

    def agreement(self) -> float:
        """From 0 to 1: how far two examples agree on the loudness of the channels."""
        runner_up, record = self._highest.max(1).sum(1)
        return float(runner_up / (record or 1))


@contextmanager
def blaming(label: str) -> Iterator[None]:
    """An error in the feeds names their sample, once."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error) if label in str(error) else f"{label}: {error}") from None


def observe(source: Source, names: Sequence[str], samples: Samples) -> Iterator[tuple[str, dict[str, Any]]]:
    """What these values of the main graph hold for each sample."""
    model = Model(with_outputs(source, names).serialized(), Options(seed=0, throwaway=True))
    for label, feeds in samples:
        with blaming(label):
            values = model.run(feeds)
        yield label, values


def calibrate(source: Source, axes: Mapping[str, int | None], samples: Samples) -> dict[str, Statistics]:
    """The statistics of some values, each along an axis.

    The model's own outputs are computed too, so that feeds which suit only a part of it are refused.
    """
    statistics = {name: Statistics(axis) for name, axis in axes.items()}
    names, label = dict.fromkeys([*axes, *(output.name for output in source.proto.graph.output)]), None
    for label, tensors in observe(source, list(names), samples):
        for name, each in statistics.items():
            if not np.isfinite(tensors[name]).all():
                raise InputError(f"{label} puts NaN or infinity in {name!r}")
            if tensors[name].size:
                each.record(tensors[name])
    if label is None:
        raise InputError("the calibration data has no samples")
    if empty := [name for name, each in statistics.items() if not each.count]:
        raise InputError(f"every calibration sample leaves {empty[0]!r} empty")
    return statistics
