"""The pointwise work and the normalisation around a layer of linear attention."""

from typing import Literal

from graphkiln.errors import UnsupportedError
from graphkiln.frontends.onnx.operators.activations import softplus, swish, wide_float
from graphkiln.frontends.onnx.operators.expectations import shaped
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.ir.condition import equal
from graphkiln.ir.module import Value
from graphkiln.ops import Builder, Normalize
from graphkiln.ops.rules import expect

DOMAIN = "com.microsoft"


@operator("LinearAttentionGate", domain=DOMAIN)
def linear_attention_gate(
    b: Builder, a: Value, dt_bias: Value, decay_scale: Value, rates: Value | None = None, *, node: Node
) -> list[Value]:
    expect(a.rank > 0, f"'a' must have an axis of heads, but is {a.type}")
    biased = b.add(wide_float(b, a), shaped(b, "dt_bias", dt_bias, a.shape[-1]))
    decay = b.cast(b.mul(softplus(b, biased), shaped(b, "decay_scale", decay_scale, a.shape[-1])), a.dtype)
    if rates is None:
        expect(not node.wants(1), "the output 'beta' needs the input 'b'")
        return [decay]
    return [decay, b.map("sigmoid", shaped(b, "b", rates, *a.shape))]


@operator("GatedRMSNorm", domain=DOMAIN)
def gated_rms_norm(
    b: Builder,
    x: Value,
    scale: Value,
    gate: Value,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = 1e-5,
) -> Value:
    size = b.static(scale.type.count)
    complaint = f"the last axis of {x.type} cannot be split into groups as long as the scale {scale.type}"
    expect(x.rank > 0 and size > 0, complaint)
    b.require(equal(x.shape[-1] % size, 0), complaint)
    shape = (*x.shape[:-1], x.shape[-1] // size, size)
    normal = b.emit(Normalize((x.rank,), epsilon, centered=False), b.reshape(wide_float(b, x), shape))
    gate = b.reshape(wide_float(b, shaped(b, "gate", gate, *x.shape)), shape)
    opened = b.map("sigmoid", gate) if activation == "sigmoid" else swish(b, gate)
    result = b.mul(b.mul(normal, b.reshape(wide_float(b, scale), [size])), opened)
    return b.cast(b.reshape(result, x.shape), x.dtype)


@operator("GatedAdd", domain=DOMAIN)
def gated_add(b: Builder, x: Value, y: Value, gate: Value, gate_weight: Value | None = None) -> Value:
    if gate_weight is not None:
        raise UnsupportedError("'gate_weight' is not supported")
    expect(x.rank > 0, f"'X' must have an axis of channels, but is {x.type}")
    return b.add(x, b.mul(shaped(b, "Y", y, *x.shape), shaped(b, "gate", gate, *x.shape[:-1], 1)))


@operator("ScaledSiLU", domain=DOMAIN)
def scaled_silu(b: Builder, x: Value, scale: Value | None = None, *, alpha: float = 1.0) -> Value:
    """Each of the three steps is rounded to the type of `x`."""
    factor = alpha if scale is None else wide_float(b, shaped(b, "scale", scale))
    scaled = b.cast(b.mul(wide_float(b, x), factor), x.dtype)
    return b.mul(scaled, b.map("sigmoid", scaled))
