import numpy as np
import pytest
from support import Const, assert_close, normal, run
from support.contrib import assert_agrees, contrib_model, integers

import graphkiln as gk

BLOCKS = {0: (1, 4), 1: (1, 2), 30: (1, 2), 2: (32, 18), 6: (32, 22), 8: (32, 34), 20: (32, 18), 42: (64, 18)}
BLOCKS |= {13: (256, 176), 14: (256, 210), 23: (256, 136)}


@pytest.mark.parametrize("packed_type", BLOCKS)
def test_gather(target, packed_type):
    elements, size = BLOCKS[packed_type]
    finite = Const(integers(256, 4, 2 * size, dtype=np.uint8) & 0xBF)
    calls = [finite, np.array([[3, -1], [4, 1]])], [finite, np.zeros((0, 2), np.int64)]
    assert_agrees(target, "GatherPacked", *calls, packed_type=packed_type, K=2 * elements, output_dtype=1)


@pytest.mark.parametrize(("packed_type", "complaint"), [(16, "must be one of"), (2, "must have the shape")])
def test_other_formats_and_sizes_are_refused(packed_type, complaint):
    table = np.zeros((2, 66), np.uint8)
    with pytest.raises(gk.Error, match=complaint):
        run(*contrib_model("GatherPacked", table, np.array([0]), packed_type=packed_type, K=256), "ref")


@pytest.mark.parametrize("has_zero_points", [0, 1])
def test_matmul_with_blocks_of_32(target, has_zero_points):
    """ONNX Runtime runs this only with AVX-512, so it cannot be the oracle."""
    depth, columns = 70, 5
    codes, scales = integers(16, columns, 3, 32, dtype=np.uint8), normal(columns, 3, 1) / 9
    points = integers(16, columns, 3, has_zero_points, dtype=np.uint8)
    blob = np.concatenate([scales.view(np.uint8), points, codes[..., :16] | (codes[..., 16:] << 4)], 2)
    weights = ((codes.astype(np.float32) - (points if has_zero_points else 8)) * scales).reshape(columns, -1)
    inputs = normal(2, 3, depth), Const(blob.ravel()), Const([depth, columns])
    (result,) = run(*contrib_model("MatMulFpQ4", *inputs, blk_quant_type=has_zero_points), target)
    assert_close(result, inputs[0] @ weights[:, :depth].T)
