"""Which generator writes each kind of kernel."""

from collections.abc import Callable
from typing import Any

from graphkiln.planner.ir.kernels import Kernel, Nest, Product, RunningFold, Sort, TiledAttention, Update
from graphkiln.targets.cpu.attention import emit_attention
from graphkiln.targets.cpu.frame import Code
from graphkiln.targets.cpu.isa import Isa
from graphkiln.targets.cpu.nest import emit_nest
from graphkiln.targets.cpu.product import emit_product
from graphkiln.targets.cpu.sequential import emit_running_fold, emit_sort, emit_update

_GENERATORS: dict[type[Kernel], Callable[[Any, Isa], Code]] = {
    Nest: emit_nest,
    Product: emit_product,
    TiledAttention: emit_attention,
    Update: emit_update,
    RunningFold: emit_running_fold,
    Sort: emit_sort,
}


def emit(kernel: Kernel, isa: Isa) -> Code:
    return _GENERATORS[type(kernel)](kernel, isa)
