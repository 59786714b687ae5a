"""How clients name the place of a value, and the hardware behind a provider."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum

from graphkiln.compat.onnxruntime import errors
from graphkiln.compat.onnxruntime.providers import CPU, GPU_BACKENDS, get_available_providers, gpu_count

GPU_NAMES = "cuda", "rocm", "migraphx", "gpu"
VENDORS = {"cuda": ("NVIDIA", 0x10DE), "hip": ("AMD", 0x1002)}
"""For each backend, with the vendor's PCI number."""


class OrtHardwareDeviceType(IntEnum):
    CPU = 0
    GPU = 1
    NPU = 2


def gpu_of(device_type: str | OrtDevice, device_id: int) -> int | None:
    """Its number, or None for the host."""
    if isinstance(device_type, OrtDevice):
        return None if device_type.device_type() == OrtDevice.cpu() else device_type.device_id()
    if device_type.lower() not in ("cpu", *GPU_NAMES):
        raise errors.NotImplemented(f"graphkiln keeps values on 'cpu' or on a GPU, not on {device_type!r}")
    return None if device_type.lower() == "cpu" else device_id


class OrtDevice:
    """ONNX Runtime has a native class of this name, and a wrapper with `make`. This one is both."""

    def __init__(
        self, device_type: int, memory_type: int, vendor_id: int, device_id: int | None = None
    ) -> None:
        """Of three arguments, the last is the device's number."""
        if device_type not in (self.cpu(), self.gpu()):
            raise errors.NotImplemented(f"graphkiln has no devices of the type {device_type!r}")
        self._type, self._memory = device_type, memory_type
        self._vendor, self._number = (0, vendor_id) if device_id is None else (vendor_id, device_id)

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        kind = OrtDevice.cpu() if gpu_of(ort_device_name, device_id) is None else OrtDevice.gpu()
        usual = VENDORS["cuda"][1] if ort_device_name == "cuda" else 0
        return OrtDevice(kind, OrtDevice.default_memory(), usual if vendor_id < 0 else vendor_id, device_id)

    @staticmethod
    def cpu() -> int:
        return OrtHardwareDeviceType.CPU.value

    @staticmethod
    def gpu() -> int:
        return OrtHardwareDeviceType.GPU.value

    cuda = gpu

    @staticmethod
    def default_memory() -> int:
        return 0

    def device_id(self) -> int:
        return self._number

    def device_type(self) -> int:
        return self._type

    def vendor_id(self) -> int:
        return self._vendor

    def mem_type(self) -> int:
        return self._memory

    device_vendor_id, device_mem_type = vendor_id, mem_type

    def _get_c_device(self) -> OrtDevice:
        return self


@dataclass(frozen=True)
class OrtHardwareDevice:
    type: OrtHardwareDeviceType
    vendor: str = ""
    vendor_id: int = 0
    device_id: int = 0
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class OrtEpDevice:
    ep_name: str
    device: OrtHardwareDevice
    ep_options: dict[str, str] = field(default_factory=dict)
    ep_vendor: str = "graphkiln"
    ep_metadata: dict[str, str] = field(default_factory=dict)


def get_ep_devices() -> list[OrtEpDevice]:
    """The processor, and then each GPU for each provider that it serves. To count GPUs opens them."""
    devices = [OrtEpDevice(CPU, OrtHardwareDevice(OrtHardwareDeviceType.CPU))]
    for name in get_available_providers():
        for number in range(gpu_count(name) if name != CPU else 0):
            hardware = OrtHardwareDevice(OrtHardwareDeviceType.GPU, *VENDORS[GPU_BACKENDS[name]], number)
            devices.append(OrtEpDevice(name, hardware, {"device_id": str(number)}))
    return devices
