"""Operators that tell or change the shape of a tensor."""

from collections.abc import Iterable, Sequence
from typing import Literal

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import Boxable, Ints, Node, operator
from graphkiln.ir.condition import Condition, equal, less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.shape_env import FeedsNeeded, SizeConflict
from graphkiln.ir.size import MAX_AXIS_LENGTH, Shape, Size, floor_div, maximum, product, total
from graphkiln.ir.types import BOOL, INT64, show
from graphkiln.ops import Builder, Constant, Scatter, Sizes
from graphkiln.ops.rules import expect
from graphkiln.ops.views import replaced

_FAR = MAX_AXIS_LENGTH + 1


def known_ints(b: Builder, given: Value | Ints) -> Ints:
    """Integers that decide the structure of the program, from an attribute or an input."""
    return tuple(b.known(b.index(given)).ravel().tolist()) if isinstance(given, Value) else given


def distinct_axes(b: Builder, axes: Iterable[int], rank: int) -> Ints:
    """For the operators of which ONNX Runtime lets an axis be named twice."""
    return tuple(dict.fromkeys(b.axis(axis, rank) for axis in axes))


def sizes_from(b: Builder, given: Value | Ints) -> Sequence[Size]:
    """Positions or distances that may change from run to run, from an attribute or an input.

    Those beyond the longest axis all mean the same, and are cut short so that no sum of them overflows.
    """
    if not isinstance(given, Value):
        return given
    if not isinstance(given.op, Constant | Sizes):
        given = b.clamp(b.index(given), -_FAR, _FAR)
    return b.sizes(given, -_FAR, _FAR)


def lengths_from(b: Builder, given: Value | Ints) -> Shape:
    """The same for lengths, which must not be negative."""
    sizes = b.sizes(given, 0, MAX_AXIS_LENGTH) if isinstance(given, Value) else given
    complaint = f"the sizes {show(sizes)} must not be negative"
    for size in sizes:
        b.require(less_equal(0, size), complaint)
    return tuple(maximum(size, 0) for size in b.shape_env.resolve(tuple(sizes)))


def spread(
    b: Builder, given: Sequence[Size], axes: Value | Sequence[int] | None, defaults: Sequence[Size]
) -> Sequence[Size]:
    """A size for each axis: the given ones for `axes`, or for the first axes, and else the default."""
    complaint = f"there are {len(given)} values, but not as many axes"
    if isinstance(axes, Value) and not isinstance(axes.op, Constant):
        named = b.conform(b.index(axes), [len(given)], complaint)
        if len({*given, *defaults}) == 1:
            return defaults
        return b.sizes(b.emit(Scatter((None,)), b.size_vector(defaults), b.size_vector(given), named))
    listed = range(len(given)) if axes is None else known_ints(b, axes) if isinstance(axes, Value) else axes
    expect(len(listed) == len(given), complaint)
    by_axis = dict(zip(b.axes(listed, len(defaults)), given))
    return [by_axis.get(axis, default) for axis, default in enumerate(defaults)]


def as_scalar(b: Builder, x: Value, name: str) -> Value:
    """Where the standard asks for a scalar, exporters also write a vector of one element."""
    b.require(equal(x.type.count, 1), f"{name!r} must be a single value, but is {x.type}")
    return b.reshape(x, [])


@operator("Identity")
def identity(b: Builder, x: Boxable) -> Value:
    return x


@operator("Shape")
def shape_(b: Builder, data: Value, *, start: int = 0, end: int | None = None) -> Value:
    return b.size_vector(data.shape[start:end])


@operator("Size")
def size_(b: Builder, data: Value) -> Value:
    return b.scalar(data.type.count, INT64)


@operator("Reshape")
def reshape(b: Builder, data: Value, shape: Value | Ints, *, allowzero: bool = False) -> Value:
    asked = b.sizes(shape, -1, MAX_AXIS_LENGTH) if isinstance(shape, Value) else list(shape)
    complaint = f"{data.type} cannot be reshaped to {show(asked)}"
    sizes: list[Size] = []
    open_axes: list[Size] = []  # For each axis, 1 if its size is to be inferred and else 0.
    for axis, size in enumerate(asked):
        b.require(less_equal(-1, size), complaint)
        if not allowzero and axis >= data.rank:
            b.require(~equal(size, 0), complaint)
        elif not allowzero and size != data.shape[axis]:
            size = _select(b, 0, size, data.shape[axis], size)
        open_axes.append(_select(b, -1, size, 1, 0))
        sizes.append(b.named(size + 2 * open_axes[-1]))  # Or their product has exponentially many terms.
    b.require(less_equal(total(open_axes), 1), complaint)
    rest = product(sizes)
    if rest == 0 and 1 in open_axes:
        raise SizeConflict(complaint)
    inferred = floor_div(data.type.count, rest)
    sizes = [b.named(size + is_open * (inferred - 1)) for size, is_open in zip(sizes, open_axes)]
    b.require(equal(product(sizes), data.type.count), complaint)
    return b.reshape(data, sizes)


def _select(b: Builder, special: int, size: Size, chosen: Size, otherwise: Size) -> Size:
    """`chosen` if `size`, which is at least -1, has a special value. That is taken to be the rare case."""
    is_special = equal(size, special)
    if not b.can_decide(is_special):
        return is_special.select(chosen, otherwise)
    return otherwise if b.choose(less_equal(special + 1, size), ~is_special) is not None else chosen


@operator("Flatten")
def flatten(b: Builder, x: Value, *, axis: int = 1) -> Value:
    split = x.rank if axis == x.rank else b.axis(axis, x.rank)
    return b.reshape(x, [product(x.shape[:split]), product(x.shape[split:])])


@operator("Squeeze")
def squeeze(b: Builder, data: Value, axes: Value | Ints = (), *, node: Node) -> Value:
    if named := known_ints(b, axes):
        return b.squeeze(data, *distinct_axes(b, named, data.rank))
    return b.squeeze(data, *[axis for axis, size in enumerate(data.shape) if _is_one(b, size, node)])


def _is_one(b: Builder, size: Size, node: Node) -> bool:
    """The answer decides a rank, so it cannot be guessed."""
    is_one = equal(size, 1)
    if not b.can_decide(is_one):
        return node.questions.answer(b.scalar(is_one.as_size(), BOOL), is_rare=True)
    if is_one.known is None and b.shape_env.example is None:
        raise FeedsNeeded
    return b.decide(is_one)


@operator("Unsqueeze")
def unsqueeze(b: Builder, data: Value, axes: Value | Ints) -> Value:
    return b.unsqueeze(data, *known_ints(b, axes))


@operator("Transpose")
def transpose(b: Builder, data: Value, *, perm: Ints | None = None) -> Value:
    return b.transpose(data, range(data.rank)[::-1] if perm is None else perm)


@operator("Expand")
def expand(b: Builder, x: Value, shape: Value) -> Value:
    return b.broadcast(x, b.broadcast_shape(x.shape, lengths_from(b, shape)))


@operator("Concat")
def concat(b: Builder, *inputs: Value, axis: int) -> Value:
    if not inputs:
        raise ModelError("there must be at least one input")
    axis = b.axis(axis, inputs[0].rank)
    if any(part.rank != inputs[0].rank for part in inputs):
        return b.concat(inputs, axis)
    first, *others = (replaced(part.shape, axis) for part in inputs)
    fits = [equal(size, usual) for shape in others for size, usual in zip(shape, first) if size != usual]
    if b.parent is None:  # A branch that is not taken must not cost a compilation.
        if not all(b.decide(condition) for condition in fits if b.can_decide(condition)):
            inputs = _without_hollow(b, inputs, axis)
        elif b.can_decide(*fits):
            fits = []
    return b.concat(_fitted(b, inputs, axis) if fits else inputs, axis)


def _without_hollow(b: Builder, parts: tuple[Value, ...], axis: int) -> tuple[Value, ...]:
    """Drop the parts that are empty but have a length along the axis, unless all are empty."""

    def holds(condition: Condition) -> bool:
        return b.can_decide(condition) and b.decide(condition)

    empty = [part for part in parts if holds(equal(part.type.count, 0))]
    hollow = [part for part in empty if holds(less_equal(1, part.shape[axis]))]
    return parts if len(empty) == len(parts) else tuple(part for part in parts if part not in hollow)


def _fitted(b: Builder, parts: Sequence[Value], axis: int) -> list[Value]:
    """ONNX Runtime ignores an empty operand whose other sizes differ, as for a class with no boxes.

    So each part gets the other sizes of those that add to the joined axis. If none does, the first decides.
    """
    complaint = f"{', '.join(str(part.type) for part in parts[:8])} cannot be joined along axis {axis}"
    adds = [less_equal(1, part.shape[axis]) for part in parts]
    adding = [(part, each.as_size()) for part, each in zip(parts, adds) if each.known is not False]

    def agreed(position: int) -> Size:
        sure = [part.shape[position] for part, flag in adding if flag == 1]
        if sure or len({part.shape[position] for part in parts}) == 1:
            return sure[0] if sure else parts[0].shape[position]
        size = equal(total(part.shape[axis] for part in parts), 0).select(parts[0].shape[position], 0)
        for part, flag in adding:
            size = b.named(maximum(size, flag * part.shape[position]))
        return size

    shape = [0 if position == axis else agreed(position) for position in range(parts[0].rank)]
    fitted = []
    for part, flag in adding or [(parts[0], 0)]:
        wanted = replaced(shape, axis, part.shape[axis])
        for size, usual in zip(part.shape, wanted):
            b.require(equal(size, usual) if flag == 1 else equal(flag * (size - usual), 0), complaint)
        fitted.append(b.slice(part, [0] * part.rank, wanted))
    return fitted


def _image_and_block(x: Value, blocksize: int) -> Shape:
    expect(x.rank == 4, f"the input must be [N, C, H, W], but is {x.type}")
    expect(blocksize > 0, f"'blocksize' is {blocksize}, but must be positive")
    return x.shape


def _divided(b: Builder, size: Size, divisor: int, x: Value) -> Size:
    b.require(equal(size % divisor, 0), f"{divisor} does not divide the size {size} of {x.type}")
    return size // divisor


@operator("DepthToSpace")
def depth_to_space(b: Builder, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    batch, channels, height, width = _image_and_block(x, blocksize)
    depth, block = _divided(b, channels, blocksize**2, x), (blocksize, blocksize)
    if mode == "DCR":
        moved = b.transpose(b.reshape(x, (batch, *block, depth, height, width)), [0, 3, 4, 1, 5, 2])
    else:
        moved = b.transpose(b.reshape(x, (batch, depth, *block, height, width)), [0, 1, 4, 2, 5, 3])
    return b.reshape(moved, (batch, depth, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(b: Builder, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    batch, channels, *image = _image_and_block(x, blocksize)
    height, width = (_divided(b, size, blocksize, x) for size in image)
    blocks = b.reshape(x, (batch, channels, height, blocksize, width, blocksize))
    moved = b.transpose(blocks, [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return b.reshape(moved, (batch, channels * blocksize**2, height, width))
