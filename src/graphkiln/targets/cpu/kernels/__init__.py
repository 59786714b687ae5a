"""Which generator writes each kind of kernel."""

from collections.abc import Callable
from typing import Any

from graphkiln.planner.ir.kernels import (
    AttentionMerge,
    Bands,
    ForestWalk,
    Gemm,
    Kernel,
    LoopNest,
    Scan,
    ScatterUpdate,
    Sort,
    Suppression,
    TiledAttention,
)
from graphkiln.targets.cpu.codegen.frame import EmittedKernel
from graphkiln.targets.cpu.kernels.attention import emit_attention
from graphkiln.targets.cpu.kernels.attention.decode import emit_merge
from graphkiln.targets.cpu.kernels.bands import emit_bands
from graphkiln.targets.cpu.kernels.gemm import emit_gemm
from graphkiln.targets.cpu.kernels.loop_nest import emit_loop_nest
from graphkiln.targets.cpu.kernels.scan import emit_scan
from graphkiln.targets.cpu.kernels.scatter import emit_scatter
from graphkiln.targets.cpu.kernels.sort import emit_sort
from graphkiln.targets.cpu.kernels.suppression import emit_suppression
from graphkiln.targets.cpu.kernels.trees import emit_forest_walk
from graphkiln.targets.cpu.target import CpuTarget

_GENERATORS: dict[type[Kernel], Callable[[Any, CpuTarget], EmittedKernel]] = {
    LoopNest: emit_loop_nest,
    Gemm: emit_gemm,
    Bands: lambda kernel, target: emit_bands(kernel, target, emit),
    TiledAttention: emit_attention,
    AttentionMerge: emit_merge,
    ScatterUpdate: emit_scatter,
    Scan: emit_scan,
    Sort: emit_sort,
    ForestWalk: emit_forest_walk,
    Suppression: emit_suppression,
}


def emit(kernel: Kernel, target: CpuTarget) -> EmittedKernel:
    return _GENERATORS[type(kernel)](kernel, target)
