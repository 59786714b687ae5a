"""Non-maximum suppression, as a loop each of whose trips picks one box for every image and class."""

import math
from collections.abc import Sequence

from graphkiln.frontends.onnx.operators.reductions import position_of
from graphkiln.frontends.onnx.operators.selection import coordinates_of_true, true_positions
from graphkiln.frontends.onnx.operators.shapes import as_scalar, sizes_from
from graphkiln.frontends.onnx.registry import operator
from graphkiln.ir.module import Value
from graphkiln.ir.size import Size, minimum
from graphkiln.ir.types import FLOAT32
from graphkiln.ops import Builder, Gather, Trip
from graphkiln.ops.rules import expect


@operator("NonMaxSuppression")
def non_max_suppression(
    b: Builder,
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: bool = False,
) -> Value:
    complaint = f"the boxes {boxes.type} and scores {scores.type} are not float32 [B, N, 4] and [B, C, N]"
    expect(scores.rank == 3 and boxes.dtype == scores.dtype == FLOAT32, complaint)
    boxes = b.conform(boxes, (scores.shape[0], scores.shape[2], 4), complaint)
    most: Size = 0
    if max_output_boxes_per_class:
        (most,) = sizes_from(b, as_scalar(b, max_output_boxes_per_class, "max_output_boxes_per_class"))
    tolerated = as_scalar(b, iou_threshold, "iou_threshold") if iou_threshold else b.scalar(0, FLOAT32)
    passes = b.eq(scores, scores)
    if score_threshold:
        passes = b.lt(as_scalar(b, score_threshold, "score_threshold"), scores)

    # Most boxes score too low in every class, and need not be looked at on each trip.
    candidates = true_positions(b, b.reduce("max", passes, [0, 1]))
    (count,) = candidates.shape
    scores, passes = b.take(scores, candidates, 2), b.take(passes, candidates, 2)
    edges = _edges(b, b.take(boxes, candidates, 1), center_point_box)

    def pick(b: Builder, _: Size, carried: Sequence[Value]) -> Trip:
        (alive,) = carried
        numbers = b.iota(count)
        best = position_of(b, "max", b.select(alive, scores, -math.inf), b.select(alive, numbers, count), [2])
        picked = [b.emit(Gather((0, None)), edge, b.min(best, count - 1)) for edge in edges]
        overlap = _overlap(b, picked, [b.unsqueeze(edge, 1) for edge in edges])
        alive = b.map("and", alive, b.map("not", b.map("or", b.lt(tolerated, overlap), b.eq(numbers, best))))
        return Trip([alive], [b.squeeze(best, 2)], b.reshape(b.reduce("max", alive, range(3)), []))

    _, (picks,) = b.loop(pick, [passes], minimum(most, count))
    image, label, trip = coordinates_of_true(b, b.lt(b.move_axis(picks, 0, 2), count))
    box = b.take(candidates, b.emit(Gather((None, None, None)), picks, trip, image, label), 0)
    return b.concat([b.unsqueeze(column, 1) for column in (image, label, box)], 1)


def _edges(b: Builder, boxes: Value, centered: bool) -> list[Value]:
    """The low edge on each of the two axes, and then the high ones."""
    first, second = b.narrow(boxes, 2, 0, 2), b.narrow(boxes, 2, 2, 2)
    if centered:
        corners = b.sub(first, b.div(second, 2)), b.add(first, b.div(second, 2))
    else:
        corners = b.min(first, second), b.max(first, second)
    return [b.squeeze(b.narrow(corner, 2, axis, 1), 2) for corner in corners for axis in (0, 1)]


def _overlap(b: Builder, first: Sequence[Value], second: Sequence[Value]) -> Value:
    """Intersection over union. For two empty boxes it is NaN, which exceeds no threshold."""

    def area(top: Value, left: Value, bottom: Value, right: Value) -> Value:
        return b.mul(b.max(b.sub(bottom, top), 0), b.max(b.sub(right, left), 0))

    shared = area(*map(b.max, first[:2], second[:2]), *map(b.min, first[2:], second[2:]))
    return b.div(shared, b.sub(b.add(area(*first), area(*second)), shared))
