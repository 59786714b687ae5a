import math

import numpy as np
import onnx
import onnxruntime
import pytest
from support import assert_close, node_model, normal, onnxruntime_outputs, parse, run, run_node

import graphkiln as gk

X, BIAS = normal(2, 3, 20) * 2, normal(20)
IMAGE, FILTERS = normal(1, 4, 6, 5), normal(6, 2, 3, 3)


def exact_gelu(x):
    return (x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2).astype(np.float32)


def contrib(target, op_type, *inputs, **attributes):
    return run_node(target, op_type, *inputs, domain="com.microsoft", **attributes)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, BIAS], {}),
        ("FastGelu", [X], {}),
        ("FastGelu", [X, BIAS], {}),
        ("QuickGelu", [X], {}),
        ("QuickGelu", [X], {"alpha": -0.5}),
        ("CDist", [X[0], normal(5, 20)], {"metric": "sqeuclidean"}),
        ("CDist", [X[0], normal(3, 20)], {"metric": "euclidean"}),
        ("TransposeMatMul", [normal(4, 4), normal(4, 4, seed=1)], {"transA": 1}),
        ("FusedMatMul", [normal(2, 4, 4), normal(4, 4)], {"transB": 1, "alpha": 0.5}),
        ("FusedMatMul", [normal(4), normal(2, 4, 4)], {"transA": 1}),
        ("FusedMatMul", normal(2, 3, 3, 3, 3), {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
        ("FusedGemm", [X[0], normal(4, 20), normal(4)], {"transB": 1, "beta": 2.0, "activation": "Tanh"}),
        (
            "FusedConv",
            [IMAGE, FILTERS, normal(6), normal(1, 6, 4, 3)],
            {"group": 2, "activation": "LeakyRelu", "activation_params": [0.3]},
        ),
    ],
)
def test_against_onnxruntime(target, op_type, inputs, attributes):
    model, feeds = node_model(op_type, *inputs, domain="com.microsoft", **attributes)
    assert_close(run(model, feeds, target)[0], onnxruntime_outputs(model, feeds)[0])


def test_operators_that_onnxruntime_has_only_on_a_gpu(target):
    biased, weights = X + BIAS, normal(20, 20) / 4
    assert_close(contrib(target, "BiasAdd", X, BIAS, X[::-1]), biased + X[::-1])
    assert_close(contrib(target, "BiasSplitGelu", X, BIAS), biased[..., :10] * exact_gelu(biased[..., 10:]))
    assert_close(
        contrib(target, "GemmFastGelu", X, weights, BIAS), contrib("ref", "FastGelu", X @ weights, BIAS)
    )
    attributes = {"group": 2, "pads": [1, 0, 0, 1], "strides": [2, 1]}
    (expected,) = onnxruntime_outputs(*node_model("Conv", IMAGE, FILTERS, **attributes))
    actual = contrib(target, "NhwcConv", *(np.moveaxis(x, 1, -1) for x in (IMAGE, FILTERS)), **attributes)
    assert_close(actual, np.moveaxis(expected, 1, -1))


def test_what_the_optimiser_writes(target, tmp_path):
    graph = """(float[1,4,6,5] x) => (y, z) {
        a = Conv<group = 2>(x, filters)  b = Clip(a, low, high)
        c = Conv(b, mixer)  d = HardSigmoid<alpha = 0.3, beta = 0.4>(c)
        e = Flatten<axis = 2>(d)  f = Gemm(e, dense, bias)  g = Selu<alpha = 1.5, gamma = 2.0>(f)
        gate = Sigmoid(g)  y = Mul(g, gate)
        t = Transpose<perm = [0, 1, 3, 2]>(d)  product = MatMul(t, b)  z = Mul(product, high)
    }"""
    bounds = {"low": np.float32(-1), "high": np.float32(2)}
    model = parse(
        graph, 17, filters=FILTERS, mixer=normal(6, 6, 1, 1), dense=normal(12, 20), bias=BIAS, **bounds
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path := tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    fused = {node.op_type for node in onnx.load(path).graph.node if node.domain}
    assert fused == {"FusedConv", "FusedGemm", "FusedMatMul", "QuickGelu"}
    for actual, expected in zip(run(path, {"x": IMAGE}, target), onnxruntime_outputs(model, {"x": IMAGE})):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("attributes", "error"),
    [
        ({"activation": "Wobble"}, gk.UnsupportedError),
        ({"activation": "Relu", "activation_params": [1.0]}, gk.ModelError),
    ],
)
def test_an_activation_is_never_ignored(attributes, error):
    with pytest.raises(error, match="the activation"):
        contrib("ref", "FusedConv", IMAGE, FILTERS, group=2, **attributes)
