"""Targets turn a module into something that runs. Each is a `Backend`, imported when it is asked for."""

import importlib
from typing import NamedTuple

from graphkiln.targets.base import Backend, Settings


class TargetEntry(NamedTuple):
    module: str
    backend: str
    precisions: tuple[str, ...] = ("fp32", "bf16", "fp16")
    has_devices: bool = False


TARGETS = {
    "cpu": TargetEntry("graphkiln.targets.cpu.backend", "CpuBackend"),
    "gpu": TargetEntry(
        "graphkiln.targets.gpu.backend",
        "GpuBackend",
        ("fp32", "bf16", "fp16", "tf32"),
        has_devices=True,
    ),
    "ref": TargetEntry("graphkiln.targets.ref", "ReferenceBackend"),
}


def open_backend(settings: Settings) -> Backend:
    entry = TARGETS[settings.target]
    backend: Backend = getattr(importlib.import_module(entry.module), entry.backend)(settings)
    return backend
