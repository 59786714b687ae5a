"""Stand-ins for the bindings of both vendors. Like a GPU, they have done the work only after a wait.

Kernels run in the interpreter, with the arguments that are read from the pointers which a launch passes.
"""

import ctypes
import enum
import sys
from collections import Counter
from functools import partial
from types import SimpleNamespace

from graphkiln.targets.gpu.source import CodeObject
from graphkiln.targets.gpu.toolchain import build
from graphkiln.targets.gpu.toolchain.interpret import interpreted
from graphkiln.targets.memory import address_of, aligned_bytes

Status = enum.IntEnum("Status", {"SUCCESS": 0, "OUT_OF_MEMORY": 2, "NO_DEVICE": 100, "ILLEGAL_ADDRESS": 700})
STREAM, RELAXED, SHARED_BYTES = 0x5000, "relaxed", 60_000


class MockGpu:
    """Its methods have the names of the bindings' functions, less their prefix."""

    def __init__(self, monkeypatch):
        self.calls, self.refusals, self.memory, self.codes, self.launched = Counter(), {}, {}, [], []
        self.queue, self.recording, self.is_current = [], None, False
        monkeypatch.setattr(build, "build", self.build)
        monkeypatch.setitem(sys.modules, self.module, SimpleNamespace(**{self.member: self}))

    def build(self, code, arch):
        self.codes.append(code)
        name, warps = f"{code.name}_", code.warps * arch.warp_size
        return CodeObject(name, b"%d" % self.codes.index(code), warps, SHARED_BYTES, 0)

    def __getattr__(self, name):
        if not name.startswith(self.prefix):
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
        assert stream == STREAM
        (self.queue if self.recording is None else self.recording).append(work)

    def Init(self, flags):
        assert flags == 0

    def StreamSynchronize(self, stream=STREAM):
        while self.queue:
            self.queue.pop(0)()

    def MemAlloc(self, count):
        assert count > 0
        block = aligned_bytes(count)
        block[:] = 0xFF
        self.memory[address_of(block)] = block
        return address_of(block)

    def MemFree(self, address):
        assert not self.queue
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
        return SimpleNamespace(code=code, run=interpreted(code), shared_bytes=self.shared_bytes)

    def ModuleUnload(self, module):
        assert not self.queue

    def LaunchKernel(self, function, x, y, z, threads, rows, layers, shared_bytes, stream, pointers, extra):
        code = function.code
        assert x > 0 and (y, z, threads, rows, layers, extra) == (1, 1, code.warps * self.warp_size, 1, 1, 0)
        assert SHARED_BYTES == shared_bytes <= function.shared_bytes
        addresses = (ctypes.c_void_p * (len(code.parameters) + 2)).from_address(pointers)
        *arguments, scratch, profile = (ctypes.c_int64.from_address(address).value for address in addresses)
        assert (scratch, profile) == (0, 0)
        assert all(value % 16 == 0 for value, type_ in zip(arguments, code.parameters) if "*" in type_)
        self.enqueue(stream, partial(self.execute, function, x, arguments))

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
    warp_size, shared_bytes, without_context = 32, 48 << 10, ("Init", "Device", "CtxPush")
    CUstreamCaptureMode = SimpleNamespace(CU_STREAM_CAPTURE_MODE_RELAXED=RELAXED)
    CUfunction_attribute = SimpleNamespace(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES="shared_bytes")
    CUdevice_attribute = SimpleNamespace(
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR=0, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR=1
    )
    DeviceGet = DevicePrimaryCtxRetain = staticmethod(int)
    FuncSetAttribute, CtxSynchronize = staticmethod(setattr), MockGpu.StreamSynchronize

    def DeviceGetAttribute(self, attribute, ordinal):
        return divmod(int(self.arch[3:]), 10)[attribute]

    def DeviceGetName(self, length, ordinal):
        return b"a green GPU\0".ljust(length)

    def StreamCreate(self, flags):
        return STREAM

    def CtxPushCurrent(self, context):
        self.is_current = True

    def CtxPopCurrent(self):
        self.is_current = False


class Amd(MockGpu):
    module, member, prefix, arch, dlpack_type = "hip", "hip", "hip", "gfx942", 10
    warp_size, shared_bytes = 64, 64 << 10
    without_context = "Init", "GetDevice", "SetDevice"
    hipStreamCaptureMode = SimpleNamespace(hipStreamCaptureModeRelaxed=RELAXED)
    hipMemcpyKind = SimpleNamespace(hipMemcpyDefault="either way")
    Malloc, Free, DeviceSynchronize = MockGpu.MemAlloc, MockGpu.MemFree, MockGpu.StreamSynchronize
    ModuleLaunchKernel, GraphInstantiateWithFlags = MockGpu.LaunchKernel, MockGpu.GraphInstantiate
    StreamCreateWithFlags = Nvidia.StreamCreate

    def GetDeviceProperties(self, ordinal):
        return SimpleNamespace(name="a red GPU", gcnArchName=f"{self.arch}:sramecc+:xnack-")

    def GetDevice(self):
        return 0 if self.is_current else 1

    def SetDevice(self, ordinal):
        self.is_current = ordinal == 0

    def MemcpyAsync(self, destination, source, count, kind, stream):
        assert kind == "either way"
        super().MemcpyAsync(destination, source, count, stream)
