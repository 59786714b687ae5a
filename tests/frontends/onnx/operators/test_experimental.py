import numpy as np
import pytest
from support import assert_close, node_model, normal, onnxruntime_outputs, run, run_node

import graphkiln as gk

X = normal(2, 3, 6, 7)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Affine", [X], {"alpha": 0.5, "beta": -2.0}),
        ("Scale", [X], {"scale": 3.0}),
        ("ScaledTanh", [X], {"alpha": 2.0, "beta": 0.5}),
        ("ParametricSoftplus", [60 * X], {"alpha": 2.0, "beta": 1.5}),
        ("Crop", [X], {"border": [1, 2, 0, 1]}),
        ("Crop", [X], {"border": [1, 2, 0, 0], "scale": [3, 5]}),
        ("DynamicSlice", [X, np.array([1, -3]), np.array([99, -1]), np.array([1, 3])], {}),
    ],
)
def test_beside_onnxruntime(target, op_type, inputs, attributes):
    proto, feeds = node_model(op_type, *inputs, opset=8, **attributes)
    assert_close(*run(proto, feeds, target), *onnxruntime_outputs(proto, feeds))


@pytest.mark.parametrize("attributes", [{"border": [4, 0, 4, 0]}, {"border": [0, 2, 0, 0], "scale": [5, 1]}])
def test_a_crop_must_lie_within_the_image(target, attributes):
    with pytest.raises(gk.Error, match="reaches beyond"):
        run_node(target, "Crop", X, opset=8, symbolic=True, **attributes)
