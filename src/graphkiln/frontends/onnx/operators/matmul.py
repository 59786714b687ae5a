"""Matrix products and determinants."""

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.ir.module import Value
from graphkiln.ir.types import FLOAT64, is_float
from graphkiln.ops import Builder
from graphkiln.ops.host import Determinant, Inverse
from graphkiln.ops.rules import expect, expect_same_dtype


def wide_matmul(b: Builder, left: Value, right: Value) -> Value:
    """`np.matmul`, with the result left in the type in which it was accumulated."""
    if 0 in (left.rank, right.rank):
        raise ModelError(f"{left.type} cannot be multiplied by {right.type}")
    rows = left if left.rank > 1 else b.unsqueeze(left, 0)
    columns = right if right.rank > 1 else b.unsqueeze(right, 1)
    added = [axis for axis, operand in ((-2, left), (-1, right)) if operand.rank == 1]
    return b.squeeze(b.matmul(rows, columns), *added)


@operator("MatMul")
def matmul(b: Builder, left: Value, right: Value) -> Value:
    expect_same_dtype(left.type, right.type)
    return b.cast(wide_matmul(b, left, right), left.dtype)


@operator("Gemm")
def gemm(
    b: Builder,
    left: Value,
    right: Value,
    addend: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    broadcast: bool = True,  # Before opset 7. Without it the shapes are equal, which broadcasts too.
    node: Node,
) -> Value:
    if right.rank != 2 or (left.rank != 2 if node.opset < 29 else left.rank == 0):
        raise ModelError(f"the operands must be matrices, but are {left.type} and {right.type}")
    expect_same_dtype(*(operand.type for operand in (left, right, addend) if operand))
    rows = b.move_axis(left, -1, -2) if transA and left.rank > 1 else left
    result = wide_matmul(b, rows, b.transpose(right, [1, 0]) if transB else right)
    if not is_float(left.dtype) and not (alpha.is_integer() and beta.is_integer() and min(alpha, beta) >= 0):
        result = b.cast(result, FLOAT64)
    if alpha != 1:
        result = b.mul(result, alpha)
    if addend is not None and beta != 0:
        addend = b.cast(addend, result.dtype)
        result = b.add(result, b.broadcast(addend if beta == 1 else b.mul(addend, beta), result.shape))
    return b.cast(result, left.dtype)


@operator("GroupedMatMul")
def grouped_matmul(
    b: Builder,
    x: Value,
    weights: Value,
    group_indices: Value,
    bias: Value | None = None,
    *,
    transB: bool = False,
) -> Value:
    """Written as a reduction, into which the gather fuses: the chosen matrices are read where they lie."""
    complaint = f"{x.type}, {weights.type} and {group_indices.type} are not [M, K], [G, K, N] and [M, S]"
    expect((x.rank, weights.rank, group_indices.rank) == (2, 3, 2), complaint)
    expect_same_dtype(*(operand.type for operand in (x, weights, bias) if operand))
    weights = b.transpose(weights, [0, 2, 1]) if transB else weights
    x = b.conform(x, (group_indices.shape[0], weights.shape[1]), complaint)
    terms = b.mul(b.unsqueeze(b.widen(x), 1, 3), b.widen(b.take(weights, group_indices, 0)))
    result = b.squeeze(b.reduce("add", terms, [2]), 2)
    if bias is not None:
        bias = b.conform(bias, weights.shape[::2])
        result = b.add(result, b.widen(b.take(bias, group_indices, 0)))
    return b.cast(result, x.dtype)


def _square_matrices(b: Builder, x: Value) -> Value:
    complaint = f"the input must hold square matrices, but is {x.type}"
    expect(x.rank >= 2, complaint)
    return b.conform(x, (*x.shape[:-1], x.shape[-2]), complaint)


@operator("Det", host="always")
def det(b: Builder, x: Value) -> Value:
    return b.emit(Determinant(), _square_matrices(b, x))


@operator("Inverse", domain="com.microsoft", host="always")
def inverse(b: Builder, x: Value) -> Value:
    return b.emit(Inverse(), _square_matrices(b, x))
