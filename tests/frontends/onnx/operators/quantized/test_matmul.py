import numpy as np
import pytest
from support import Const, assert_close, node_model, normal, onnxruntime_outputs, run, run_node


def codes(dtype, *shape):
    return np.random.default_rng([1, *shape]).integers(0, 256, shape).astype(dtype)


def test_zero_points_for_each_row_and_column(target):
    left, right, rows, columns = codes("u1", 4, 4), codes("i1", 2, 4, 4), codes("u1", 4), codes("i1", 2, 1, 4)
    expected = (left.astype(np.int32) - rows[:, None]) @ (right.astype(np.int32) - columns)
    assert_close(run_node(target, "MatMulInteger", left, right, rows, columns), expected)


@pytest.mark.parametrize("output", [(), (Const(40, np.float32), Const(100, np.uint8))])
def test_qgemm(target, output):
    left = codes("u1", 9, 3), Const(0.1, np.float32), Const(7, np.uint8)
    right = Const(codes("u1", 5, 9)), Const(abs(normal(5))), Const(codes("u1", 5))
    attributes = {"alpha": 0.5, "transA": 1, "transB": 1, "domain": "com.microsoft"}
    model, feeds = node_model("QGemm", *left, *right, Const(codes("i4", 5)), *output, **attributes)
    assert_close(*run(model, feeds, target), *onnxruntime_outputs(model, feeds))
