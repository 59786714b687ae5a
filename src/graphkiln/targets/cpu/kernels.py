"""Which generator writes each kind of kernel."""

from collections.abc import Callable
from typing import Any

from graphkiln.planner.ir.kernels import Gemm, Kernel, LoopNest, Scan, ScatterUpdate, Sort, TiledAttention
from graphkiln.targets.cpu.attention import emit_attention
from graphkiln.targets.cpu.frame import Code
from graphkiln.targets.cpu.isa import Isa
from graphkiln.targets.cpu.nest import emit_loop_nest
from graphkiln.targets.cpu.product import emit_gemm
from graphkiln.targets.cpu.sequential import emit_scan, emit_scatter, emit_sort

_GENERATORS: dict[type[Kernel], Callable[[Any, Isa], Code]] = {
    LoopNest: emit_loop_nest,
    Gemm: emit_gemm,
    TiledAttention: emit_attention,
    ScatterUpdate: emit_scatter,
    Scan: emit_scan,
    Sort: emit_sort,
}


def emit(kernel: Kernel, isa: Isa) -> Code:
    return _GENERATORS[type(kernel)](kernel, isa)
