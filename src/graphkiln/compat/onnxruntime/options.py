"""Options. What only tunes ONNX Runtime is ignored; what we cannot honour is refused."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

from graphkiln.compat.calls import any_arguments
from graphkiln.compat.onnxruntime import errors
from graphkiln.compat.onnxruntime.devices import OrtEpDevice

REFUSED_ENTRIES = {
    "ep.context_enable": "0",
    "session.compile_only": "0",
    "session.disable_cpu_ep_fallback": "0",
    "session.gqa_value_layout": "BNSH",
}
"""The configuration entries that do more than tune, each with the only value that we can serve."""
DATA_FOLDER = "session.model_external_initializers_file_folder_path"
SAVED_DATA = "session.optimized_model_external_initializers_file_name"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class OrtAllocatorType(IntEnum):
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU = -1
    DEFAULT = 0


def ignore(*arguments: object, **keywords: object) -> None:
    """Accepted, and without effect."""


def _refused(what: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise errors.NotImplemented(f"graphkiln does not support {what}, which would change the results")

    return refuse


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"there is no configuration entry {key!r}")
    return entries[key]


@dataclass(slots=True, eq=False)
class SessionOptions:
    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    # The other attributes have no effect.
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    _entries: dict[str, str] = field(default_factory=dict)
    _providers: list[tuple[str, Any]] = field(default_factory=list)
    _sizes_by_name: dict[str, int] = field(default_factory=dict)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict)
    _initializers: dict[str, Any] = field(default_factory=dict, init=False)

    add_initializer = _refused("initializers from outside the model")
    add_external_initializers_from_files_in_memory = add_initializer
    register_custom_ops_library = _refused("libraries of custom operators")

    @any_arguments(errors.InvalidArgument)
    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        if len(names) != len(values):
            raise errors.InvalidArgument(f"there are {len(names)} names for {len(values)} initializers")
        self._initializers.update(zip(names, values))

    def add_session_config_entry(self, key: str, value: str) -> None:
        if REFUSED_ENTRIES.get(key, value) != value:
            raise errors.NotImplemented(f"graphkiln supports {key!r} only as {REFUSED_ENTRIES[key]!r}")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes_by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes_by_denotation[denotation.lower()] = size

    def add_provider(self, name: str, options: object = None) -> None:
        self._providers.append((name, options))

    def add_provider_for_devices(self, devices: Sequence[OrtEpDevice], options: dict[str, str]) -> None:
        """A session runs on one device: the first that can be served."""
        self._providers += [(device.ep_name, device.ep_options | options) for device in devices]

    def has_providers(self) -> bool:
        return bool(self._providers)


@dataclass(slots=True, eq=False)
class RunOptions:
    terminate: bool = False
    # The other attributes have no effect.
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    _entries: dict[str, str] = field(default_factory=dict)

    add_active_adapter = _refused("LoRA adapters")

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)
