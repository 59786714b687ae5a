"""NVIDIA's and AMD's drivers, through the vendors' own bindings."""

import ctypes
import struct
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from graphkiln.errors import Error, needs_extra
from graphkiln.targets.gpu.runtime.binary import Candidate
from graphkiln.targets.gpu.runtime.drivers import Call, Driver, OutOfMemory

OUT_OF_MEMORY = 2
NON_BLOCKING = 1
"""Such a stream does not wait for the default one. Both vendors give these two the same numbers."""
HIDDEN_ARGUMENTS = 0, 0
"""Triton gives each kernel two more pointers, to memory that ours do not use."""
MAX_ARGUMENTS = 4096
PROGRAMMATIC_EDGES_SINCE = 12030
"""CUDA 12.3."""


class _Queue:
    """A thread's stream, and the memory in which it lays out the arguments of a launch."""

    def __init__(self, stream: Any) -> None:
        self.stream, self._values = stream, (ctypes.c_int64 * MAX_ARGUMENTS)()
        start = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * MAX_ARGUMENTS)(*range(start, start + 8 * MAX_ARGUMENTS, 8))

    def lay_out(self, arguments: Sequence[int]) -> int:
        """Where the address of each one is, which is how both vendors take them. They copy them at once."""
        struct.pack_into(
            f"{len(arguments) + len(HIDDEN_ARGUMENTS)}q", self._values, 0, *arguments, *HIDDEN_ARGUMENTS
        )
        return ctypes.addressof(self._pointers)


class _Vendor(Driver):
    """HIP follows CUDA so closely that most calls differ only in the prefix of their names."""

    maker: str
    _prefix: str
    _api: Any
    _launch_name: str
    _new_stream_name: str

    def __init__(self) -> None:
        self._of_thread = threading.local()
        self._spare_streams: list[Any] = []
        """Those of threads that have ended."""

    @property
    def _queue(self) -> _Queue:
        if not hasattr(self._of_thread, "queue"):
            try:
                stream = self._spare_streams.pop()
            except IndexError:
                stream = self._call(self._new_stream_name, NON_BLOCKING)
            self._of_thread.queue = _Queue(stream)
            weakref.finalize(self._of_thread.queue, self._spare_streams.append, stream)
        queue: _Queue = self._of_thread.queue
        return queue

    @property
    def dlpack_stream(self) -> int:
        return int(self._queue.stream)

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
        queue, shape = (
            self._queue,
            (call.programs, 1, 1, call.candidate.threads, 1, 1, call.candidate.shared_bytes),
        )
        self._call(self._launch_name, call.function, *shape, queue.stream, queue.lay_out(call.arguments), 0)

    def replay(self, graph: Any) -> None:
        self._call("GraphLaunch", graph, self._queue.stream)

    def discard(self, graph: Any) -> None:
        self._call("GraphExecDestroy", graph)


class Cuda(_Vendor):
    maker, _prefix = "NVIDIA", "cu"
    _launch_name, _new_stream_name = "LaunchKernel", "StreamCreate"

    def __init__(self, number: int) -> None:
        super().__init__()
        with needs_extra("gpu", "its driver"):
            from cuda.bindings import driver
        self._api = driver
        self._call("Init", 0)
        ordinal, ask = self._call("DeviceGet", number), driver.CUdevice_attribute
        major = self._call("DeviceGetAttribute", ask.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, ordinal)
        minor = self._call("DeviceGetAttribute", ask.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, ordinal)
        self.name = self._call("DeviceGetName", 256, ordinal).partition(b"\0")[0].decode()
        self.arch = f"sm_{major}{minor}"
        self.sms = self._call("DeviceGetAttribute", ask.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, ordinal)
        self._context = self._call("DevicePrimaryCtxRetain", ordinal)  # PyTorch's and CuPy's memory is in it.
        self._has_programmatic_edges = self._call("DriverGetVersion") >= PROGRAMMATIC_EDGES_SINCE
        self.dlpack_device = 2, number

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
        self._call("MemcpyAsync", destination, source, count, self._queue.stream)

    def wait(self, all_streams: bool = False) -> None:
        self._call("CtxSynchronize") if all_streams else self._call("StreamSynchronize", self._queue.stream)

    def load(self, candidate: Candidate, code_object: bytes) -> tuple[Any, Any]:
        """A kernel has to ask for more than 48 KiB of shared memory."""
        module, function = super().load(candidate, code_object)
        limit = self._api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call("FuncSetAttribute", function, limit, candidate.shared_bytes)
        return module, function

    def make_graph(self, calls: Sequence[Call]) -> Any:
        """It is built node by node. While a stream is captured, no library may wait for the whole GPU."""
        recording, node = self._call("GraphCreate", 0), self._api.CUDA_KERNEL_NODE_PARAMS()
        node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
        try:
            nodes: list[Any] = []
            for call in calls:
                node.func, node.kernelParams = call.function, self._queue.lay_out(call.arguments)
                node.gridDimX, node.blockDimX = call.programs, call.candidate.threads
                node.sharedMemBytes = call.candidate.shared_bytes
                may_overlap = self._has_programmatic_edges and call.candidate.code.may_start_early
                before = [] if may_overlap else nodes[-1:]
                nodes.append(self._call("GraphAddKernelNode", recording, before, len(before), node))
                if may_overlap and nodes[1:]:
                    self._let_overlap(recording, *nodes[-2:])
            return self._call("GraphInstantiate", recording, 0)
        finally:
            self._call("GraphDestroy", recording)

    def _let_overlap(self, recording: Any, earlier: Any, later: Any) -> None:
        edge = self._api.CUgraphEdgeData()
        edge.from_port = self._api.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        edge.type = self._api.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        suffix = "_v2" if hasattr(self._api, "cuGraphAddDependencies_v2") else ""  # CUDA 13 has dropped it.
        self._call(f"GraphAddDependencies{suffix}", recording, [earlier], [later], [edge], 1)


class Hip(_Vendor):
    maker, _prefix = "AMD", "hip"
    _launch_name, _new_stream_name = "ModuleLaunchKernel", "StreamCreateWithFlags"

    def __init__(self, number: int) -> None:
        super().__init__()
        with needs_extra("amd", "its driver"):
            from hip import hip
        self._api, self._number = hip, number
        self._call("Init", 0)
        facts = self._call("GetDeviceProperties", number)
        self.name, self.arch = facts.name, facts.gcnArchName.partition(":")[0]
        self.sms, self.dlpack_device = facts.multiProcessorCount, (10, number)

    @contextmanager
    def current(self) -> Iterator[None]:
        before = self._call("GetDevice")
        self._call("SetDevice", self._number)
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
        self._call("MemcpyAsync", destination, source, count, kind, self._queue.stream)

    def wait(self, all_streams: bool = False) -> None:
        self._call("DeviceSynchronize") if all_streams else self._call(
            "StreamSynchronize", self._queue.stream
        )

    def make_graph(self, calls: Sequence[Call]) -> Any:
        """In the relaxed mode of capture, other threads may go on using the GPU."""
        stream = self._queue.stream
        self._call("StreamBeginCapture", stream, self._api.hipStreamCaptureMode.hipStreamCaptureModeRelaxed)
        try:
            for call in calls:
                self.launch(call)
        finally:
            recording = self._call("StreamEndCapture", stream)
        try:
            return self._call("GraphInstantiateWithFlags", recording, 0)
        finally:
            self._call("GraphDestroy", recording)
