"""The activations, products and convolutions that ONNX Runtime's optimisers fuse.

Each is taken apart again into the operators that it came from. The planner does its own fusing.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.frontends.onnx.operators import activations
from graphkiln.frontends.onnx.operators.activations import gelu, swish, wide_float
from graphkiln.frontends.onnx.operators.convolution import conv
from graphkiln.frontends.onnx.operators.expectations import expect_rank, shaped
from graphkiln.frontends.onnx.operators.matmul import gemm, wide_matmul
from graphkiln.frontends.onnx.operators.sliding import AutoPad
from graphkiln.frontends.onnx.registry import Floats, Ints, Node, operator
from graphkiln.ir.condition import equal
from graphkiln.ir.module import Value
from graphkiln.ops import Builder
from graphkiln.ops.rules import expect, expect_same_dtype

microsoft = partial(operator, domain="com.microsoft")

# ---------------------------------------------------------------- activations


def _biased(b: Builder, x: Value, bias: Value | None) -> Value:
    """`x` in float32 or float64, plus the bias."""
    if bias is None:
        return wide_float(b, x)
    expect_same_dtype(x.type, bias.type)
    return b.add(wide_float(b, x), b.broadcast(b.widen(bias), x.shape))


@microsoft("Gelu")
def exact_gelu(b: Builder, x: Value) -> Value:
    return gelu(b, x)


@microsoft("BiasGelu")
def bias_gelu(b: Builder, x: Value, bias: Value) -> Value:
    return b.cast(gelu(b, _biased(b, x, bias)), x.dtype)


@microsoft("FastGelu")
def fast_gelu(b: Builder, x: Value, bias: Value | None = None) -> Value:
    return b.cast(gelu(b, _biased(b, x, bias), approximate="tanh"), x.dtype)


@microsoft("QuickGelu")
def quick_gelu(b: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    return swish(b, x, alpha=alpha)


@microsoft("BiasSplitGelu")
def bias_split_gelu(b: Builder, x: Value, bias: Value) -> Value:
    biased = _biased(b, x, bias)
    width = biased.shape[b.axis(-1, x.rank)]
    b.require(equal(width % 2, 0), f"the last axis of {x.type} cannot be cut in two")
    half = width // 2
    linear, gate = (b.narrow(biased, -1, start, half) for start in (0, half))
    return b.cast(b.mul(linear, gelu(b, gate)), x.dtype)


@microsoft("BiasAdd")
def bias_add(b: Builder, x: Value, bias: Value, skip: Value) -> Value:
    return b.cast(b.add(_biased(b, x, bias), b.widen(shaped(b, "skip", skip, *x.shape))), x.dtype)


_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[str, ...]]] = {
    "": (lambda b, x: x, ()),
    "Clip": (activations.clip, ("min", "max")),
    "Elu": (activations.elu, ("alpha",)),
    "HardSigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (activations.hard_swish, ()),
    "LeakyRelu": (activations.leaky_relu, ("alpha",)),
    "Relu": (activations.relu, ()),
    "Selu": (activations.selu, ("alpha", "gamma")),
    "Sigmoid": (lambda b, x: b.map("sigmoid", x), ()),
    "Softplus": (activations.softplus, ()),
    "Softsign": (activations.softsign, ()),
    "Tanh": (lambda b, x: b.map("tanh", x), ()),
    "ThresholdedRelu": (activations.thresholded_relu, ("alpha",)),
}
"""What an `activation` attribute can name, each with its parameters in order."""


def _activate(b: Builder, x: Value, name: str, parameters: Floats | Mapping[str, float]) -> Value:
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {name!r} is not one of {list(_ACTIVATIONS)[1:]}")
    function, names = _ACTIVATIONS[name]
    given = parameters if isinstance(parameters, Mapping) else dict(zip(names, parameters))
    if len(given) < len(parameters) or not set(given) <= set(names):
        raise ModelError(f"the activation {name!r} takes the parameters {list(names)}, but has {parameters}")
    return function(b, x, **given)


# ---------------------------------------------------------------- products


@microsoft("FusedMatMul")
@microsoft("TransposeMatMul")
def fused_matmul(
    b: Builder,
    left: Value,
    right: Value,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Value:
    def arranged(x: Value, rows_come_first: bool, transposed: bool) -> Value:
        if rows_come_first:
            expect(x.rank > 2, f"{x.type} has no batch axes to transpose")
            x = b.move_axis(x, 0, -2)
        return wide_float(b, b.move_axis(x, -1, -2) if transposed and x.rank > 1 else x)

    expect_same_dtype(left.type, right.type)
    result = wide_matmul(b, arranged(left, transBatchA, transA), arranged(right, transBatchB, transB))
    return b.cast(b.mul(result, alpha), left.dtype)


@microsoft("FusedGemm")
def fused_gemm(
    b: Builder,
    left: Value,
    right: Value,
    addend: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    node: Node,
) -> Value:
    result = gemm(b, left, right, addend, alpha=alpha, beta=beta, transA=transA, transB=transB, node=node)
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activate(b, result, activation, {name: x for name, x in parameters.items() if x is not None})


@microsoft("GemmFastGelu")
def gemm_fast_gelu(b: Builder, x: Value, weights: Value, bias: Value | None = None) -> Value:
    expect_same_dtype(x.type, weights.type)
    return b.cast(fast_gelu(b, wide_matmul(b, x, weights), bias and b.widen(bias)), x.dtype)


@microsoft("CDist")
def cdist(
    b: Builder, left: Value, right: Value, *, metric: Literal["euclidean", "sqeuclidean"] = "sqeuclidean"
) -> Value:
    """The distance from each row of `left` to each row of `right`, which skl2onnx can write."""
    expect_same_dtype(left.type, right.type)
    expect_rank("A", left, 2)
    right = shaped(b, "B", right, None, left.shape[1])
    differences = b.sub(b.unsqueeze(wide_float(b, left), 1), wide_float(b, right))
    squares = b.squeeze(b.reduce("add", b.mul(differences, differences), [2]), 2)
    return b.cast(b.map("sqrt", squares) if metric == "euclidean" else squares, left.dtype)


# ---------------------------------------------------------------- convolutions


@microsoft("FusedConv")
def fused_conv(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    lists = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    result = conv(b, x, weights, bias, auto_pad=auto_pad, group=group, **lists)
    if residual:
        result = b.add(result, shaped(b, "Z", residual, *result.shape))
    return _activate(b, result, activation, activation_params)


@microsoft("NhwcConv")
def nhwc_conv(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    """The weights have their channels last too, although the schema repeats the text of Conv."""
    x, weights = (b.move_axis(operand, b.axis(-1, operand.rank), 1) for operand in (x, weights))
    lists = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    return b.move_axis(conv(b, x, weights, bias, auto_pad=auto_pad, group=group, **lists), 1, -1)
