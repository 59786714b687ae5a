import numpy as np
import pytest
from support import assert_close, normal, onnxruntime_outputs, run, run_node
from support.contrib import assert_agrees, contrib_model, integers


@pytest.mark.parametrize(
    ("op_type", "domain"), [("MemcpyFromHost", ""), ("MemcpyToHost", ""), ("SampleOp", "com.microsoft")]
)
def test_copies(target, op_type, domain):
    assert_close(run_node(target, op_type, normal(2, 3), domain=domain), normal(2, 3))


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
def test_pad_with_a_matrix_of_pads(target, mode):
    assert_agrees(
        target, "Pad", [normal(3, 4), np.array([[1, 2, 0, -1]]), normal(1)], symbolic=False, mode=mode
    )


@pytest.mark.parametrize("values", [[2, 1, 1, 3, 4, 3], []])
def test_unique_keeps_the_order(target, values):
    model, feeds = contrib_model("Unique", np.float32(values), outputs=3)
    for actual, expected in zip(run(model, feeds, target), onnxruntime_outputs(model, feeds), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("image", [(9,), (5, 6), (4, 3, 5)])
def test_max_pool_with_mask(target, image):
    calls = [[normal(2, 3, *image), integers(4, *masks, *image)] for masks in [(1, 1), (2, 3), (2, 1)]]
    calls.append([normal(1, 1, *image), np.zeros((1, 1, *image), np.int32)])
    rank = len(image)
    assert_agrees(
        target, "MaxpoolWithMask", *calls, kernel_shape=[3] * rank, strides=[2] * rank, pads=[1, 0] * rank
    )
