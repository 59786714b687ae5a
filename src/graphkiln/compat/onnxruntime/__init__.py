"""graphkiln with the Python API of ONNX Runtime: `import graphkiln.compat.onnxruntime as ort`."""

from graphkiln.compat.onnxruntime.descriptions import ModelMetadata, NodeArg
from graphkiln.compat.onnxruntime.devices import (
    OrtDevice,
    OrtEpDevice,
    OrtHardwareDevice,
    OrtHardwareDeviceType,
    get_ep_devices,
)
from graphkiln.compat.onnxruntime.imports import find_subpackage as __getattr__  # noqa: F401
from graphkiln.compat.onnxruntime.imports import install
from graphkiln.compat.onnxruntime.native import SessionIOBinding
from graphkiln.compat.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtAllocatorType,
    OrtMemType,
    RunOptions,
    SessionOptions,
    ignore,
)
from graphkiln.compat.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from graphkiln.compat.onnxruntime.session import InferenceSession, set_seed
from graphkiln.compat.onnxruntime.values import IOBinding, OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtEpDevice",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
    "create_and_register_allocator",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_ep_devices",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]

__version__ = "1.32.0"
"""The release whose API this follows. Clients choose what to call by it."""

disable_telemetry_events = enable_telemetry_events = preload_dlls = ignore
set_default_logger_severity = set_default_logger_verbosity = set_global_thread_pool_sizes = ignore
create_and_register_allocator = OrtArenaCfg = OrtMemoryInfo = ignore


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"graphkiln, standing in for ONNX Runtime {__version__}"
