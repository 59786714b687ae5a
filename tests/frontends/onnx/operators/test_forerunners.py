import numpy as np
import pytest
from support import assert_close, node_model, normal, onnxruntime_outputs, run

X, SIGNAL, TAPS = normal(2, 3, 6, 7), normal(2, 5, 4), normal(5, 1, 3)
SHORTS, BYTES = (normal(4, 4) * 3000).astype(np.int16), (X * 40).astype(np.int8)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Range", [np.float32(1.5), np.float32(6)], {}),
        ("Range", [np.int64(9), np.int64(0), np.int64(-4)], {}),
        ("ExpandDims", [X, np.int32(-1)], {}),
        ("GatherND", [X, np.array([[1, 2], [0, 1]], np.int32)], {}),
        ("UnfoldTensor", [X], {"size": 3, "dim": 2, "step": 2}),
        ("UnfoldTensor", [X], {"size": 7}),
        ("MatMulInteger16", [SHORTS, SHORTS[:, :3].copy()], {}),
        ("NhwcMaxPool", [BYTES], {"kernel_shape": [2, 3], "strides": [1, 2], "pads": [1, 0, 0, 1]}),
        (
            "ConvTransposeWithDynamicPads",
            [X, normal(3, 2, 3, 3), np.array([1, 0, 2, 1]), normal(2)],
            {"strides": [2, 2]},
        ),
        (
            "CausalConvWithState",
            [SIGNAL, TAPS, normal(5), normal(2, 5, 2)],
            {"activation": "silu", "outputs": 2},
        ),
        ("CausalConvWithState", [SIGNAL, TAPS], {"dilation": 2, "outputs": 2}),
        (
            "CausalConvWithState",
            [normal(2, 4, 5), TAPS, None, normal(2, 2, 5)],
            {"channels_last": 1, "outputs": 2},
        ),
        (
            "CausalConvWithState",
            [normal(2, 4, 3, 2), normal(6, 1, 3), None, normal(2, 2, 3, 2)],
            {"channels_last": 1, "state_window": 0, "outputs": 2},
        ),
    ],
)
def test_beside_onnxruntime(target, op_type, inputs, attributes):
    proto, feeds = node_model(op_type, *inputs, domain="com.microsoft", symbolic=True, **attributes)
    for found, expected in zip(run(proto, feeds, target), onnxruntime_outputs(proto, feeds), strict=True):
        assert_close(found, expected)
