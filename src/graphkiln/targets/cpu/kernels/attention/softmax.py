"""What both ways of computing attention do alike."""

import math

from graphkiln.planner.ir.kernels import TiledAttention
from graphkiln.targets.cpu.codegen.scope import VectorScope
from graphkiln.targets.cpu.codegen.vector_math import tanh
from graphkiln.targets.cpu.llvm.values import Reg


def score_of(kernel: TiledAttention, scope: VectorScope, product: Reg) -> Reg:
    scale, cap = kernel.op.scale, kernel.op.softcap
    if cap:
        product, scale = tanh(product * (scale / cap)), cap
    return product.fma(scale, scope.value(kernel.bias))


def shift_for(row_max: Reg) -> Reg:
    """What to subtract from scores. While they are all -inf, subtracting their maximum would give NaN."""
    return row_max.eq(-math.inf).select(0, row_max)


def is_kept(kernel: TiledAttention, scope: VectorScope, row_sum: Reg) -> Reg:
    """Whether a query's result is its accumulators divided by its row sum, rather than zeros."""
    has_keys = scope.size(kernel.key.extent) > 0
    return {"never": has_keys, "masked": row_sum.ne(0), "undefined": row_sum > 0}[kernel.op.zero_rows]
