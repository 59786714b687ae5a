"""ONNX Runtime's operators on weights whose blocks hold their scales beside their codes."""

from typing import Literal

from graphkiln.errors import UnsupportedError
from graphkiln.frontends.onnx.operators.expectations import shaped
from graphkiln.frontends.onnx.operators.matmul import matmul
from graphkiln.frontends.onnx.operators.quantized.gguf import FORMATS, PackedBlocks
from graphkiln.frontends.onnx.operators.shapes import known_ints
from graphkiln.frontends.onnx.registry import operator
from graphkiln.ir.module import Value
from graphkiln.ir.narrow import BFLOAT16
from graphkiln.ir.size import MAX_AXIS_LENGTH, ceil_div
from graphkiln.ir.types import FLOAT16, FLOAT32, UINT8, DType, is_float
from graphkiln.ops import Builder
from graphkiln.ops.rules import expect

_PLAIN_TYPES = {0: FLOAT32, 1: FLOAT16, 30: BFLOAT16}
_BLOCK_TYPES = {
    2: "q4_0",
    6: "q5_0",
    8: "q8_0",
    13: "q5_k",
    14: "q6_k",
    20: "iq4_nl",
    23: "iq4_xs",
    42: "q2_0",
}
"""Both by ggml's numbers."""


@operator("GatherPacked", domain="com.microsoft")
def gather_packed(
    b: Builder, data: Value, indices: Value, *, packed_type: int, K: int, output_dtype: DType = BFLOAT16
) -> Value:
    """Only the rows that are asked for are decoded. An index outside the table stands for row 0."""
    if packed_type in _PLAIN_TYPES:
        elements, size = 1, _PLAIN_TYPES[packed_type].itemsize
    elif packed_type in _BLOCK_TYPES:
        elements, size, _ = FORMATS[f"gguf:{_BLOCK_TYPES[packed_type]}"]
    else:
        known = sorted([*_PLAIN_TYPES, *_BLOCK_TYPES])
        raise UnsupportedError(f"'packed_type' is {packed_type}, but must be one of {known}")
    expect(
        0 < K <= MAX_AXIS_LENGTH and K % elements == 0, f"'K' must be a multiple of {elements}, but is {K}"
    )
    expect(data.dtype == UINT8, f"'data' must be uint8, but is {data.type}")
    expect(is_float(output_dtype), "'output_dtype' must be a float type")
    data, indices = shaped(b, "data", data, None, K // elements * size), b.index(indices)
    is_inside = b.map("and", b.le(0, indices), b.lt(indices, data.shape[0]))
    rows = b.take(data, b.select(is_inside, indices, 0), 0)
    blocks = PackedBlocks(b, b.reshape(rows, (indices.type.count * (K // elements), size)))
    if packed_type in _PLAIN_TYPES:
        values = blocks.number(_PLAIN_TYPES[packed_type])
    else:
        values = FORMATS[f"gguf:{_BLOCK_TYPES[packed_type]}"][2](blocks)
    return b.cast(b.reshape(values, (*indices.shape, K)), output_dtype)


@operator("MatMulFpQ4", domain="com.microsoft")
def matmul_fp_q4(
    b: Builder, x: Value, packed: Value, shape: Value, *, blk_quant_type: Literal[0, 1] = 1
) -> Value:
    """Each column is a run of blocks of 32: a float32 scale, a zero point for the type 1, and the codes."""
    sizes = known_ints(b, shape)
    expect(len(sizes) == 2 and min(sizes) > 0, f"'B_shape' is {list(sizes)}, but must be that of a matrix")
    expect(packed.dtype == UINT8, f"'B' must be uint8, but is {packed.type}")
    (depth, columns), has_zero_points = sizes, blk_quant_type == 1
    elements = 32
    count, size = ceil_div(depth, elements), FLOAT32.itemsize + has_zero_points + elements // 2
    packed = shaped(b, "B", packed, columns * count * size)
    blocks = PackedBlocks(b, b.reshape(packed, (columns * count, size)))
    scales = blocks.number(FLOAT32)
    zero_points = b.cast(blocks.bytes(1), FLOAT32) if has_zero_points else 8
    weights = b.mul(b.sub(b.cast(blocks.fields(elements, 4, 16), FLOAT32), zero_points), scales)
    weights = b.narrow(b.reshape(weights, (columns, count * elements)), 1, 0, depth)
    return matmul(b, x, b.transpose(weights, (1, 0)))
