"""Activation functions. Each computes narrow floats in float32, and rounds once at the end."""

import math
from typing import Literal, TypeAlias

from graphkiln.frontends.onnx.operators.shapes import as_scalar
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.ir.module import Value
from graphkiln.ir.types import FLOAT64, is_float
from graphkiln.ops import Builder
from graphkiln.ops.builder import Operand
from graphkiln.ops.rules import expect, expect_same_dtype

Approximation: TypeAlias = Literal["none", "tanh"]


def wide_float(b: Builder, x: Value) -> Value:
    """`x` as float32 or float64, for an operator that is defined for floats only."""
    expect(is_float(x.dtype), f"the input must hold floats, but is {x.type}")
    return b.widen(x)


# ---------------------------------------------------------------- piecewise linear


@operator("Relu")
def relu(b: Builder, x: Value) -> Value:
    return b.max(x, 0)


@operator("Clip")
def clip(b: Builder, x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    """Where the bounds cross, the upper one wins."""
    for function, name, bound in (("max", "min", min), ("min", "max", max)):
        if bound is not None:
            x = b.map(function, x, as_scalar(b, bound, name) if isinstance(bound, Value) else bound)
    return x


def _scale_negatives(b: Builder, x: Value, slope: Operand) -> Value:
    return b.select(b.lt(x, 0), b.mul(x, slope), x)


@operator("LeakyRelu")
def leaky_relu(b: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    return b.cast(_scale_negatives(b, wide_float(b, x), alpha), x.dtype)


@operator("PRelu")
def prelu(b: Builder, x: Value, slope: Value, *, node: Node) -> Value:
    if node.opset < 7 and slope.rank == 1 and x.rank > 2:  # There was no broadcasting: a slope a channel.
        slope = b.unsqueeze(slope, *range(1, x.rank - 1))
    return _scale_negatives(b, x, b.broadcast(slope, x.shape))


@operator("ThresholdedRelu")
def thresholded_relu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.select(b.lt(alpha, wide_float(b, x)), x, 0)


@operator("Shrink", since=9)
def shrink(b: Builder, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    wide = b.widen(x) if is_float(x.dtype) else b.cast(x, FLOAT64)
    above = b.select(b.lt(lambd, wide), b.sub(wide, bias), 0)
    return b.cast(b.select(b.lt(wide, -lambd), b.add(wide, bias), above), x.dtype)


@operator("HardSigmoid")
def hard_sigmoid(b: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return b.cast(clip(b, b.add(b.mul(wide_float(b, x), alpha), beta), 0, 1), x.dtype)


@operator("HardSwish", since=14)
def hard_swish(b: Builder, x: Value) -> Value:
    wide = wide_float(b, x)
    return b.cast(b.mul(wide, hard_sigmoid(b, wide, alpha=1 / 6)), x.dtype)


# ---------------------------------------------------------------- smooth


@operator("Elu")
def elu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    wide = wide_float(b, x)
    return b.cast(b.select(b.lt(wide, 0), b.mul(b.map("expm1", wide), alpha), wide), x.dtype)


@operator("Selu")
def selu(
    b: Builder, x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Value:
    return b.cast(b.mul(elu(b, wide_float(b, x), alpha=alpha), gamma), x.dtype)


@operator("Celu", since=12)
def celu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    expect(alpha != 0, "'alpha' must not be 0")
    wide = wide_float(b, x)
    return b.cast(b.select(b.lt(wide, 0), b.mul(b.map("expm1", b.div(wide, alpha)), alpha), wide), x.dtype)


@operator("Softplus")
def softplus(b: Builder, x: Value) -> Value:
    """`log(1 + exp(x))`, in a form that cannot overflow."""
    wide = wide_float(b, x)
    small = b.map("exp", b.map("neg", b.map("abs", wide)))
    return b.cast(b.add(relu(b, wide), b.map("log1p", small)), x.dtype)


@operator("Softsign")
def softsign(b: Builder, x: Value) -> Value:
    wide = wide_float(b, x)
    return b.cast(b.div(wide, b.add(b.map("abs", wide), 1)), x.dtype)


@operator("Mish", since=18)
def mish(b: Builder, x: Value) -> Value:
    wide = wide_float(b, x)
    return b.cast(b.mul(wide, b.map("tanh", softplus(b, wide))), x.dtype)


@operator("Swish", since=24)
def swish(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    wide = wide_float(b, x)
    return b.cast(b.mul(wide, b.map("sigmoid", wide if alpha == 1 else b.mul(wide, alpha))), x.dtype)


@operator("Gelu", since=20)
def gelu(b: Builder, x: Value, *, approximate: Approximation = "none") -> Value:
    wide = wide_float(b, x)
    if approximate == "none":
        return b.cast(b.map("gelu", wide), x.dtype)
    # `(1 + tanh(t)) / 2` is `sigmoid(2 * t)`, which does not cancel where t is far below zero.
    scale = 2 * math.sqrt(2 / math.pi)
    doubled = b.mul(wide, b.add(b.mul(b.mul(wide, wide), 0.044715 * scale), scale))
    return b.cast(b.mul(wide, b.map("sigmoid", doubled)), x.dtype)


# ---------------------------------------------------------------- gated


def _gated(b: Builder, gate: Value, activated: Value, linear: Value) -> Value:
    expect_same_dtype(gate.type, linear.type)
    return b.cast(b.mul(activated, b.widen(b.conform(linear, gate.shape))), gate.dtype)


@operator("SwiGLU", since=28)
def swiglu(b: Builder, gate: Value, linear: Value, *, alpha: float = 1.0) -> Value:
    return _gated(b, gate, swish(b, wide_float(b, gate), alpha=alpha), linear)


@operator("GeGLU", since=29)
def geglu(b: Builder, gate: Value, linear: Value, *, approximate: Approximation = "none") -> Value:
    return _gated(b, gate, gelu(b, wide_float(b, gate), approximate=approximate), linear)
