"""Measures how fast the machine can multiply and read, for the roofline."""

from dataclasses import replace

import numpy as np
from onnx import helper, numpy_helper

from graphkiln.cli.report.charts import Ceilings
from graphkiln.cli.report.profile import Group, Profile, profile_model
from graphkiln.ir.types import FLOAT32, INT8, UINT8, Array, DType, dtype_name
from graphkiln.planner.ir.kernels import Bands, Gemm
from graphkiln.planner.ir.plan import HostStep, Launch
from graphkiln.runtime.model import Model
from graphkiln.runtime.options import Options
from graphkiln.storage.files import ModelFiles
from graphkiln.targets.cpu.tools.roofline import cache_bandwidth, memory_bandwidth, peak_flops

GPU_GEMM_SIDE = 4096
GPU_COPIED_BYTES = {"cache": 8 << 20, "memory": 256 << 20}


def measure_ceilings(profile: Profile, options: Options) -> Ceilings:
    """There is one for each type that the model multiplies."""
    types = list(dict.fromkeys([FLOAT32, *map(operand_type, profile.timed)]))
    return _of_gpu(types, options) if options.target == "gpu" else _of_cpu(types, options.thread_count)


def operand_type(step: Launch | HostStep) -> DType:
    kernel = step.kernel if isinstance(step, Launch) else None
    if not isinstance(kernel := kernel.gemm if isinstance(kernel, Bands) else kernel, Gemm):
        return FLOAT32
    return (
        UINT8 if kernel.rhs.dtype == INT8 or (kernel.blocks and kernel.blocks.in_bytes) else kernel.lhs.dtype
    )


def _of_cpu(types: list[DType], threads: int) -> Ceilings:
    """The arithmetic is timed twice, since a machine drifts."""
    first = {dtype: peak_flops(threads, dtype) for dtype in types}
    reads = {"cache": cache_bandwidth(threads) / 1e9, "memory": memory_bandwidth(threads) / 1e9}
    flops = {dtype_name(dtype): max(rate, peak_flops(threads, dtype)) / 1e9 for dtype, rate in first.items()}
    return Ceilings(flops, reads)


def _of_gpu(types: list[DType], options: Options) -> Ceilings:
    """What the target's own kernels reach on a large GEMM, and on a copy."""
    flops, random = {}, np.random.default_rng(0)
    for dtype in types:
        x, weights = random.uniform(0, 9, (2, GPU_GEMM_SIDE, GPU_GEMM_SIDE)).astype(dtype)
        wide = "tf32" if options.precision == "tf32" else "fp32"
        precision = {"float16": "fp16", "bfloat16": "bf16"}.get(dtype.name, wide)
        operator = "MatMulInteger" if dtype == UINT8 else "MatMul"
        flops[dtype_name(dtype)] = _main_kernel(options, precision, operator, x, weights).gflop_per_s
    copies = {place: random.random(count // 4, np.float32) for place, count in GPU_COPIED_BYTES.items()}
    reads = {place: _main_kernel(options, "fp32", "Neg", x).gb_per_s for place, x in copies.items()}
    return Ceilings(flops, reads)


def _main_kernel(options: Options, precision: str, operator: str, x: Array, *weights: Array) -> Group:
    constants = [numpy_helper.from_array(array, "weights") for array in weights]
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", *(tensor.name for tensor in constants)], ["y"])],
        "ceiling",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_empty_tensor_value_info("y")],
        constants,
    )
    files = ModelFiles.open(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)]))
    model = Model(files, replace(options, precision=precision, dims={}, progress=None, throwaway=True))
    return max(profile_model(model, {"x": x}, 3).singles, key=lambda group: group.steps[0].flops)
