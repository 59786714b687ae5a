import numpy as np
import pytest
from support import Const, assert_close, assert_native, node_model, normal, onnxruntime_outputs, run, run_node

import graphkiln as gk

CHANNELS = 6
SCALE, BIAS, MEAN = (Const(normal(CHANNELS, seed=seed)) for seed in range(3))
VARIANCE = Const(np.linspace(0.5, 2, CHANNELS), np.float32)

NODES = {
    "softmax": ("Softmax", 13, [], {"axis": 1}),
    "flattening softmax": ("Softmax", 11, [], {}),
    "log softmax": ("LogSoftmax", 13, [], {}),
    "flattening log softmax": ("LogSoftmax", 11, [], {"axis": -2}),
    "hardmax": ("Hardmax", 13, [], {"axis": 2}),
    "flattening hardmax": ("Hardmax", 11, [], {"axis": 2}),
    "instance": ("InstanceNormalization", 22, [SCALE, BIAS], {"epsilon": 0.1}),
    "group": ("GroupNormalization", 21, [SCALE, BIAS], {"num_groups": 2}),
    "batch": ("BatchNormalization", 15, [SCALE, BIAS, MEAN, VARIANCE], {"epsilon": 0.1}),
    "mean and variance": ("MeanVarianceNormalization", 13, [], {"axes": [1, 3]}),
    "L1": ("LpNormalization", 22, [], {"axis": 1, "p": 1}),
    "L2": ("LpNormalization", 22, [], {}),
    "local response": ("LRN", 13, [], {"size": 3, "alpha": 0.5, "beta": 0.6, "bias": 2.0}),
}


@pytest.mark.parametrize("name", NODES)
def test_agrees_with_onnxruntime_on_every_shape(target, name):
    op_type, opset, constants, attributes = NODES[name]
    proto, _ = node_model(op_type, normal(1, 1, 1, 1), *constants, opset=opset, symbolic=True, **attributes)
    model = gk.compile(proto, target=target)
    for batch, *image in (2, 3, 5), (1, 2, 37):
        feeds = {"x0": normal(batch, CHANNELS, *image)}
        assert_close(model.run(feeds)["y0"], onnxruntime_outputs(proto, feeds)[0])
    assert model.run({"x0": normal(0, CHANNELS, 2, 2)})["y0"].shape == (0, CHANNELS, 2, 2)
    assert_native(model, target)


def standardised(x, axes, epsilon=1e-5):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


@pytest.mark.parametrize("stash_type", [0, 1])
def test_layer_normalization_gives_its_statistics_in_float32(target, stash_type):
    x, scale = 300 * normal(2, 3, 5, dtype=np.float16), normal(5, dtype=np.float16)
    attributes = {"axis": 1, "stash_type": stash_type}
    y, mean, factor = run_node(target, "LayerNormalization", x, Const(scale), outputs=3, **attributes)
    assert_close(y, (standardised(x, (1, 2)) * scale).astype(np.float16))
    assert_close(mean, x.mean((1, 2), np.float32, keepdims=True))
    assert_close(factor, 1 / x.std((1, 2), np.float32, keepdims=True))


def test_a_large_mean_does_not_swamp_the_variance(target):
    x = np.float32([[10000, 10001, 10002, 10003]])
    result = run_node(target, "LayerNormalization", x, Const(np.ones(4, np.float32)))
    assert_close(result, standardised(x, 1).astype(np.float32))


def test_rms_normalization_keeps_the_mean(target):
    x, scale = normal(3, 20) + 2, normal(20)
    expected = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * scale
    assert_close(run_node(target, "RMSNormalization", x, Const(scale), opset=23), expected)


def test_group_normalization_has_a_scale_for_each_group_in_opset_18(target):
    x, scale, bias = normal(2, 6, 5), np.float32([2, 3]), np.float32([-1, 1])
    result = run_node(target, "GroupNormalization", x, Const(scale), Const(bias), opset=18, num_groups=2)
    expected = standardised(x.reshape(2, 2, 15), 2) * scale[:, None] + bias[:, None]
    assert_close(result, expected.reshape(x.shape).astype(np.float32))


def test_batch_normalization_in_training_updates_its_statistics(target):
    inputs = normal(4, CHANNELS, 5) + 3, SCALE, BIAS, MEAN, VARIANCE
    proto, feeds = node_model("BatchNormalization", *inputs, outputs=3, training_mode=1, momentum=0.7)
    for actual, expected in zip(run(proto, feeds, target), onnxruntime_outputs(proto, feeds), strict=True):
        assert_close(actual, expected)


def test_log_softmax_keeps_a_log_probability_near_zero(target):
    result = run_node(target, "LogSoftmax", np.float32([[1000, 980], [5, 5]]))
    assert_close(result, np.float32([[-np.exp(-20), -20], [-np.log(2)] * 2]), atol=0)


def test_lrn_of_even_size_reaches_further_ahead_than_back(target):
    x = np.float32([1, 2, 3]).reshape(1, 3, 1)
    result = run_node(target, "LRN", x, size=2, alpha=2.0, beta=1.0, bias=0.0)
    assert_close(result.ravel(), np.float32([1 / 5, 2 / 13, 3 / 9]))


def test_lp_normalization_leaves_zeros(target):
    result = run_node(target, "LpNormalization", np.float32([[0, 0], [3, -4]]))
    assert_close(result, np.float32([[0, 0], [0.6, -0.8]]))


@pytest.mark.parametrize(
    ("op_type", "constants", "attributes", "complaint"),
    [
        ("Softmax", [], {"axis": 3}, "the axis 3 is out of range"),
        ("InstanceNormalization", [SCALE, BIAS], {}, "there are 4 channels"),
        ("GroupNormalization", [SCALE, BIAS], {"num_groups": 3}, "3 groups cannot share"),
        ("LayerNormalization", [SCALE], {}, "cannot be broadcast"),
        ("LRN", [], {"size": 0}, "'size' is 0"),
    ],
)
def test_what_does_not_fit_is_refused(op_type, constants, attributes, complaint):
    with pytest.raises(gk.ModelError, match=f"{op_type} 'node': .*{complaint}"):
        run_node("ref", op_type, normal(2, 4, 5), *constants, **attributes)
