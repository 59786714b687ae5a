"""Operators that extend a tensor, or blank out a part of it."""

from collections.abc import Mapping, Sequence
from typing import Literal

from graphkiln.frontends.onnx.operators.shapes import as_scalar, lengths_from, sizes_from, spread
from graphkiln.frontends.onnx.registry import Ints, operator
from graphkiln.ir.condition import less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.size import Size, maximum, minimum, never_negative
from graphkiln.ir.types import INT64, STRING, DType, show
from graphkiln.ops import Builder, Gather
from graphkiln.ops.rules import expect, expect_same_dtype


def _blank(b: Builder, dtype: DType) -> Value:
    return b.constant("" if dtype == STRING else 0, dtype)


@operator("Pad", since=2)
def pad(
    b: Builder,
    data: Value,
    pads: Value | Ints,
    constant_value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    value: float | None = None,  # Before opset 11.
) -> Value:
    amounts = sizes_from(b, pads)
    half = len(amounts) // 2
    complaint = f"'pads' has {len(amounts)} values, but needs two for each padded axis of {data.type}"
    expect(len(amounts) == 2 * (half if axes else data.rank), complaint)
    before, after = (spread(b, part, axes, [0] * data.rank) for part in (amounts[:half], amounts[half:]))
    shape = [first + size + last for first, size, last in zip(before, data.shape, after)]
    for size in shape:
        b.require(less_equal(0, size), f"the pads {show(amounts)} remove more than {data.type} holds")
    shape = [b.named(size) for size in shape]
    if mode == "constant":
        if constant_value is None or constant_value.type.count == 0:
            return b.pad(data, before, shape, _blank(b, data.dtype) if value is None else value)
        expect_same_dtype(data.type, constant_value.type)
        return b.pad(data, before, shape, as_scalar(b, constant_value, "constant_value"))
    sources = {}
    for axis, (first, size, last) in enumerate(zip(before, data.shape, after)):
        if (first, last) != (0, 0):
            # Negative pads crop first, and what is left is mirrored or repeated.
            kept = size + minimum(first, 0) + minimum(last, 0)
            b.require(
                less_equal(minimum(shape[axis], 1), kept), f"nothing is left of {data.type} to pad with"
            )
            position = b.sub(b.iota(shape[axis], axis, data.rank), maximum(first, 0))
            sources[axis] = b.sub(_fold_into(b, position, kept, mode), minimum(first, 0))
    columns = data.rank - 1
    if columns not in sources or not (never_negative(before[-1]) and never_negative(after[-1])):
        return _gathered(b, data, sources, shape)

    def margin(start: Size, width: Size) -> Value:
        part = {**sources, columns: b.narrow(sources[columns], columns, start, width)}
        return _gathered(b, data, part, (*shape[:-1], width))

    # Between its margins a row is copied, which is far quicker than gathering it.
    rows = {axis: source for axis, source in sources.items() if axis != columns}
    middle = _gathered(b, data, rows, (*shape[:-1], data.shape[-1]))
    return b.concat([margin(0, before[-1]), middle, margin(before[-1] + data.shape[-1], after[-1])], columns)


def _gathered(b: Builder, data: Value, sources: Mapping[int, Value], shape: Sequence[Size]) -> Value:
    routes = tuple(None if axis in sources else axis for axis in range(data.rank))
    return (
        b.emit(Gather(routes), data, *(b.broadcast(x, shape) for x in sources.values())) if sources else data
    )


def _fold_into(b: Builder, position: Value, length: Size, mode: str) -> Value:
    """The position within an axis that stands in for one that may lie outside it."""
    if mode == "edge":
        return b.clamp(position, 0, length - 1)
    if mode == "wrap":
        return b.map("rem", b.add(b.map("rem", position, length), length), length)
    period = maximum(2 * length - 2, 1)
    phase = b.map("rem", b.map("abs", position), period)
    return b.min(phase, b.sub(period, phase))


@operator("CenterCropPad")
def center_crop_pad(b: Builder, data: Value, shape: Value, *, axes: Ints | None = None) -> Value:
    lengths = lengths_from(b, shape)
    new_shape = spread(b, lengths, range(data.rank) if axes is None else axes, data.shape)
    before = [
        maximum(new - old, 0) // 2 - maximum(old - new, 0) // 2 for old, new in zip(data.shape, new_shape)
    ]
    return b.pad(data, before, new_shape, _blank(b, data.dtype))


@operator("Tile", since=6)
def tile(b: Builder, data: Value, repeats: Value) -> Value:
    counts = lengths_from(b, repeats)
    expect(len(counts) == data.rank, f"'repeats' has {len(counts)} values, but the input is {data.type}")
    pairs = list(zip(counts, data.shape))
    spaced = b.unsqueeze(data, *range(0, 2 * data.rank, 2))
    copies = b.broadcast(spaced, [size for pair in pairs for size in pair])
    return b.reshape(copies, [count * size for count, size in pairs])


def _diagonals(b: Builder, matrices: Value) -> Value:
    """For each element of a matrix, how far above the main diagonal it is."""
    expect(matrices.rank >= 2, f"the input must hold matrices, but is {matrices.type}")
    return b.sub(b.iota(matrices.shape[-1]), b.iota(matrices.shape[-2], 0, 2))


@operator("Trilu")
@operator("Trilu", domain="com.microsoft")
def trilu(b: Builder, data: Value, k: Value | None = None, *, upper: bool = True) -> Value:
    diagonals, edge = _diagonals(b, data), b.scalar(as_scalar(b, b.index(k), "k") if k else 0, INT64)
    return b.select(b.le(edge, diagonals) if upper else b.le(diagonals, edge), data, _blank(b, data.dtype))


@operator("EyeLike")
def eye_like(b: Builder, x: Value, *, dtype: DType | None = None, k: int = 0) -> Value:
    expect(x.rank == 2, f"the input must be a matrix, but is {x.type}")
    return b.cast(b.eq(_diagonals(b, x), k), x.dtype if dtype is None else dtype)
