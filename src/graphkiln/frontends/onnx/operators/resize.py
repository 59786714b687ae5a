"""Resize and Upsample. They work on one axis after another, each with a small table of taps."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Literal, TypeAlias

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.interpolation import (
    Taps,
    as_float,
    cubic,
    nearest_index,
    saturated,
    triangle,
    weigh,
    within,
)
from graphkiln.frontends.onnx.registry import Floats, Ints, operator
from graphkiln.ir.condition import equal, less_equal
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Value
from graphkiln.ir.size import MAX_AXIS_LENGTH, Size, floor_div, maximum, minimum, typical
from graphkiln.ir.types import FLOAT32, FLOAT64, INT64, is_float
from graphkiln.ops import Builder, Concat, scalar_of
from graphkiln.ops.rules import expect
from graphkiln.ops.views import replaced

Transformation: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
NearestMode: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
AspectPolicy: TypeAlias = Literal["stretch", "not_larger", "not_smaller"]

_REPEATING = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *(
        (centred, rounding)
        for centred in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
        for rounding in ("round_prefer_floor", "round_prefer_ceil")
    ),
}
"""With these, a whole scale in the nearest mode just repeats each element."""


@immutable
class _Stretch:
    """What happens to one axis."""

    axis: int
    old: Size
    new: Size
    scale: Value | None = None
    """A scalar. Without it the scale is exactly `new / old`."""

    def unscale(self, b: Builder, distances: Value) -> Value:
        if self.scale is None:
            return b.div(b.mul(distances, self.old), maximum(self.new, 1))
        return b.div(distances, b.cast(self.scale, FLOAT64))

    @property
    def turn(self) -> tuple[bool, int]:
        """Inner axes are the slowest to gather along, so they go when the tensor is smallest."""
        grows = typical(self.new) >= typical(self.old)
        return grows, -self.axis if grows else self.axis

    @property
    def whole_scale(self) -> int | None:
        times = floor_div(self.new, self.old)
        if isinstance(times, int) and self.new == times * self.old:
            return times if self.scale is None or scalar_of(self.scale) == times else None
        return None


@operator("Resize", since=11)
def resize(
    b: Builder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: bool = False,
    axes: Ints | None = None,
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: AspectPolicy = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: NearestMode = "round_prefer_floor",
) -> Value:
    resized = b.axes(range(x.rank) if axes is None else axes, x.rank)
    stretches = _stretches(b, x, resized, scales, sizes, keep_aspect_ratio_policy)
    crops: Sequence[tuple[Value, Value] | None] = [None] * len(resized)
    if coordinate_transformation_mode == "tf_crop_and_resize" and roi is not None and roi.type.count != 0:
        ends = _entries(b, b.cast(roi, FLOAT64), 2 * len(resized), "roi")
        crops = list(zip(ends, ends[len(resized) :]))
    y = x if mode == "nearest" else as_float(b, x)
    outside = []
    for stretch, crop in sorted(zip(stretches, crops), key=lambda pair: pair[0].turn):
        keeps_points = crop is None or tuple(map(scalar_of, crop)) == (0, 1)
        if (
            stretch.whole_scale == 1
            and keeps_points
            and coordinate_transformation_mode != "tf_half_pixel_for_nn"
        ):
            continue
        points = _source_points(b, stretch, coordinate_transformation_mode, crop)
        if mode != "nearest":
            taps = _taps(b, stretch, points, mode, cubic_coeff_a, antialias, exclude_outside)
            y = _interpolate(b, y, stretch, taps)
        elif stretch.whole_scale and (coordinate_transformation_mode, nearest_mode) in _REPEATING:
            y = b.repeat(y, stretch.axis, stretch.whole_scale)
        else:
            y = b.take(
                y, nearest_index(b, _round(b, stretch, points, nearest_mode), stretch.old), stretch.axis
            )
        if crop is not None:
            points = b.reshape(points, replaced([1] * x.rank, stretch.axis, stretch.new))
            outside.append(b.map("not", within(b, points, 0, stretch.old - 1)))
    for beyond in outside:
        y = b.select(beyond, b.scalar(b.constant(extrapolation_value), y.dtype), y)
    return y if mode == "nearest" else saturated(b, y if is_float(x.dtype) else b.map("round", y), x.dtype)


@operator("Upsample", since=7)
@operator("Resize", since=10)
def upsample(
    b: Builder,
    x: Value,
    scales: Value | Floats,
    *,
    mode: Literal["nearest", "linear", "bilinear"] = "nearest",
) -> Value:
    factors = scales if isinstance(scales, Value) else b.constant(scales, FLOAT32)
    if mode != "nearest":
        return resize(b, x, scales=factors, mode="linear", coordinate_transformation_mode="asymmetric")
    for stretch in _stretches(b, x, tuple(range(x.rank)), factors, None, "stretch")[::-1]:
        if stretch.whole_scale:
            x = b.repeat(x, stretch.axis, stretch.whole_scale)
        else:
            points = _source_points(b, stretch, "asymmetric", None)
            down, up = _round(b, stretch, points, "floor"), _round(b, stretch, points, "ceil")
            shrinks = b.lt(stretch.new, stretch.old)
            x = b.take(x, nearest_index(b, b.select(shrinks, up, down), stretch.old), stretch.axis)
    return x


# ---------------------------------------------------------------- the new shape


def _stretches(
    b: Builder, x: Value, axes: Ints, scales: Value | None, sizes: Value | None, policy: AspectPolicy
) -> Sequence[_Stretch]:
    lengths = [x.shape[axis] for axis in axes]
    if sizes is not None and sizes.type.count != 0:
        if scales is not None:  # Opset 11 has no way to omit it but an empty tensor.
            b.require(equal(scales.type.count, 0), "only one of 'scales' and 'sizes' may be given")
        asked = b.sizes(_one_each(b, sizes, len(axes), "sizes"), 0, MAX_AXIS_LENGTH)
        found = [_Stretch(axis, old, b.named(new)) for axis, old, new in zip(axes, lengths, asked)]
        found = found if policy == "stretch" else _keep_aspect(b, found, policy)
    elif scales is not None:
        expect(is_float(scales.dtype), f"'scales' must hold floats, but is {scales.type}")
        factors = _entries(b, b.cast(scales, FLOAT32), len(axes), "scales")
        found = [
            _Stretch(axis, n, _scaled(b, n, scale), scale) for axis, n, scale in zip(axes, lengths, factors)
        ]
    else:
        raise ModelError("one of 'scales' and 'sizes' must be given")
    for stretch in found:
        b.require(less_equal(minimum(stretch.new, 1), stretch.old), f"an empty axis of {x.type} cannot grow")
    return b.shape_env.resolve(tuple(found))


def _one_each(b: Builder, vector: Value, count: int, name: str) -> Value:
    return b.conform(vector, [count], f"{name!r} must have {count} values, but is {vector.type}")


def _entries(b: Builder, vector: Value, count: int, name: str) -> list[Value]:
    """Exporters join constant scales for the batch and channels to computed ones. They stay constant here."""
    vector = _one_each(b, vector, count, name)
    parts = vector.args if isinstance(vector.op, Concat) else [vector]
    return [b.reshape(b.narrow(part, 0, n, 1), ()) for part in parts for n in range(b.static(part.shape[0]))]


def _scaled(b: Builder, length: Size, scale: Value) -> Size:
    """The product is rounded to float32 first, so that 0.7 of 10 is 7."""
    known: float | None = scalar_of(scale)
    if known is not None:
        expect(0 < known < MAX_AXIS_LENGTH, f"a scale is {known}, but must be positive and finite")
        numerator, denominator = known.as_integer_ratio()
        if denominator <= 256:
            return length * numerator // denominator  # It stays a function of the input's shape.
    product = b.select(b.lt(0, scale), b.mul(scale, length), -1)
    return _as_size(b, product)


def _as_size(b: Builder, length: Value) -> Size:
    return b.named(b.sizes(b.cast(length, INT64), 0, MAX_AXIS_LENGTH)[0])


def _keep_aspect(b: Builder, asked: list[_Stretch], policy: AspectPolicy) -> list[_Stretch]:
    ratios = (b.div(b.scalar(stretch.new, FLOAT64), stretch.old) for stretch in asked)
    scale = reduce(b.min if policy == "not_larger" else b.max, ratios)
    return [_Stretch(s.axis, s.old, _as_size(b, b.add(b.mul(scale, s.old), 0.5)), scale) for s in asked]


# ---------------------------------------------------------------- the new elements


def _source_points(
    b: Builder, stretch: _Stretch, transformation: Transformation, crop: tuple[Value, Value] | None
) -> Value:
    """Where on the old axis each element of the new one lies."""
    old, new = stretch.old, stretch.new
    steps = b.cast(b.iota(new), FLOAT64)
    centres = stretch.unscale(b, b.add(steps, 0.5))
    match transformation:
        case "asymmetric":
            return stretch.unscale(b, steps)
        case "tf_half_pixel_for_nn":
            return centres
        case "half_pixel":
            return b.sub(centres, 0.5)
        case "pytorch_half_pixel":
            return b.select(b.lt(1, new), b.sub(centres, 0.5), 0)
        case "half_pixel_symmetric":
            uncovered = b.sub(old, stretch.unscale(b, b.scalar(new, FLOAT64)))
            return b.add(b.sub(centres, 0.5), b.div(uncovered, 2))
    corners = b.div(b.mul(steps, old - 1), maximum(new - 1, 1))
    if transformation == "align_corners":
        return corners
    start, end = crop or (b.scalar(0, FLOAT64), b.scalar(1, FLOAT64))
    corners = b.select(b.lt(1, new), corners, b.div(b.scalar(old - 1, FLOAT64), 2))
    return b.add(b.mul(start, old - 1), b.mul(corners, b.sub(end, start)))


def _round(b: Builder, stretch: _Stretch, points: Value, rounding: NearestMode) -> Value:
    if stretch.scale is not None:
        # 3 / 0.6 must be 5, so a point that misses a tie by no more than the scale's own rounding is one.
        ties = b.mul(b.map("round", b.mul(points, 2)), 0.5)
        slack = b.mul(b.add(points, 1), 2.0**-24)
        points = b.select(b.le(b.map("abs", b.sub(points, ties)), slack), ties, points)
    if rounding == "round_prefer_floor":
        return b.map("ceil", b.sub(points, 0.5))
    return b.map("floor", b.add(points, 0.5)) if rounding == "round_prefer_ceil" else b.map(rounding, points)


def _taps(
    b: Builder, stretch: _Stretch, points: Value, mode: str, a: float, antialias: bool, exclude_outside: bool
) -> Taps:
    weight_at, reach = (triangle, 1) if mode == "linear" else (partial(cubic, a=a), 2)
    if antialias:
        width = b.max(b.min(stretch.unscale(b, b.scalar(1, FLOAT64)), stretch.old), 1)
        taps = Taps.around(b, points, weight_at, _as_size(b, b.map("ceil", b.mul(width, reach))), width)
    else:
        taps = Taps.around(b, points, weight_at, reach)
    if exclude_outside:
        taps = taps.inside(b, stretch.old)
    if antialias or exclude_outside:
        return Taps(taps.positions, b.div(taps.weights, b.reduce("add", taps.weights, [0])))
    return taps


def _interpolate(b: Builder, x: Value, stretch: _Stretch, taps: Taps) -> Value:
    axis = stretch.axis
    values = b.take(x, nearest_index(b, taps.positions, stretch.old), axis)
    weights = b.reshape(b.cast(taps.weights, x.dtype), replaced([1] * x.rank, axis, *taps.weights.shape))
    return b.squeeze(b.reduce("add", weigh(b, values, weights), [axis]), axis)
