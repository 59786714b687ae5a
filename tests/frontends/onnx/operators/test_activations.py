import math

import numpy as np
import pytest
from support import Const, assert_close, normal, parse, run, run_node

import graphkiln as gk


def sigmoid(x):
    return math.exp(min(x, 0)) / (1 + math.exp(-abs(x)))


def softplus(x):
    return math.log1p(math.exp(x))


def tanh_gelu(x):
    return x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


ACTIVATIONS = {
    "Relu (x)": lambda x: max(x, 0),
    "LeakyRelu <alpha = 1.5> (x)": lambda x: x if x >= 0 else 1.5 * x,
    "ThresholdedRelu (x)": lambda x: x if x > 1 else 0,
    "Shrink <bias = 0.25, lambd = 1.0> (x)": lambda x: x - math.copysign(0.25, x) if abs(x) > 1 else 0,
    "HardSigmoid <alpha = 0.25> (x)": lambda x: min(max(x / 4 + 0.5, 0), 1),
    "HardSwish (x)": lambda x: x * min(max(x / 6 + 0.5, 0), 1),
    "Elu <alpha = 2.0> (x)": lambda x: x if x >= 0 else 2 * math.expm1(x),
    "Selu <alpha = 2.0, gamma = 3.0> (x)": lambda x: 3 * (x if x > 0 else 2 * math.expm1(x)),
    "Celu <alpha = 2.0> (x)": lambda x: max(x, 0) + min(2 * math.expm1(x / 2), 0),
    "Softplus (x)": softplus,
    "Softsign (x)": lambda x: x / (1 + abs(x)),
    "Mish (x)": lambda x: x * math.tanh(softplus(x)),
    "Swish <alpha = 2.0> (x)": lambda x: x * sigmoid(2 * x),
    "Gelu (x)": lambda x: x / 2 * math.erfc(-x / math.sqrt(2)),
    'Gelu <approximate = "tanh"> (x)': tanh_gelu,
    "SwiGLU (x, x)": lambda x: x * x * sigmoid(x),
    'GeGLU <approximate = "tanh"> (x, x)': lambda x: x * tanh_gelu(x),
}


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
@pytest.mark.parametrize("node", ACTIVATIONS)
def test_follows_its_formula_near_zero_and_far_from_it(target, node, name, dtype):
    x = np.array([*np.arange(-6, 6, 0.25), 1e-3, -1e-3, 20, -20, 200, -200], dtype)
    (result,) = run(parse(f"({name}[N] x) => (y) {{ y = {node} }}", opset=29), {"x": x}, target)
    assert_close(result, np.array([ACTIVATIONS[node](value) for value in x.tolist()], dtype))


@pytest.mark.parametrize("op_type", ["Relu", "Softplus", "HardSigmoid", "Elu"])
def test_nan_stays(target, op_type):
    assert np.isnan(run_node(target, op_type, np.float32([np.nan, 1]))).tolist() == [True, False]


def test_clip_takes_attributes_or_inputs(target):
    x = np.float32([-3, 0, 3])
    assert run_node(target, "Clip", x, opset=7, max=1.0).tolist() == [-3, 0, 1]
    assert run_node(target, "Clip", x, None, np.float32([2])).tolist() == [-3, 0, 2]
    assert run_node(target, "Clip", x.astype(np.int8), np.int8(2), np.int8(-1)).tolist() == [-1, -1, -1]


@pytest.mark.parametrize(("opset", "shape"), [(16, (3,)), (6, (3, 1))])
def test_a_prelu_slope_follows_the_last_axis_from_opset_7(target, opset, shape):
    x, slope = normal(2, 3, 3), normal(3)
    result = run_node(target, "PRelu", x, Const(slope), opset=opset)
    assert_close(result, np.where(x < 0, x * slope.reshape(shape), x))


def test_what_does_not_fit_is_refused():
    with pytest.raises(gk.ModelError, match="Elu 'node': the input must hold floats"):
        run_node("ref", "Elu", np.int32([1]))
    with pytest.raises(gk.ModelError, match="Clip 'node': 'min' must be a single value"):
        run_node("ref", "Clip", normal(2), normal(2))
