"""Which emitter writes each kind of kernel. None of them imports Triton."""

from collections.abc import Callable
from typing import Any

from graphkiln.planner.ir.kernels import Gemm, Kernel, LoopNest, Scan, ScatterUpdate, Sort, TiledAttention
from graphkiln.targets.gpu.kernels.attention import emit_attention
from graphkiln.targets.gpu.kernels.gemm import emit_gemm
from graphkiln.targets.gpu.kernels.loop_nest import emit_loop_nest
from graphkiln.targets.gpu.kernels.sequential import emit_scan, emit_scatter, emit_sort
from graphkiln.targets.gpu.source import TritonSource
from graphkiln.targets.gpu.target import Arch

_UNTILED: dict[type[Kernel], Callable[[Any], TritonSource]] = {
    LoopNest: emit_loop_nest,
    ScatterUpdate: emit_scatter,
    Scan: emit_scan,
    Sort: emit_sort,
}


def emit(kernel: Kernel, arch: Arch, precision: str = "fp32") -> list[TritonSource]:
    """The candidates for tuning, with the likeliest first. Some may not fit the GPU: `build.best` knows."""
    if isinstance(kernel, Gemm):
        return emit_gemm(kernel, arch, precision)
    if isinstance(kernel, TiledAttention):
        return emit_attention(kernel, arch, precision)
    return [_UNTILED[type(kernel)](kernel)]
