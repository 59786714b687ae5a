"""MoE and QMoE. They call the first layer FC1, the last FC2, and the linear half of a gated layer FC3."""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.frontends.onnx.operators.experts.formats import ExpertFormat, StoredLayer, floats
from graphkiln.frontends.onnx.operators.experts.layers import (
    ExpertActivation,
    ExpertFunction,
    Experts,
    Projection,
)
from graphkiln.frontends.onnx.operators.experts.routing import (
    best_experts,
    positive_shares,
    softmax_shares,
)
from graphkiln.frontends.onnx.operators.quantized.linear import MICROSOFT
from graphkiln.frontends.onnx.registry import operator
from graphkiln.ir.module import Value
from graphkiln.ir.size import product
from graphkiln.ops import Builder, MatMul
from graphkiln.ops.rules import expect

GateLayout: TypeAlias = Literal[0, 1, 2]
"""The columns of the gate and of the linear half lie in FC1 and FC3, take turns in FC1, or are its halves."""
ExpertBits: TypeAlias = Literal[2, 3, 4, 8]
LayerReader: TypeAlias = Callable[[int, int, int, int], Projection]
"""Gives the FC of some number, for so many experts, N and K."""


def _bias(b: Builder, bias: Value | None, number: int, count: int, columns: int) -> Value | None:
    return bias and floats(b, bias, f"fc{number}_experts_bias", count, columns)


def _tokens(b: Builder, x: Value) -> Value:
    expect(x.rank in (2, 3), f"the input must have 2 or 3 axes, but is {x.type}")
    return b.reshape(floats(b, x, "input", *x.shape), (product(x.shape[:-1]), b.static(x.shape[-1])))


def _sizes(b: Builder, rows: Value, last: Value, bits: int = 8) -> tuple[int, int, int]:
    """The number of experts, the length of a token, and its length within an expert.

    Each element of `last` holds `8 / bits` weights.
    """
    hidden, complaint = b.static(rows.shape[1]), f"'fc2_experts_weights' is {last.type}"
    expect(last.rank == 3, f"{complaint}, but must have 3 axes")
    count, *matrix = map(b.static, last.shape)
    elements = math.prod(matrix) * 8 // bits
    fits = min(elements, hidden) > 0 and elements % hidden == 0
    expect(fits, f"{complaint}, but a token has {hidden} elements")
    return count, hidden, elements // hidden


def _experts(
    b: Builder,
    read: LayerReader,
    sizes: tuple[int, int, int],
    activation: ExpertActivation,
    fusion: GateLayout,
    has_fc3: bool,
) -> Experts:
    count, hidden, inner = sizes
    last = read(2, count, hidden, inner)
    if activation.needs_gate and fusion:
        expect(not has_fc3, f"there cannot be an FC3 if 'swiglu_fusion' is {fusion}")
        both = read(1, count, 2 * inner, hidden)
        start, step = (1, 2) if fusion == 1 else (inner, 1)
        return Experts(both.columns(b, 0, inner, step), both.columns(b, start, inner, step), activation, last)
    expect(has_fc3 or not activation.needs_gate, f"{activation.name} needs FC3 if 'swiglu_fusion' is 0")
    linear = read(3, count, inner, hidden) if has_fc3 else None
    return Experts(read(1, count, inner, hidden), linear, activation, last)


@operator("MoE", domain=MICROSOFT)
def moe(
    b: Builder,
    x: Value,
    router_probs: Value,
    fc1_weights: Value,
    fc1_bias: Value | None,
    fc2_weights: Value,
    fc2_bias: Value | None = None,
    fc3_weights: Value | None = None,
    fc3_bias: Value | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: bool = False,
    use_sparse_mixer: Literal[0] = 0,
    activation_type: ExpertFunction = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: GateLayout = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: bool = False,
) -> Value:
    """Despite their name, the `router_probs` are logits."""
    layers = {1: (fc1_weights, fc1_bias), 2: (fc2_weights, fc2_bias), 3: (fc3_weights, fc3_bias)}

    def read(number: int, count: int, columns: int, depth: int) -> Projection:
        weights, bias = layers[number]
        name = f"fc{number}_experts_weights"
        if weights is None:
            raise ModelError(f"{name!r} is missing")
        if weights.shape[1:] == (depth, columns):  # Early models swap these sizes, but not the elements.
            weights = b.reshape(weights, (weights.shape[0], columns, depth))
        matrices = floats(b, weights, name, count, columns, depth)
        return Projection(MatMul(), [matrices], _bias(b, bias, number, count, columns))

    rows = _tokens(b, x)
    sizes = _sizes(b, rows, fc2_weights)
    activation = ExpertActivation(
        activation_type, activation_alpha, activation_beta, swiglu_limit, swiglu_limit_after_activation
    )
    experts = _experts(b, read, sizes, activation, swiglu_fusion, any(layers[3]))
    logits = floats(b, router_probs, "router_probs", rows.shape[0], sizes[0])
    chosen = best_experts(b, logits, k, last_wins=True)
    mixed = experts.mix(b, rows, chosen, softmax_shares(b, logits, chosen, normalize_routing_weights))
    return b.cast(b.reshape(mixed, x.shape), x.dtype)


@operator("QMoE", domain=MICROSOFT)
def qmoe(
    b: Builder,
    x: Value,
    router_probs: Value,
    fc1_weights: Value,
    fc1_scales: Value,
    fc1_bias: Value | None,
    fc2_weights: Value,
    fc2_scales: Value,
    fc2_bias: Value | None = None,
    fc3_weights: Value | None = None,
    fc3_scales: Value | None = None,
    fc3_bias: Value | None = None,
    fc1_zero_points: Value | None = None,
    fc2_zero_points: Value | None = None,
    fc3_zero_points: Value | None = None,
    router_weights: Value | None = None,
    fc1_global_scale: Value | None = None,
    fc2_global_scale: Value | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: bool = False,
    use_sparse_mixer: Literal[0] = 0,
    activation_type: ExpertFunction = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: GateLayout = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: bool = False,
    quant_type: Literal["int", "fp4", "nvfp4"] = "int",
    expert_weight_bits: ExpertBits = 4,
    fc1_expert_weight_bits: ExpertBits | None = None,
    fc2_expert_weight_bits: ExpertBits | None = None,
    fc3_expert_weight_bits: ExpertBits | None = None,
    block_size: int = 0,
    accuracy_level: int = 0,
    weights_prepacked: Literal[-1, 0, 1] = -1,  # To a CPU, the default means plain rows.
) -> Value:
    """For plain weights without `router_weights`, the shares add up to 1, as ONNX Runtime's CPU has it."""
    layers = {
        1: (fc1_weights, fc1_scales, fc1_zero_points, fc1_global_scale, fc1_bias),
        2: (fc2_weights, fc2_scales, fc2_zero_points, fc2_global_scale, fc2_bias),
        3: (fc3_weights, fc3_scales, fc3_zero_points, None, fc3_bias),
    }
    widths = fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits
    formats = {
        number: ExpertFormat(
            quant_type, bits or expert_weight_bits, block_size, weights_prepacked == 1, accuracy_level
        )
        for number, bits in enumerate(widths, 1)
    }

    def read(number: int, count: int, columns: int, depth: int) -> Projection:
        codes, scales, zero_points, global_scale, bias = layers[number]
        if codes is None or scales is None:
            raise ModelError(f"FC{number} needs both weights and scales")
        stored = StoredLayer(f"fc{number}", codes, scales, zero_points, global_scale)
        gemm, weights = formats[number].operands(b, stored, count, columns, depth)
        return Projection(gemm, weights, _bias(b, bias, number, count, columns))

    rows = _tokens(b, x)
    sizes = _sizes(b, rows, fc2_weights, formats[2].bits)
    activation = ExpertActivation(
        activation_type, activation_alpha, activation_beta, swiglu_limit, swiglu_limit_after_activation
    )
    experts = _experts(b, read, sizes, activation, swiglu_fusion, any(layers[3]))
    logits = floats(b, router_probs, "router_probs", rows.shape[0], sizes[0])
    is_plain = not (formats[1].is_for_gpus or formats[2].is_for_gpus)
    chosen = best_experts(b, logits, k, last_wins=is_plain)
    if router_weights is None:
        shares = softmax_shares(b, logits, chosen, normalize_routing_weights or is_plain)
    else:
        shares = b.take_along_last(floats(b, router_weights, "router_weights", *logits.shape), chosen)
        if is_plain:
            shares = positive_shares(b, shares, normalize_routing_weights)
        elif normalize_routing_weights:  # ONNX Runtime's CPU ignores it here, so the meaning is in doubt.
            raise UnsupportedError(
                "'router_weights' can be normalised only for plain weights of 2, 4 or 8 bits"
            )
    return b.cast(b.reshape(experts.mix(b, rows, chosen, shares), x.shape), x.dtype)
