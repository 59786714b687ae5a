"""Reads the formats of QMoE's weights as the operands of a `BlockMatMul`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from graphkiln.errors import UnsupportedError
from graphkiln.frontends.onnx.operators.quantized.weights import unpack
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Value
from graphkiln.ir.size import Size
from graphkiln.ir.types import FLOAT32, UINT8, Array, is_float, show
from graphkiln.ops import Builder, constant_of
from graphkiln.ops.quantized import MAX_BLOCK_SIZE, BlockMatMul
from graphkiln.ops.rules import expect

FP4_BLOCK_SIZES = {"fp4": 32, "nvfp4": 16}
_FP4_AS_BYTES = np.array([128 + sign * n for sign in (1, -1) for n in (0, 1, 2, 3, 4, 6, 8, 12)], UINT8)
"""Twice each number of E2M1 is an integer. These are their codes of 8 bits."""
TILE_DEPTH = 64


def shaped(b: Builder, x: Value, name: str, *shape: Size) -> Value:
    return b.conform(x, shape, f"{name!r} must be {show(shape)}, but is {x.type}")


def floats(b: Builder, x: Value, name: str, *shape: Size) -> Value:
    expect(is_float(x.dtype) and x.dtype.itemsize <= 4, f"{name!r} cannot be {x.type}")
    return b.cast(shaped(b, x, name, *shape), FLOAT32)


class StoredLayer(NamedTuple):
    """The inputs for one FC of all the experts."""

    name: str
    codes: Value
    scales: Value
    zero_points: Value | None
    global_scale: Value | None


@immutable
class ExpertFormat:
    quant_type: str
    bits: int
    block_size: int
    """Or 0 for a scale to each column."""
    is_prepacked: bool
    accuracy_level: int

    def __post_init__(self) -> None:
        expect(self.block_size >= 0, f"'block_size' is {self.block_size}, but must not be negative")
        if size := FP4_BLOCK_SIZES.get(self.quant_type):
            fits = self.bits == 4 and self.block_size in (0, size)
            expect(fits, f"{self.quant_type} has 4 bits, and blocks of {size}")
            if not self.is_prepacked:
                raise UnsupportedError(f"{self.quant_type} is supported only if 'weights_prepacked' is 1")
        elif self.is_prepacked and self.bits not in (2, 4):
            raise UnsupportedError(f"'weights_prepacked' is 1, which is not supported for {self.bits} bits")

    @property
    def is_for_gpus(self) -> bool:
        """These formats were made for CUDA's kernels. The others have plain rows of codes."""
        return self.is_prepacked or self.bits == 3

    def operands(self, b: Builder, stored: StoredLayer, *shape: int) -> tuple[BlockMatMul, list[Value]]:
        """`shape` has the experts, N and K. A scale for a whole column is repeated for each of its blocks."""
        (name, _, scales, zero_points, global_scale), (count, columns, depth) = stored, shape
        codes, bits = self._codes(b, stored, *shape)
        has_blocks = scales.rank == 3 and scales.shape[2] != 1
        block = (self.block_size or depth // max(b.static(scales.shape[2]), 1)) if has_blocks else depth
        expect(block > 0 and depth % block == 0, f"{depth} weights cannot be cut into blocks of {block}")
        grid = (count, columns, depth // block)
        *outer, length = given = grid if scales.rank == 3 else grid[:2]
        factors = b.reshape(floats(b, scales, f"{name}_scales", *given), grid)
        is_fp4 = self.quant_type in FP4_BLOCK_SIZES
        expect((global_scale is not None) == is_fp4, f"'{name}_global_scale' is for FP4, which needs it")
        if global_scale is not None:
            halves = b.mul(floats(b, global_scale, f"{name}_global_scale", count), 0.5)
            factors = b.mul(factors, b.unsqueeze(halves, 1, 2))
        if zero_points is None:
            offsets = b.full(grid, 2 ** (bits - 1), FLOAT32)
        else:
            if self.is_for_gpus:
                raise UnsupportedError("zero points are supported only for plain weights of 2, 4 or 8 bits")
            packed = shaped(b, zero_points, f"{name}_zero_points", *outer, -(-length * bits // 8))
            offsets = b.reshape(b.cast(b.narrow(unpack(b, packed, bits), -1, 0, length), FLOAT32), grid)
        size = block if has_blocks and block <= MAX_BLOCK_SIZE else math.gcd(block, MAX_BLOCK_SIZE)
        expect(size * bits % 8 == 0, f"a block of {block} weights of {bits} bits does not fill whole bytes")
        offsets, factors = (b.repeat(each, 2, block // size) for each in (offsets, factors))
        weights = [b.reshape(codes, (*factors.shape, size * bits // 8)), offsets, factors]
        return BlockMatMul(bits, size, in_bytes=scales.rank == 3 and self._may_round), weights

    @property
    def _may_round(self) -> bool:
        """By the schema, blocks of 8 bits take int8 activations at every level."""
        return self.block_size > 0 and not self.is_for_gpus and (self.bits == 8 or self.accuracy_level == 4)

    def _codes(self, b: Builder, stored: StoredLayer, *shape: int) -> tuple[Value, int]:
        """As plain rows, and how many bits each then has."""
        (count, columns, depth), codes, name = shape, stored.codes, f"{stored.name}_experts_weights"
        expect(codes.dtype == UINT8, f"{name!r} must be uint8, but is {codes.type}")
        expect(depth * self.bits % 8 == 0, f"{depth} weights of {self.bits} bits do not fill whole bytes")
        rows = count, columns, depth * self.bits // 8
        if codes.shape == (count, depth, columns * self.bits / 8) != rows:
            if not self.is_prepacked:
                raise UnsupportedError(f"{name!r} is laid out for CUDA, but 'weights_prepacked' is not 1")
            codes = b.reshape(codes, rows)  # Only the sizes are swapped.
        codes = shaped(b, codes, name, *rows)
        if not self.is_for_gpus:
            return codes, self.bits
        if (array := constant_of(codes)) is None:
            raise UnsupportedError(f"in this format, {name!r} must be a constant")
        if self.quant_type in FP4_BLOCK_SIZES:
            return b.constant(_recoded(array, 4, 8, _FP4_AS_BYTES.take)), 8
        if self.bits == 3:
            return b.constant(_recoded(array, 3, 4, lambda fields: fields + 4)), 4
        fits = depth % TILE_DEPTH == 0 and columns * self.bits % 16 == 0
        expect(fits, f"prepacked weights come in tiles of {16 // self.bits} × {TILE_DEPTH}, unlike {name!r}")
        return b.constant(_recoded(array, self.bits, self.bits, self._untiled)), self.bits

    def _untiled(self, fields: Array) -> Array:
        """A tile holds a piece of several columns. In each 16 bytes of it, every eighth code comes first."""
        (columns, depth), together, run = fields.shape, 16 // self.bits, 128 // self.bits
        tiles = fields.reshape(-1, depth // TILE_DEPTH, together, TILE_DEPTH // run, 8, run // 8)
        return tiles.transpose(0, 2, 1, 3, 5, 4).reshape(columns, depth)


def _recoded(stack: Array, bits: int, new_bits: int, change: Callable[[Array], Array]) -> Array:
    """Rows are streams of fields, from the lowest bit. Only one matrix at a time has a byte for each."""
    count, columns, length = stack.shape
    out, per_byte = np.empty((count, columns, length * new_bits // bits), UINT8), 8 // new_bits
    word_bytes = math.lcm(bits, 8) // 8
    for matrix, target in zip(stack, out):
        parts = matrix.reshape(columns, -1, word_bytes).astype(UINT8 if word_bytes == 1 else np.uint32)
        words = sum((parts[..., n] << (8 * n) for n in range(1, word_bytes)), parts[..., 0])
        split = [((words >> at) & (2**bits - 1)).astype(UINT8) for at in range(0, 8 * word_bytes, bits)]
        fields = change(np.stack(split, -1).reshape(columns, -1))
        target[:] = sum(fields[:, n::per_byte] << (n * new_bits) for n in range(per_byte))
    return out
