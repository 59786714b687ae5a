"""The three transforms of Winograd's method, for floats and for integers.

A tile of inputs and the window both become the values of polynomials at a few points. There, convolving is
multiplying. Interpolation then turns the products into a tile of outputs.
"""

import math
from functools import cache

import numpy as np

from graphkiln.ir.immutable import immutable
from graphkiln.ir.types import FLOAT32, INT16, INT32, Array, DType
from graphkiln.planner.ir.expressions import Apply, ScalarExpr, literal

FLOAT_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
"""For each size of tile, the points besides infinity. The usual 1 and 2 would round worse."""
INTEGER_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}
"""With these, transformed bytes are at most 100 × 255, which fits int16."""
MAX_WINDOW_GAIN = 15
"""Along each axis. 15 × 15 × 128 fits int16."""


@immutable
class Transforms:
    """Each matrix acts along one axis, and is applied along both."""

    of_inputs: Array
    of_window: Array
    of_products: Array
    operand: DType = FLOAT32
    product: DType = FLOAT32
    gain: int = 1
    """The outputs come out this many times too large, so that all the factors can be whole numbers."""

    def input(self, pixel: ScalarExpr) -> ScalarExpr:
        return pixel if pixel.dtype == self.operand else Apply(self.operand, "cast", (pixel,))

    @property
    def of_taps(self) -> Array:
        """`of_window` along both axes at once: `[points, 9]`. Floats hold the integers exactly."""
        return np.kron(self.of_window, self.of_window).astype(FLOAT32)

    def output(self, transformed: ScalarExpr) -> ScalarExpr:
        return _exact_quotient(transformed, self.gain)


@cache
def transforms_for(tile: int, weights: DType) -> Transforms:
    points = np.array((FLOAT_POINTS if weights == FLOAT32 else INTEGER_POINTS)[tile], np.float64)

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    others = [np.delete(points, n) for n in range(len(points))]
    inputs = np.array([*(np.append(np.poly(roots)[::-1], 0) for roots in others), np.poly(points)[::-1]])
    scales = np.array([*(np.prod(point - roots) for point, roots in zip(points, others)), 1])
    if weights == FLOAT32:
        return Transforms(inputs, evaluation(3) / scales[:, None], evaluation(tile).T)
    gain = math.lcm(*map(int, scales))
    window = evaluation(3) * (gain / scales)[:, None]
    deferred = np.where(abs(window).sum(1) > MAX_WINDOW_GAIN, 2, 1)
    return Transforms(
        inputs, window / deferred[:, None], evaluation(tile).T * deferred, INT16, INT32, gain**2
    )


def _exact_quotient(multiple: ScalarExpr, divisor: int) -> ScalarExpr:
    """The int32 may have wrapped. An odd factor has an inverse, and each factor of two costs a top bit."""
    twos = divisor & -divisor
    if divisor > twos:
        inverse = np.uint32(pow(divisor // twos, -1, 2**32)).view(INT32)
        multiple = Apply(INT32, "mul", (multiple, literal(inverse, INT32)))
    return Apply(INT32, "shr", (multiple, literal(twos.bit_length() - 1, INT32))) if twos > 1 else multiple
