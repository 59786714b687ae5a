"""The layout NCHWc: a tensor that claims to be `[N, C, H, W]`, but holds `[N, C / block, H, W, block]`."""

from collections.abc import Callable
from typing import TypeAlias

from graphkiln.ir.module import Value
from graphkiln.ir.size import Shape
from graphkiln.ops import Builder
from graphkiln.ops.elementwise import Cast, Map
from graphkiln.ops.views import Broadcast, Concat, Reshape, Slice, Transpose

_INTO_BLOCKS = 0, 1, 3, 4, 2

_Image: TypeAlias = tuple[Value, Shape]
"""A value of any rank, and the `[N, C, H, W]` whose blocks its elements are."""


def blocked(b: Builder, x: Value, block: int) -> Value:
    """The caller has required that the channels make whole blocks."""
    batch, channels, height, width = x.shape
    split = b.reshape(x, (batch, channels // block, block, height, width))
    return b.reshape(b.transpose(split, _INTO_BLOCKS), x.shape)


def unblocked(b: Builder, x: Value, block: int) -> Value:
    """The inverse of `blocked`.

    ONNX Runtime applies activations, sums and joins to blocked tensors as they are. Those are emitted again
    on what was blocked, so that both changes of layout drop out and the passes see the original network.
    """
    done: dict[_Image, Value] = {}
    pending: list[_Image] = [(x, x.shape)]
    while pending:
        image = pending.pop()
        if image not in done:
            operands, build = _step(b, *image, block)
            if missing := [operand for operand in operands if operand not in done]:
                pending += [image, *missing]
            else:
                done[image] = build(*(done[operand] for operand in operands))
    return done[image]


def _step(b: Builder, x: Value, shape: Shape, block: int) -> tuple[list[_Image], Callable[..., Value]]:
    """What must be unblocked first, and the function that makes the unblocked `x` of it."""
    batch, channels, height, width = shape = b.shape_env.resolve(shape)
    held = batch, channels // block, height, width, block

    def pixels_of(source: Value) -> Shape | None:
        """The image of an operand that has the same blocks as `x`, whose own shape shows them."""
        if x.shape != held or source.shape[1::3] != held[1::3]:
            return None
        return source.shape[0], channels, *source.shape[2:4]

    match x.op, x.args:
        case Transpose(perm), [source] if perm == _INTO_BLOCKS and x.shape == held:
            return [], lambda: b.reshape(source, shape)
        case Reshape(), [source]:
            return [(source, shape)], lambda image: image
        case Map() | Cast(), sources:
            return [(source, shape) for source in sources], lambda *images: b.emit(x.op, *images)
        case Concat(1), sources if x.shape == shape and all(part.shape[1] % block == 0 for part in sources):
            return [(part, part.shape) for part in sources], lambda *images: b.concat(images, 1)
        case Broadcast(), [source] if source.type.count == 1:
            return [], lambda: b.broadcast(b.reshape(source, ()), shape)
        case Broadcast(), [source] if smaller := pixels_of(source):
            return [(source, smaller)], lambda image: b.broadcast(image, shape)
        case Slice(starts, steps), [source] if source.shape == x.shape and (
            set(starts) == {0} and set(steps) == {1}
        ):
            return [(source, shape)], lambda image: image
        case Slice(starts, steps), [source] if (whole := pixels_of(source)) and (
            starts[1::3] == (0, 0) and steps[1::3] == (1, 1)
        ):
            return [(source, whole)], lambda image: b.slice(image, starts[:4], shape, steps[:4])
    return [], lambda: b.reshape(b.move_axis(b.reshape(x, held), 4, 2), shape)
