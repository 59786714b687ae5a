"""Linear algebra."""

from typing import Any

import torch
from torch import Tensor

from graphkiln.frontends.torch.decompositions.table import decomposes

MAX_TRIANGLE = 256
"""Inverting a larger one would take far longer than PyTorch's substitution."""


# The mixtures of experts of transformers use the second where the first would refuse their type.
@decomposes("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")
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


@decomposes("aten.linalg_solve_triangular.default")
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


@decomposes("aten._cdist_forward.default")
def _distances(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(x[..., :, None, :] - y[..., None, :, :], p, -1)


@decomposes("aten.einsum.default")
def _einsum(equation: str, operands: list[Tensor], **options: Any) -> Any:
    if all(x.is_floating_point() or x.is_complex() or x.dtype == torch.int64 for x in operands):
        return NotImplemented
    raise NotImplementedError("the type of a sum of short integers depends on the steps that PyTorch takes")
