"""NVIDIA's and AMD's drivers, through the vendors' own bindings."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from graphkiln.errors import Error, needs_extra
from graphkiln.targets.gpu.runtime.binary import Candidate
from graphkiln.targets.gpu.runtime.drivers import Call, Driver, OutOfMemory

OUT_OF_MEMORY = 2
NON_BLOCKING = 1
"""Such a stream does not wait for the default one. Both vendors give these two the same numbers."""


class _Vendor(Driver):
    """HIP follows CUDA so closely that most calls differ only in the prefix of their names."""

    maker: str
    _prefix: str
    _api: Any
    _stream: Any
    _capture_mode: Any
    """The relaxed one, in which other threads may go on using the GPU."""
    _launch_name: str
    _instantiate_name: str

    def _call(self, name: str, *args: object) -> Any:
        """Each function of the bindings returns a status, and then its result if it has one."""
        status, *results = getattr(self._api, self._prefix + name)(*args)
        if int(status):
            kind = OutOfMemory if int(status) == OUT_OF_MEMORY else Error
            raise kind(f"the GPU's driver answered {self._prefix}{name} with {status.name}")
        return results[0] if results else None

    def load(self, candidate: Candidate, code_object: bytes) -> tuple[Any, Any]:
        module = self._call("ModuleLoadData", code_object)
        return module, self._call("ModuleGetFunction", module, candidate.entry.encode())

    def unload(self, module: Any) -> None:
        self._call("ModuleUnload", module)

    def launch(self, call: Call) -> None:
        shape = call.count, 1, 1, call.candidate.threads, 1, 1, call.candidate.shared_bytes
        self._call(self._launch_name, call.function, *shape, self._stream, ctypes.addressof(call.pointers), 0)

    def capture(self, calls: Sequence[Call]) -> Any:
        self._call("StreamBeginCapture", self._stream, self._capture_mode)
        try:
            for call in calls:
                self.launch(call)
        finally:
            recording = self._call("StreamEndCapture", self._stream)
        try:
            return self._call(self._instantiate_name, recording, 0)
        finally:
            self._call("GraphDestroy", recording)

    def replay(self, graph: Any) -> None:
        self._call("GraphLaunch", graph, self._stream)

    def discard(self, graph: Any) -> None:
        self._call("GraphExecDestroy", graph)


class Cuda(_Vendor):
    maker, _prefix = "NVIDIA", "cu"
    _launch_name, _instantiate_name = "LaunchKernel", "GraphInstantiate"

    def __init__(self) -> None:
        with needs_extra("gpu", "its driver"):
            from cuda.bindings import driver
        self._api, self._capture_mode = driver, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._call("Init", 0)
        ordinal, ask = self._call("DeviceGet", 0), driver.CUdevice_attribute
        major = self._call("DeviceGetAttribute", ask.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, ordinal)
        minor = self._call("DeviceGetAttribute", ask.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, ordinal)
        self.name = self._call("DeviceGetName", 256, ordinal).partition(b"\0")[0].decode()
        self.arch = f"sm_{major}{minor}"
        self._context = self._call("DevicePrimaryCtxRetain", ordinal)  # PyTorch's and CuPy's memory is in it.
        with self.current():
            self._stream = self._call("StreamCreate", NON_BLOCKING)
        self.dlpack_device, self.dlpack_stream = (2, 0), int(self._stream)

    @contextmanager
    def current(self) -> Iterator[None]:
        self._call("CtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._call("CtxPopCurrent")

    def allocate(self, count: int) -> int:
        return int(self._call("MemAlloc", count))

    def free(self, address: int) -> None:
        self._call("MemFree", address)

    def copy(self, destination: int, source: int, count: int) -> None:
        self._call("MemcpyAsync", destination, source, count, self._stream)

    def wait(self, all_streams: bool = False) -> None:
        self._call("CtxSynchronize") if all_streams else self._call("StreamSynchronize", self._stream)

    def load(self, candidate: Candidate, code_object: bytes) -> tuple[Any, Any]:
        """A kernel has to ask for more than 48 KiB of shared memory."""
        module, function = super().load(candidate, code_object)
        limit = self._api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call("FuncSetAttribute", function, limit, candidate.shared_bytes)
        return module, function


class Hip(_Vendor):
    maker, _prefix = "AMD", "hip"
    _launch_name, _instantiate_name = "ModuleLaunchKernel", "GraphInstantiateWithFlags"

    def __init__(self) -> None:
        with needs_extra("amd", "its driver"):
            from hip import hip
        self._api, self._capture_mode = hip, hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed
        self._call("Init", 0)
        ordinal = self._call("GetDeviceProperties", 0)
        self.name, self.arch = ordinal.name, ordinal.gcnArchName.partition(":")[0]
        with self.current():
            self._stream = self._call("StreamCreateWithFlags", NON_BLOCKING)
        self.dlpack_device, self.dlpack_stream = (10, 0), int(self._stream)

    @contextmanager
    def current(self) -> Iterator[None]:
        before = self._call("GetDevice")
        self._call("SetDevice", 0)
        try:
            yield
        finally:
            self._call("SetDevice", before)

    def allocate(self, count: int) -> int:
        return int(self._call("Malloc", count))

    def free(self, address: int) -> None:
        self._call("Free", address)

    def copy(self, destination: int, source: int, count: int) -> None:
        kind = self._api.hipMemcpyKind.hipMemcpyDefault
        self._call("MemcpyAsync", destination, source, count, kind, self._stream)

    def wait(self, all_streams: bool = False) -> None:
        self._call("DeviceSynchronize") if all_streams else self._call("StreamSynchronize", self._stream)
