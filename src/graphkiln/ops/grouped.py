"""A GEMM whose rows choose their weights, as the tokens of a mixture of experts do."""

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Op
from graphkiln.ir.types import INT64, Array, TensorType
from graphkiln.ops.indexing import index_complaint
from graphkiln.ops.matmul import MatMul
from graphkiln.ops.rules import expect, integers


@immutable
class GroupedMatMul(Op):
    """Multiplies each row by one matrix of a stack. Only the matrices that some row names are read.

    The operands are the lhs `[M, K]`, the other operands of `gemm` with a first axis for the stack, and
    int64`[M]` with each row's matrix. Neighbouring rows that name the same one make one GEMM.
    """

    gemm: MatMul
    few_rows: int
    """Up to so many rows seldom share a matrix, and are multiplied one by one. It changes only the speed."""

    def infer(self, *args: TensorType) -> TensorType:
        x, *stacks, groups = args
        fits = x.rank == 2 and groups == TensorType(INT64, x.shape[:1])
        expect(fits and len({stack.shape[0] for stack in stacks}) == 1, f"{x} cannot be grouped by {groups}")
        return self.gemm.infer(x, *(stack.with_shape(stack.shape[1:]) for stack in stacks))

    def evaluate(self, *args: Array) -> Array:
        x, *stacks, groups = args
        type_ = self.infer(*(TensorType(arg.dtype, arg.shape) for arg in args))
        out, count = np.empty(integers(type_.shape), type_.dtype), len(stacks[0])
        for group in np.unique(groups):
            if not -count <= group < count:
                raise InputError(index_complaint(int(group), count))
            rows = groups == group
            out[rows] = self.gemm.evaluate(x[rows], *(stack[group] for stack in stacks))
        return out


def few_rows_for(matrices: int, per_token: int = 1) -> int:
    return max(per_token, matrices // 8)


def gemm_of(op: Op) -> Op:
    """What a grouped GEMM does with each group. Any other op is returned as it is."""
    return op.gemm if isinstance(op, GroupedMatMul) else op
