"""Which instructions become kernels. Every other one is a host step, which runs its NumPy meaning."""

import numpy as np

from graphkiln import ops
from graphkiln.ir.module import Instruction
from graphkiln.ir.narrow import BFLOAT16
from graphkiln.ir.types import BOOL
from graphkiln.ops.boxes import Suppress
from graphkiln.ops.grouped import GroupedMatMul
from graphkiln.ops.trees import TreeWalk

NATIVE_TYPES = frozenset(
    {BOOL, BFLOAT16}
    | {np.dtype(f"{kind}{width}") for kind in "iu" for width in (1, 2, 4, 8)}
    | {np.dtype(f"f{width}") for width in (2, 4, 8)}
)

INLINABLE = (ops.View, ops.Pad, ops.Map, ops.Cast, ops.Bitcast, ops.Gather, ops.Reduce, ops.Iota, ops.Sizes)
"""Ops that have a scalar body, so that they can be computed inside the kernel of a consumer."""

_ANCHORS = (
    ops.MatMul,
    GroupedMatMul,
    ops.Conv,
    ops.Attention,
    ops.Concat,
    ops.Scatter,
    ops.Cumulative,
    ops.ArgSort,
    TreeWalk,
    Suppress,
)


def is_native(instruction: Instruction) -> bool:
    if isinstance(instruction.op, ops.If):
        return True
    if isinstance(instruction.op, ops.Loop):
        values = instruction.results[instruction.op.carried :]  # The loop itself touches only what it stacks.
    elif isinstance(instruction.op, (*INLINABLE, *_ANCHORS, ops.Bind, ops.Check)):
        values = instruction.results + instruction.args
    else:
        return False
    return all(value.dtype in NATIVE_TYPES for value in values)
