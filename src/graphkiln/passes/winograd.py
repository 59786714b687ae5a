"""Decides which convolutions use Winograd's method, and with which size of tile."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from graphkiln.ir.module import Value
from graphkiln.ir.size import bounds
from graphkiln.ir.types import FLOAT32, INT8, INT16, UINT8, Array, DType
from graphkiln.ops import Conv, constant_of
from graphkiln.passes.driver import Rewrite, Rewriter

BYTE_COST = 5
"""Bringing one byte of weights from memory takes about as long as this many multiplications of float32."""
TRANSFORM_COST = 40
"""The same for transforming one element, and for its way through the caches."""
BANDED_TRANSFORM_COST = 10
MAX_BANDED_WEIGHTS = 64 * 64
"""For each point. So few stay in the cache, and then so do the elements."""
MAX_WEIGHT = 2.0**64
"""With larger ones, a transform might overflow where the direct method does not."""
USUAL_SIDE = 32
"""Stands in for a height or a width that is known only at run time."""

OPERANDS = {FLOAT32: [(FLOAT32, FLOAT32), (FLOAT32, FLOAT32)], INT8: [(UINT8, INT8), (INT16, INT16)]}
"""By the type of the weights: what the direct method multiplies, and what Winograd's does."""
EXACT_BITS = {2: 29, 4: 25}
"""By the tile. Integer transforms give 4 or 576 times each sum, modulo 2 ** 32. Smaller sums survive that."""


def tile_chooser(multiply_cost: Callable[[DType, DType], float], lanes: int) -> Rewrite:
    """`multiply_cost` says how long the target takes to multiply two types, with float32 as 1."""

    def choose_tile(b: Rewriter, value: Value) -> Value | None:
        conv = value.op
        if not isinstance(conv, Conv) or (conv.strides, conv.dilations, conv.groups) != ((1, 1), (1, 1), 1):
            return None
        weights = constant_of(value.args[1])
        if weights is None or weights.dtype not in OPERANDS or weights.shape[2:] != (3, 3):
            return None
        if value.args[0].dtype == INT8:  # Only a processor with dot products has those, and they are cheaper.
            return None
        channels = weights.shape[1]
        maps, padded_channels = (-(-count // lanes) * lanes for count in weights.shape[:2])
        per_element = BANDED_TRANSFORM_COST if maps * channels <= MAX_BANDED_WEIGHTS else TRANSFORM_COST
        images = max(bounds(value.shape[0])[0], 1)
        sides = [side if isinstance(side, int) else USUAL_SIDE for side in conv.positions]

        def cost(tile: int) -> float:
            tiles = images * math.prod(-(-side // tile) for side in sides)
            lhs, rhs = OPERANDS[weights.dtype][tile > 1]
            per_weight = math.hypot(tiles * multiply_cost(lhs, rhs), BYTE_COST * rhs.itemsize)
            transforms = 0 if tile == 1 else per_element * tiles * (maps + padded_channels)
            return float((tile + 2) ** 2 * (maps * channels * per_weight + transforms))

        tile = next(tile for tile in sorted((1, 2, 4), key=cost) if tile == 1 or _suits(weights, tile))
        return b.emit(replace(conv, tile=tile), *value.args) if tile > 1 else None

    return choose_tile


def _suits(weights: Array, tile: int) -> bool:
    if weights.dtype == FLOAT32:
        return bool(weights.min(initial=0) > -MAX_WEIGHT and weights.max(initial=0) < MAX_WEIGHT)
    extremes = (part(weights, 0).sum((1, 2, 3), np.int64) for part in (np.maximum, np.minimum))
    return all(255 * abs(sums).max(initial=0) < 2 ** EXACT_BITS[tile] for sums in extremes)
