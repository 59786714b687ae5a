"""What ONNX Runtime's dynamic quantiser makes of whole layers. Each dequantises and applies the layer."""

from graphkiln.frontends.onnx.operators.attention.multi_head import projected_attention
from graphkiln.frontends.onnx.operators.fused_normalization import embed_layer_normalization
from graphkiln.frontends.onnx.operators.quantized.linear import MICROSOFT, dequantize
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.ir.module import Value
from graphkiln.ops import Builder


@operator("QAttention", domain=MICROSOFT)
def quantized_attention(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask_index: Value | None = None,
    x_zero_point: Value | None = None,
    weight_zero_point: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    do_rotary: bool = False,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: bool = False,
    node: Node,
) -> list[Value | None]:
    return projected_attention(
        b,
        dequantize(b, x, x_scale, x_zero_point),
        dequantize(b, weights, weight_scale, weight_zero_point),
        bias,
        mask_index,
        past,
        num_heads=num_heads,
        do_rotary=do_rotary,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
        node=node,
    )


@operator("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_normalization(
    b: Builder,
    input_ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    word_scale: Value,
    position_scale: Value,
    segment_scale: Value | None,
    gamma_scale: Value,
    beta_scale: Value,
    word_zero_point: Value,
    position_zero_point: Value,
    segment_zero_point: Value | None,
    gamma_zero_point: Value,
    beta_zero_point: Value,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    return embed_layer_normalization(
        b,
        input_ids,
        segment_ids,
        dequantize(b, words, word_scale, word_zero_point),
        dequantize(b, positions, position_scale, position_zero_point),
        segments and segment_scale and dequantize(b, segments, segment_scale, segment_zero_point),
        dequantize(b, gamma, gamma_scale, gamma_zero_point),
        dequantize(b, beta, beta_scale, beta_zero_point),
        mask,
        epsilon=epsilon,
    )
