"""Stand-ins for the bindings of both vendors. Like a GPU, they have done the work only after a wait.

Kernels run in the interpreter, with the arguments that are read from the pointers which a launch passes.
"""

import ctypes
import enum
import sys
import threading
from collections import Counter
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

from graphkiln.targets.gpu.source import CodeObject
from graphkiln.targets.memory import address_of, aligned_bytes
from support.systems import triton_toolchain

Status = enum.IntEnum("Status", {"SUCCESS": 0, "OUT_OF_MEMORY": 2, "NO_DEVICE": 100, "ILLEGAL_ADDRESS": 700})
STREAM, RELAXED, SHARED_BYTES = 0x5000, "relaxed", 60_000


class MockGpu:
    """Its methods have the names of the bindings' functions, less their prefix."""

    sms = 100

    def __init__(self, monkeypatch):
        self.calls, self.refusals, self.memory, self.codes, self.launched = Counter(), {}, {}, [], []
        self.queues, self.recording, self.of_thread, self.ordinals = {}, None, threading.local(), set()
        monkeypatch.setattr(triton_toolchain(), "build", self.build)
        monkeypatch.setitem(sys.modules, self.module, SimpleNamespace(**{self.member: self}))

    @property
    def is_current(self):
        return getattr(self.of_thread, "depth", 0) > 0

    def push(self, ordinal):
        self.ordinals.add(ordinal)
        self.of_thread.depth = getattr(self.of_thread, "depth", 0) + 1

    def pop(self):
        self.of_thread.depth -= 1

    def build(self, code, arch):
        self.codes.append(code)
        name, warps = f"{code.name}_", code.warps * arch.warp_size
        return CodeObject(name, b"%d" % self.codes.index(code), warps, SHARED_BYTES, 0)

    def __getattr__(self, name):
        if not name.startswith(self.prefix) or name.endswith("_v2"):
            raise AttributeError(name)
        return partial(self.call, name.removeprefix(self.prefix))

    def call(self, name, *args):
        self.calls[name] += 1
        assert self.is_current or name.startswith(self.without_context), f"{name} needs the GPU to be current"
        assert self.recording is None or name.endswith(("LaunchKernel", "EndCapture")), f"{name} in a capture"
        if name in self.refusals:
            return self.refusals[name], None
        result = getattr(self, name)(*args)
        return (Status.SUCCESS,) if result is None else (Status.SUCCESS, result)

    def enqueue(self, stream, work):
        (self.queues[stream] if self.recording is None else self.recording).append(work)

    def Init(self, flags):
        assert flags == 0

    def StreamCreate(self, flags):
        self.queues[stream := STREAM + len(self.queues)] = []
        return stream

    def StreamSynchronize(self, stream):
        while self.queues[stream]:
            self.queues[stream].pop(0)()

    def CtxSynchronize(self):
        for stream in self.queues:
            self.StreamSynchronize(stream)

    def MemAlloc(self, count):
        assert count > 0
        block = aligned_bytes(count)
        block[:] = 0xFF
        self.memory[address_of(block)] = block
        return address_of(block)

    def MemFree(self, address):
        assert not any(self.queues.values())
        del self.memory[address]

    def MemcpyAsync(self, destination, source, count, stream):
        assert any(
            a <= b and b + count <= a + m.size for a, m in self.memory.items() for b in (source, destination)
        )
        self.enqueue(stream, partial(ctypes.memmove, destination, source, count))

    def ModuleLoadData(self, image):
        return self.codes[int(image)]

    def ModuleGetFunction(self, code, name):
        assert name == f"{code.name}_".encode()
        from graphkiln.targets.gpu.toolchain.interpret import interpreted  # It imports Triton.

        return SimpleNamespace(code=code, run=interpreted(code), shared_bytes=self.shared_bytes)

    def ModuleUnload(self, module):
        assert not any(self.queues.values())

    def LaunchKernel(self, function, x, y, z, threads, rows, layers, shared_bytes, stream, pointers, extra):
        assert extra == 0
        self.enqueue(stream, self.work(function, x, y, z, threads, rows, layers, shared_bytes, pointers))

    def work(self, function, x, y, z, threads, rows, layers, shared_bytes, pointers):
        code = function.code
        assert x > 0 and (y, z, threads, rows, layers) == (1, 1, code.warps * self.warp_size, 1, 1)
        assert SHARED_BYTES == shared_bytes <= function.shared_bytes
        addresses = (ctypes.c_void_p * (len(code.parameters) + 2)).from_address(pointers)
        *arguments, scratch, profile = (ctypes.c_int64.from_address(address).value for address in addresses)
        assert (scratch, profile) == (0, 0)
        assert all(value % 16 == 0 for value, type_ in zip(arguments, code.parameters) if "*" in type_)
        return partial(self.execute, function, x, arguments)

    def execute(self, function, count, arguments):
        self.launched.append(function.code)
        function.run(count, arguments)

    def StreamBeginCapture(self, stream, mode):
        assert mode == RELAXED
        self.recording = []

    def StreamEndCapture(self, stream):
        recording, self.recording = self.recording, None
        return recording

    def GraphInstantiate(self, recording, flags):
        return list(recording)

    def GraphDestroy(self, recording):
        recording[:] = [None]

    def GraphLaunch(self, graph, stream):
        for work in graph:
            self.enqueue(stream, work)

    GraphExecDestroy = GraphDestroy


class Nvidia(MockGpu):
    module, member, prefix, arch, dlpack_type = "cuda.bindings", "driver", "cu", "sm_90", 2
    warp_size, shared_bytes, without_context = 32, 48 << 10, ("Init", "Device", "Driver", "CtxPush")
    version, CUDA_KERNEL_NODE_PARAMS, CUgraphEdgeData = 13000, SimpleNamespace, SimpleNamespace
    CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC = 1
    CUgraphDependencyType = SimpleNamespace(CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC=1)
    CUfunction_attribute = SimpleNamespace(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES="shared_bytes")
    CUdevice_attribute = SimpleNamespace(
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR=0,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR=1,
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT=2,
    )
    DeviceGet = DevicePrimaryCtxRetain = staticmethod(int)
    FuncSetAttribute, CtxPushCurrent, CtxPopCurrent = staticmethod(setattr), MockGpu.push, MockGpu.pop

    def DriverGetVersion(self):
        return self.version

    def DeviceGetAttribute(self, attribute, ordinal):
        return (*divmod(int(self.arch[3:]), 10), self.sms)[attribute]

    def DeviceGetName(self, length, ordinal):
        return b"a green GPU\0".ljust(length)

    def GraphCreate(self, flags):
        return []

    def GraphAddKernelNode(self, graph, before, count, node):
        shape = (getattr(node, f"{part}Dim{axis}") for part in ("grid", "block") for axis in "XYZ")
        graph.append(work := self.work(node.func, *shape, node.sharedMemBytes, node.kernelParams))
        assert len(before) == count
        work.follows = list(before)
        return work

    def GraphAddDependencies(self, graph, earlier, later, edges, count):
        assert (edges[0].from_port, edges[0].type, count) == (1, 1, 1) and self.version >= 12030
        assert "await_previous_launch" in later[0].args[0].code.source
        later[0].follows += earlier

    def GraphInstantiate(self, graph, flags):
        assert all(later.follows == [earlier] for earlier, later in pairwise(graph))
        return list(graph)


class Amd(MockGpu):
    module, member, prefix, arch, dlpack_type = "hip", "hip", "hip", "gfx942", 10
    warp_size, shared_bytes = 64, 64 << 10
    without_context = "Init", "GetDevice", "SetDevice"
    hipStreamCaptureMode = SimpleNamespace(hipStreamCaptureModeRelaxed=RELAXED)
    hipMemcpyKind = SimpleNamespace(hipMemcpyDefault="either way")
    Malloc, Free, DeviceSynchronize = MockGpu.MemAlloc, MockGpu.MemFree, MockGpu.CtxSynchronize
    ModuleLaunchKernel, GraphInstantiateWithFlags = MockGpu.LaunchKernel, MockGpu.GraphInstantiate
    StreamCreateWithFlags = MockGpu.StreamCreate

    def GetDeviceProperties(self, ordinal):
        return SimpleNamespace(
            name="a red GPU", gcnArchName=f"{self.arch}:sramecc+:xnack-", multiProcessorCount=self.sms
        )

    def GetDevice(self):
        return "another"

    def SetDevice(self, ordinal):
        self.pop() if ordinal == "another" else self.push(ordinal)

    def MemcpyAsync(self, destination, source, count, kind, stream):
        assert kind == "either way"
        super().MemcpyAsync(destination, source, count, stream)
