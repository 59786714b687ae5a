import ml_dtypes
import numpy as np
import pytest
from support import Const, assert_close, node_model, normal, onnxruntime_outputs, run, run_node

import graphkiln as gk


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def check(target, name, *operands, **attributes):
    model, feeds = node_model(name, *operands, domain="com.microsoft", **attributes)
    (expected,) = onnxruntime_outputs(model, feeds)
    assert_close(*run(model, feeds, target), expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize(
    ("bits", "zero_points"), [(2, "packed"), (4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed")]
)
def test_matmul_nbits_with_a_partial_block(target, bits, zero_points):
    points = {"packed": random_bytes(5, -(-3 * bits // 8)), "float": 4 + normal(5, 3)}.get(zero_points)
    weights = Const(random_bytes(5, 3, 2 * bits)), Const(normal(5, 3)), zero_points and Const(points)
    attributes = {"K": 40, "N": 5, "bits": bits, "block_size": 16}
    check(
        target, "MatMulNBits", normal(2, 3, 40), *weights, None, Const(normal(5)), symbolic=True, **attributes
    )


def test_matmul_nbits_with_reordered_groups():
    groups = Const(np.random.default_rng(0).permutation(32) // 16, np.int32)
    weights = Const(random_bytes(5, 2, 8)), Const(normal(5, 2)), None
    check("ref", "MatMulNBits", normal(3, 32), *weights, groups, K=32, N=5, block_size=16)


def test_matmul_nbits_with_too_few_weights_is_refused():
    operands = normal(1, 32), Const(random_bytes(5, 1, 8)), Const(normal(5, 2))
    with pytest.raises(gk.ModelError, match="'B' must be"):
        run_node("ref", "MatMulNBits", *operands, domain="com.microsoft", K=32, N=5, block_size=16)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_matmul_bnb4(target, quant_type):
    weights = Const(random_bytes(53)), Const(normal(7))
    check(target, "MatMulBnb4", normal(2, 21), *weights, K=21, N=5, block_size=16, quant_type=quant_type)


@pytest.mark.parametrize(("bits", "has_zero_points"), [(4, False), (4, True), (8, True), (2, True)])
def test_gather_from_packed_bytes(target, bits, has_zero_points):
    points = Const(random_bytes(7, -(-3 * bits // 8))) if has_zero_points else None
    table, indices = Const(random_bytes(7, 6 * bits)), [[0, 6, -1], [3, 3, -7]]
    check(
        target, "GatherBlockQuantized", table, indices, Const(normal(7, 3)), points, bits=bits, block_size=16
    )


@pytest.mark.parametrize(("gather_axis", "quantize_axis"), [(0, 1), (1, 1), (1, 0)])
def test_gather_from_int4(gather_axis, quantize_axis):
    blocks = (20, 3) if quantize_axis else (2, 40)
    table, points = (Const(random_bytes(*shape).astype(ml_dtypes.int4)) for shape in ((20, 40), blocks))
    attributes = {"block_size": 16, "gather_axis": gather_axis, "quantize_axis": quantize_axis}
    check("ref", "GatherBlockQuantized", table, [19, 0, -2, 99], Const(normal(*blocks)), points, **attributes)
