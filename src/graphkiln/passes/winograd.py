"""Decides which convolutions use Winograd's method, and with which size of tile."""

import math
from dataclasses import replace

import numpy as np

from graphkiln.ir.module import Value
from graphkiln.ir.size import bounds
from graphkiln.ir.types import FLOAT32
from graphkiln.ops import Conv, constant_of
from graphkiln.passes.driver import Rewriter

WEIGHT_COST = 20
"""Bringing one weight from memory takes about as long as this many multiplications by it."""
TRANSFORM_COST = 40
"""The same for transforming one element, and for its way through the caches."""
USUAL_SIDE = 32
"""Stands in for a height or a width that is known only at run time."""


def choose_tile(b: Rewriter, value: Value) -> Value | None:
    conv = value.op
    if not isinstance(conv, Conv) or (conv.strides, conv.dilations, conv.groups) != ((1, 1), (1, 1), 1):
        return None
    weights = constant_of(value.args[1])
    if weights is None or weights.dtype != FLOAT32 or weights.shape[2:] != (3, 3):
        return None
    maps, channels = weights.shape[:2]
    images = max(bounds(value.shape[0])[0], 1)
    sides = [side if isinstance(side, int) else USUAL_SIDE for side in conv.positions]

    def cost(tile: int) -> float:
        tiles = images * math.prod(-(-side // tile) for side in sides)
        points = (tile + 2) ** 2
        transforms = 0 if tile == 1 else TRANSFORM_COST * tiles * (maps + channels)
        return float(points * (maps * channels * math.hypot(tiles, WEIGHT_COST) + transforms))

    tile = min((1, 2, 4), key=cost)
    return b.emit(replace(conv, tile=tile), *value.args) if tile > 1 and np.isfinite(weights).all() else None
