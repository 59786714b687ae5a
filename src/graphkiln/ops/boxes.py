"""Non-maximum suppression."""

import math
from collections.abc import Sequence

from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Value
from graphkiln.ir.size import Size
from graphkiln.ir.types import BOOL, FLOAT32, INT64, TensorType
from graphkiln.ops.builder import Builder
from graphkiln.ops.composite import Composite
from graphkiln.ops.indexing import Gather
from graphkiln.ops.nesting import Trip
from graphkiln.ops.rules import expect


@immutable
class Suppress(Composite):
    """For each image and class, picks the best box that overlaps none of those picked before it.

    | operand   | shape     | meaning                                                    |
    |-----------|-----------|------------------------------------------------------------|
    | boxes     | [B, N, 4] | the low edge on each of two axes, and then the high ones   |
    | scores    | [B, C, N] | of equal ones, the first is best                           |
    | passes    | [B, C, N] | whether a box may be picked at all. A score of NaN may not |
    | tolerated | []        | the largest intersection over union that is no overlap     |

    The result is `[B, C, picks]`, and has N where the boxes have run out.
    """

    picks: Size
    candidates: Size
    """No more boxes than this pass for any image and class."""

    def infer(self, *args: TensorType) -> TensorType:
        boxes, scores, passes, tolerated = args
        fits = boxes == TensorType(FLOAT32, (*scores.shape[::2], 4)) and passes == TensorType(
            BOOL, scores.shape
        )
        expect(fits and tolerated == scores.with_shape(()), f"{boxes} and {scores} do not fit together")
        return TensorType(INT64, (*scores.shape[:2], self.picks))

    def decompose(self, b: Builder, *args: Value) -> Value:
        """Each trip picks one box for every image and class."""
        boxes, scores, passes, tolerated = args
        count, shape = scores.shape[2], (*scores.shape[:2], self.picks)
        edges = [b.squeeze(b.narrow(boxes, 2, n, 1), 2) for n in range(4)]

        def pick(b: Builder, _: Size, carried: Sequence[Value]) -> Trip:
            (alive,), numbers = carried, b.iota(count)
            is_best = b.eq(scores, b.reduce("max", b.select(alive, scores, -math.inf), [2]))
            best = b.min(b.reduce("min", b.select(b.map("and", alive, is_best), numbers, count), [2]), count)
            picked = [b.emit(Gather((0, None)), edge, b.min(best, count - 1)) for edge in edges]
            overlap = _overlap(b, picked, [b.unsqueeze(edge, 1) for edge in edges])
            is_out = b.map("or", b.lt(tolerated, overlap), b.eq(numbers, best))
            alive = b.map("and", alive, b.map("not", is_out))
            return Trip([alive], [b.squeeze(best, 2)], b.any_true(alive))

        if 0 in shape:
            return b.full(shape, 0, INT64)
        _, (picks,) = b.loop(pick, [passes], self.picks)
        return b.pad(b.move_axis(picks, 0, 2), (0, 0, 0), shape, count)


def _overlap(b: Builder, first: Sequence[Value], second: Sequence[Value]) -> Value:
    """Intersection over union. For two empty boxes it is NaN, which exceeds no threshold."""

    def area(top: Value, left: Value, bottom: Value, right: Value) -> Value:
        return b.mul(b.max(b.sub(bottom, top), 0), b.max(b.sub(right, left), 0))

    shared = area(*map(b.max, first[:2], second[:2]), *map(b.min, first[2:], second[2:]))
    return b.div(shared, b.sub(b.add(area(*first), area(*second)), shared))
