import ml_dtypes
import numpy as np
import pytest
from support import Const, assert_close, node_model, normal, run_node

import graphkiln as gk


@pytest.mark.parametrize(
    ("left", "right"),
    [((4,), (4,)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,)), ((2, 1, 3, 4), (5, 4, 19)), ((3, 0), (0, 2))],
)
def test_matmul(target, left, right):
    x, y = normal(*left), normal(*right, seed=1)
    assert_close(run_node(target, "MatMul", x, y, symbolic=True), x @ y)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int32, np.uint64])
def test_long_products_are_exact_in_every_type(target, dtype):
    x, y = np.ones((2, 4096), dtype), np.ones((4096, 3), dtype)
    assert_close(run_node(target, "MatMul", x, Const(y)), np.full((2, 3), 4096, dtype), 0, 0)


@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_gemm(target, trans_a, trans_b):
    x, y, z = normal(5, 5), normal(5, 5, seed=1), normal(5, 1)
    actual = run_node(target, "Gemm", x, y, z, alpha=0.5, beta=-2.0, transA=trans_a, transB=trans_b)
    assert_close(actual, 0.5 * (x.T if trans_a else x) @ (y.T if trans_b else y) - 2 * z)


def test_gemm_ignores_its_addend_when_beta_is_zero(target):
    x = normal(2, 2)
    assert_close(run_node(target, "Gemm", x, x, np.float32(np.nan), beta=0.0), x @ x)


def test_gemm_of_integers_scales_by_fractions(target):
    assert run_node(target, "Gemm", np.int32([[3]]), np.int32([[4]]), alpha=-0.5).tolist() == [[-6]]


def test_gemm_takes_a_batch_from_opset_29_on(target):
    x, y = normal(2, 4, 3), normal(4, 5)
    assert_close(run_node(target, "Gemm", x, y, transA=1, opset=29), x.transpose(0, 2, 1) @ y)
    with pytest.raises(gk.ModelError, match="must be matrices"):
        run_node(target, "Gemm", x, y, transA=1, opset=28)


@pytest.mark.parametrize("transposed", [0, 1])
def test_grouped_matmul(target, transposed):
    x, weights, bias, groups = normal(3, 4), normal(5, 4, 4), normal(5, 4), np.int64([[0, 4], [2, 2], [1, 3]])
    expected = np.einsum("mk,msnk->msn" if transposed else "mk,mskn->msn", x, weights[groups]) + bias[groups]
    assert_close(
        run_node(target, "GroupedMatMul", x, weights, groups, bias, transB=transposed, opset=29), expected
    )


def test_det(target):
    x = np.float16([[[1, 2], [3, 4]], [[2, 4], [1, 2]]])
    assert_close(run_node(target, "Det", x, symbolic=True), np.float16([-2, 0]))


@pytest.mark.parametrize(
    ("op_type", "inputs", "message"),
    [
        ("MatMul", [normal(2, 3), normal(4, 2)], "cannot be multiplied"),
        ("MatMul", [normal(), normal(1)], "cannot be multiplied"),
        ("Gemm", [normal(1, 3), normal(3, 2), normal(4, 2)], "cannot be broadcast"),
        ("Det", [normal(2, 3)], "square matrices"),
    ],
)
def test_refusals(op_type, inputs, message):
    with pytest.raises(gk.ModelError, match=f"{op_type} 'node'.*{message}"):
        gk.compile(node_model(op_type, *inputs)[0])


def test_inverse(target):
    x = np.float32([[[2, 1], [1, 1]], [[1, 2], [2, 4]], [[0, 4], [2, 0]]])
    expected = np.float32([[[1, -1], [-1, 2]], np.full((2, 2), np.nan), [[0, 0.5], [0.25, 0]]])
    assert_close(run_node(target, "Inverse", x, domain="com.microsoft", symbolic=True), expected)
    assert_close(run_node(target, "Inverse", x[1], domain="com.microsoft"), expected[1])
