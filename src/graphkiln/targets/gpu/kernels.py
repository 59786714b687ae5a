"""Which emitter writes each kind of kernel. None of them imports Triton."""

from collections.abc import Callable
from typing import Any

from graphkiln.planner.ir.kernels import Kernel, Nest, Product, RunningFold, Sort, TiledAttention, Update
from graphkiln.targets.gpu.arch import Arch
from graphkiln.targets.gpu.attention import emit_attention
from graphkiln.targets.gpu.code import Code
from graphkiln.targets.gpu.nest import emit_nest
from graphkiln.targets.gpu.product import emit_product
from graphkiln.targets.gpu.sequential import emit_running_fold, emit_sort, emit_update

_UNTILED: dict[type[Kernel], Callable[[Any], Code]] = {
    Nest: emit_nest,
    Update: emit_update,
    RunningFold: emit_running_fold,
    Sort: emit_sort,
}


def emit(kernel: Kernel, arch: Arch, precision: str = "fp32") -> list[Code]:
    """The candidates for tuning, with the likeliest first. Some may not fit the card: `build.best` knows."""
    if isinstance(kernel, Product):
        return emit_product(kernel, arch, precision)
    if isinstance(kernel, TiledAttention):
        return emit_attention(kernel, arch, precision)
    return [_UNTILED[type(kernel)](kernel)]
