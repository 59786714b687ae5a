"""graphkiln with the Python API of MIGraphX: `import graphkiln.compat.migraphx as migraphx`."""

from graphkiln.compat.migraphx.arguments import (
    allocate_gpu,
    argument,
    argument_from_pointer,
    create_argument,
    fill_argument,
    from_gpu,
    generate_argument,
    gpu_sync,
    to_gpu,
)
from graphkiln.compat.migraphx.fp8 import autocast_fp8, quantize_fp8
from graphkiln.compat.migraphx.instructions import instruction_ref, op
from graphkiln.compat.migraphx.loading import (
    load,
    load_buffer,
    parse_onnx,
    parse_onnx_buffer,
    save,
    save_buffer,
)
from graphkiln.compat.migraphx.programs import module, program, target
from graphkiln.compat.migraphx.quantizing import quantize_bf16, quantize_fp16, quantize_int8
from graphkiln.compat.migraphx.shapes import shape
from graphkiln.compat.migraphx.tensorflow import parse_tf
from graphkiln.frontends.onnx import operator_names

__all__ = [
    "allocate_gpu",
    "argument",
    "argument_from_pointer",
    "autocast_fp8",
    "create_argument",
    "fill_argument",
    "from_gpu",
    "generate_argument",
    "get_onnx_operators",
    "get_target",
    "gpu_sync",
    "instruction_ref",
    "load",
    "load_buffer",
    "module",
    "op",
    "parse_onnx",
    "parse_onnx_buffer",
    "parse_tf",
    "program",
    "quantize_bf16",
    "quantize_fp8",
    "quantize_fp16",
    "quantize_int8",
    "save",
    "save_buffer",
    "shape",
    "target",
    "to_gpu",
]

__version__ = "2.16.0"
"""The release whose API this follows."""

get_onnx_operators = operator_names
get_target = target
