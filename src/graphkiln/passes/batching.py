"""Turns a stack of GEMMs that share their rhs into one tall GEMM, or into one for each rhs."""

from graphkiln.ir.module import Value
from graphkiln.ir.size import product
from graphkiln.ir.types import FLOAT32
from graphkiln.ops import (
    ArgSort,
    Broadcast,
    Cast,
    Constant,
    Gather,
    Map,
    MatMul,
    Reshape,
    Slice,
    Transpose,
    beneath_views,
)
from graphkiln.ops.grouped import GroupedMatMul, few_rows_for
from graphkiln.passes.driver import Rewriter
from graphkiln.passes.patterns import either_order, unbroadcast, varies_along

MIN_GROUPED_MATRIX = 1024
"""In elements. A smaller one is multiplied where it lies in less time than a GEMM takes to start."""


def fold_batch(b: Rewriter, value: Value) -> Value | None:
    """`[..., M, K] @ [K, N]`. Outer batch axes along which the rhs does vary stay as they are."""
    if value.op != MatMul() or value.rank == 2:
        return None
    left, right = value.args
    shared = unbroadcast(b, right)
    kept = max((axis + 1 for axis, size in enumerate(shared.shape[:-2]) if size != 1), default=0)
    if kept == value.rank - 2:
        return None
    batch, matrix = left.shape[:kept], right.shape[-2:]
    rows = b.reshape(left, (*batch, product(left.shape[kept:-1]), left.shape[-1]))
    columns = b.broadcast(b.reshape(shared, shared.shape[:kept] + shared.shape[-2:]), batch + matrix)
    return b.reshape(b.emit(MatMul(), rows, columns), value.shape)


def split_batch(b: Rewriter, value: Value) -> Value | None:
    """A constant rhs that is tiled along a batch axis would be packed in every run. Two axes broadcast it."""
    if value.op != MatMul() or value.rank != 3:
        return None
    left, right = value.args
    is_transposed = right.op == Transpose((0, 2, 1))
    match right.args[0] if is_transposed else right:
        case Value(Reshape(shape), [Value(Broadcast() | Constant()) as tiled]) if tiled.rank > 3:
            if not isinstance(beneath_views(tiled).op, Constant):
                return None
            kept = [size for size in tiled.shape if size != 1]
            if len(kept) != 4 or tuple(kept[2:]) != shape[1:]:
                return None
            matrices = b.reshape(tiled, kept)
            matrices = b.move_axis(matrices, 2, 3) if is_transposed else matrices
            return b.reshape(
                b.emit(MatMul(), b.reshape(left, (*kept[:2], *left.shape[1:])), matrices), value.shape
            )
    return None


def group_batch(b: Rewriter, value: Value) -> Value | None:
    """Each row gathers its own matrix from a constant stack, as a mixture of experts does when it is traced.

    Once the rows are sorted, each matrix is read once, from its packed form.
    """
    if value.op != MatMul() or value.rank != 3 or value.dtype != FLOAT32:
        return None
    for side, (vectors, matrices) in enumerate((value.args, value.args[::-1])):
        gathered = matrices.args[0] if isinstance(matrices.op, Cast) else matrices
        match gathered:
            case Value(Gather((None, 1, 2)), [Value(Constant(array)) as stack, indices]):
                choices, is_whole = unbroadcast(b, indices), stack.shape[1:] == gathered.shape[1:]
                is_by_row = vectors.shape[1 + side] == 1 and choices.shape == (value.shape[0], 1, 1)
                is_large = array[:1].size >= MIN_GROUPED_MATRIX
                if is_whole and is_by_row and is_large and b.used_once(matrices, gathered):
                    weights = b.cast(b.move_axis(stack, 1, 2) if side else stack, FLOAT32)
                    rows = b.reshape(vectors, (value.shape[0], weights.shape[1]))
                    choices = b.reshape(choices, value.shape[:1])
                    order, op = b.emit(ArgSort(0), choices), GroupedMatMul(MatMul(), few_rows_for(len(array)))
                    products = b.emit(op, b.take(rows, order, 0), weights, b.take(choices, order, 0))
                    return b.reshape(b.take(products, b.inverse_permutation(order), 0), value.shape)
    return None


def bias_before_reshape(b: Rewriter, value: Value) -> Value | None:
    """Brings a bias back next to a GEMM that `fold_batch` has made."""
    for reshaped, addend in either_order(value, "add"):
        match reshaped:
            case Value(Reshape(), [Value(MatMul()) as folded]) if folded.shape[-1:] == value.shape[-1:]:
                if b.used_once(reshaped, folded) and (bias := varies_along(addend, -1)) is not None:
                    return b.reshape(b.add(folded, b.constant(bias)), value.shape)
    return None


def slice_before_matmul(b: Rewriter, value: Value) -> Value | None:
    """Computes only the rows that are wanted, such as the logits of a prompt's last position."""
    if not isinstance(value.op, Slice):
        return None
    op = value.op

    def sliced(x: Value) -> Value:
        return b.slice(x, op.starts, op.shape, op.steps)

    def from_product(x: Value, depth: int = 4) -> Value | None:
        if not b.used_once(x) or depth == 0:
            return None
        source = x.args[0] if isinstance(x.op, Reshape) else x
        match source:
            case Value(MatMul(), [left, *right]) if source.rank == 2 and b.used_once(source):
                if x.shape[-1:] == source.shape[-1:] == op.shape[-1:] and (op.starts[-1], op.steps[-1]) == (
                    0,
                    1,
                ):
                    rows = b.reshape(left, (*x.shape[:-1], left.shape[-1]))
                    rows = b.slice(rows, op.starts, (*op.shape[:-1], left.shape[-1]), op.steps)
                    b.context.origins = source.instruction.origins
                    flat = b.reshape(rows, (product(op.shape[:-1]), left.shape[-1]))
                    return b.reshape(b.emit(source.op, flat, *right), op.shape)
            case Value(Map() | Cast()) if source is x:
                found = [from_product(arg, depth - 1) for arg in x.args]
                if any(found):
                    return b.emit(x.op, *(new or sliced(old) for new, old in zip(found, x.args)))
        return None

    return from_product(value.args[0])


RULES = fold_batch, split_batch, group_batch, slice_before_matmul
