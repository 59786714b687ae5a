"""Which emitter writes each kind of kernel. None of them imports Triton."""

from collections.abc import Callable
from typing import Any

from graphkiln.planner.ir.kernels import (
    Gemm,
    Kernel,
    LoopNest,
    Scan,
    ScatterUpdate,
    SideBySide,
    Sort,
    TiledAttention,
)
from graphkiln.targets.gpu.codegen.scope import BlockScope, Flavour
from graphkiln.targets.gpu.kernels.attention import attention_schedules, emit_attention
from graphkiln.targets.gpu.kernels.gemm import emit_gemm, gemm_schedules
from graphkiln.targets.gpu.kernels.loop_nest import emit_loop_nest
from graphkiln.targets.gpu.kernels.sequential import emit_scan, emit_scatter, emit_sort
from graphkiln.targets.gpu.schedule import TileSchedule
from graphkiln.targets.gpu.source import TritonSource

_UNTILED: dict[type[Kernel], Callable[[Any, BlockScope], None]] = {
    LoopNest: emit_loop_nest,
    ScatterUpdate: emit_scatter,
    Scan: emit_scan,
    Sort: emit_sort,
}


def schedules(kernel: Kernel, flavour: Flavour) -> list[TileSchedule]:
    """All that the architecture's tiles offer. A kernel without tiles has none to choose from."""
    if isinstance(kernel, Gemm):
        return list(dict.fromkeys(gemm_schedules(kernel, flavour)))
    if isinstance(kernel, TiledAttention):
        return list(dict.fromkeys(attention_schedules(kernel, flavour)))
    return []


def emit(kernel: Kernel, schedule: TileSchedule | None, flavour: Flavour) -> TritonSource:
    if schedule is None:
        root = BlockScope(kernel, flavour)
        if isinstance(kernel, SideBySide):
            for member in kernel.members:
                _UNTILED[type(member)](member, root.more_programs(emit(member, None, flavour).programs))
        else:
            _UNTILED[type(kernel)](kernel, root)
        return root.code()
    if isinstance(kernel, Gemm):
        return emit_gemm(kernel, schedule, flavour)
    assert isinstance(kernel, TiledAttention)
    return emit_attention(kernel, schedule, flavour)
