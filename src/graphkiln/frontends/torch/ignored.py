"""Some of the exporter's translations take an argument that matters, and never read it."""

import dis
import functools
import inspect
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.onnx._internal.exporter._dispatching import dispatch
from torch.onnx._internal.exporter._registration import ONNXRegistry

from graphkiln.errors import UnsupportedError
from graphkiln.frontends.torch.blame import blame, named_arguments, nodes_of

_HARMLESS = {
    *("layout", "device", "pin_memory", "memory_format", "non_blocking", "cudnn_enable", "cudnn_enabled"),
    *("scale_grad_by_freq", "sparse", "sparse_grad", "implicit", "path", "sorted", "stable"),
    *("return_complex", "return_counts", "return_inverse", "assert_msg"),
}
"""Arguments that say where or how a result is computed, or concern gradients. They change no value."""
_HARMLESS_IN = {
    "embedding": {"padding_idx"},
    "empty_strided": {"stride"},
    "new_empty_strided": {"stride"},
    "multinomial": {"replacement"},
    "native_group_norm": {"C", "HxW"},
    "repeat_interleave": {"output_size"},
}


def refuse_ignored_arguments(program: ExportedProgram, registry: ONNXRegistry) -> None:
    for node in nodes_of(program):
        if isinstance(node.target, torch._ops.OpOverload) and (translation := dispatch(node, registry)[0]):
            defaults = {each.name: each.default_value for each in node.target._schema.arguments}
            ignored = _unread(translation) - _HARMLESS - _HARMLESS_IN.get(node.target._opname, set())
            for name, value in named_arguments(node).items():
                if name in ignored and value != defaults[name]:
                    raise UnsupportedError(f"{blame(node)} is not supported with its argument {name}")


@functools.cache
def _unread(translation: Any) -> set[str]:
    function = getattr(translation, "func", None) or getattr(translation, "function", translation)
    code = function.__code__
    loads = (step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname)
    read = {name for names in loads for name in ([names] if isinstance(names, str) else names)}
    return {*inspect.signature(function).parameters} - read - {*code.co_cellvars}
