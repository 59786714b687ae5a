"""Execution providers, and the target that serves each."""

import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

from graphkiln.compat.onnxruntime import errors
from graphkiln.errors import UnsupportedError
from graphkiln.system.topology import gpu_drivers
from graphkiln.targets.gpu.runtime.device import open_device
from graphkiln.targets.gpu.target import arch_named

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
GPU_BACKENDS = {CUDA: "cuda", "MIGraphXExecutionProvider": "hip", "ROCMExecutionProvider": "hip"}
"""Each backend's bindings are a package of its name."""
NARROWING = {"migraphx_fp16_enable": "fp16", "migraphx_bf16_enable": "bf16"}


class Provider(NamedTuple):
    name: str
    options: Mapping[str, str]

    @property
    def device(self) -> int | None:
        return None if self.name == CPU else int(self.options.get("device_id", 0))

    @property
    def precision(self) -> str:
        """As in ONNX Runtime, CUDA's GEMMs round to TF32 unless they are told not to."""
        if self.name == CUDA:
            return "tf32" if self._is_on("use_tf32", "1") else "fp32"
        asked = (narrow for key, narrow in NARROWING.items() if self.name != CPU and self._is_on(key, "0"))
        return next(asked, "fp32")

    def _is_on(self, key: str, default: str) -> bool:
        return self.options.get(key, default).lower() in ("1", "true")


def get_all_providers() -> list[str]:
    return [*GPU_BACKENDS, CPU]


def get_available_providers() -> list[str]:
    """It opens no GPU, after which a process could not fork."""
    usable = [backend for backend in gpu_drivers() if find_spec(backend) and find_spec("triton")]
    return [*(name for name, backend in GPU_BACKENDS.items() if backend in usable), CPU]


def get_device() -> str:
    return "CPU" if get_available_providers() == [CPU] else "GPU"


def gpu_count(name: str) -> int:
    """How many GPUs can serve this provider."""
    return next(n for n in itertools.count() if _refusal(Provider(name, {"device_id": str(n)})) is not None)


def choose_provider(providers: Iterable[Any] | None, options: Sequence[Mapping[Any, Any]] | None) -> Provider:
    """The first that can be served. Each is a name, or a pair of a name and its options."""
    refusals: list[str] = []
    for number, entry in enumerate([providers] if isinstance(providers, str) else providers or [CPU]):
        beside = options[number] if options and number < len(options) else None
        name, own = (entry, beside) if isinstance(entry, str) else entry
        settings = {str(key): str(value) for key, value in (own or {}).items()}
        if (refusal := _refusal(provider := Provider(name, settings))) is None:
            if refusals:
                warnings.warn(
                    f"graphkiln cannot serve {refusals[0]}, and falls back to {name!r}", stacklevel=3
                )
            return provider
        refusals.append(f"{name!r} ({refusal})")
    raise errors.NotImplemented(f"graphkiln cannot serve {', nor '.join(refusals)}. List {CPU!r} too")


def _refusal(provider: Provider) -> str | None:
    if provider.name == CPU:
        return None
    if provider.name not in GPU_BACKENDS:
        return "it has no such target"
    if not provider.options.get("device_id", "0").isdecimal():
        return f"{provider.options['device_id']!r} is not the number of a GPU"
    try:
        driver = open_device(provider.device or 0).driver
        if arch_named(driver.arch).backend != GPU_BACKENDS[provider.name]:
            return f"{driver.name} is another vendor's"
    except UnsupportedError as error:
        return str(error)
    return None if find_spec("triton") else "compiling for a GPU needs Triton"
