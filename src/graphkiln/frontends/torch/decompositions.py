"""Spells operators that PyTorch's exporter lacks in those that it has."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

MAX_TRIANGLE = 256
"""Inverting a larger one would take far longer than PyTorch's substitution."""

aten = torch.ops.aten
_MOVES = (
    *(aten.unsqueeze.default, aten.squeeze.dims, aten.expand.default, aten.repeat.default),
    *(aten.select.int, aten.index.Tensor, aten.index_select.default),
)
"""They only move elements, and the exporter has them for real numbers alone."""
_GROUPED_GEMMS = "aten._grouped_mm.default", "transformers.grouped_mm_fallback.default"
"""The mixtures of experts of transformers use the second where the first would refuse their type."""


def decomposed(program: ExportedProgram) -> ExportedProgram:
    """It takes another trace, which most programs are spared."""
    table: dict[Any, Callable[..., Tensor]] = {}
    for node in program.graph.nodes:
        if node.target in _MOVES and node.meta["val"].is_complex():
            table[node.target] = partial(_on_both_parts, node.target)
        elif node.target == aten.linalg_solve_triangular.default:
            table[node.target] = _solve_triangular
        elif node.target == aten.as_strided.default and not node.args[0].meta["val"].is_contiguous():
            table[node.target] = _strided_in_order
        elif node.target == aten.rsub.Scalar and node.meta["val"].dtype != node.args[0].meta["val"].dtype:
            table[node.target] = _subtract_from
        elif str(node.target) in _GROUPED_GEMMS:
            table[node.target] = _grouped_gemm
    return program.run_decompositions(table) if table else program


def _on_both_parts(move: Callable[..., Tensor], x: Tensor, *args: Any, **options: Any) -> Any:
    if not x.is_complex():
        return NotImplemented
    return torch.complex(*(move(part, *args, **options) for part in torch.view_as_real(x).unbind(-1)))


def _strided_in_order(x: Tensor, *args: Any, **options: Any) -> Any:
    """The same memory, under axes that run as it does."""
    in_order = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True))
    if x.is_contiguous() or not in_order.is_contiguous():
        return NotImplemented
    return aten.as_strided.default(in_order, *args, **options)


def _subtract_from(x: Tensor, number: float, alpha: float = 1) -> Any:
    dtype = torch.result_type(x, number)
    return NotImplemented if dtype == x.dtype else aten.rsub.Scalar(x.to(dtype), number, alpha)


def _grouped_gemm(
    rows: Tensor,
    matrices: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: Any = None,
) -> Any:
    """`offs` has the end of each matrix's run of rows. A pass of ours makes this one GEMM for each again."""
    if offs is None or (rows.ndim, matrices.ndim) != (2, 3) or bias is not None or out_dtype is not None:
        return NotImplemented
    groups = (torch.arange(rows.shape[0])[:, None] >= offs).sum(1)
    products = torch.bmm(rows[:, None], matrices[groups.clamp(max=offs.shape[0] - 1)])[:, 0]
    return torch.where(groups[:, None] < offs.shape[0], products, 0)


def _solve_triangular(
    matrix: Tensor, given: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    """The diagonal's inverse grows into the matrix's, as blocks along it join in pairs.

    That is a few GEMMs, where substitution is a step for each row. It rounds more, which a correction undoes.
    """
    side = matrix.shape[-1]
    if not isinstance(side, int) or side > MAX_TRIANGLE or matrix.is_complex():
        return NotImplemented
    if not left:
        return _solve_triangular(matrix.mT, given.mT, upper=not upper, unitriangular=unitriangular).mT
    row, column = torch.arange(side)[:, None], torch.arange(side)
    matrix = torch.where(row <= column if upper else row >= column, matrix, 0)
    matrix = torch.where(row == column, 1, matrix) if unitriangular else matrix
    inverse = torch.where(row == column, 1 / matrix, 0)
    for block in (1 << n for n in range((side - 1).bit_length())):
        joins = (row // block != column // block) & (row // (2 * block) == column // (2 * block))
        inverse = inverse - inverse @ torch.where(joins, matrix, 0) @ inverse
    solution = inverse @ given
    return solution + inverse @ (given - matrix @ solution)
