"""The order of a tensor's axes in memory.

The IR has no layouts: an image is `[N, C, H, W]` throughout. A convolution writes its result with the
channels last, other kernels follow the layout of what they read, and a transpose costs nothing.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

from graphkiln.ir.size import Shape, Size, bounds, product, typical
from graphkiln.ops import Reshape, Transpose
from graphkiln.ops.views import reshape_groups

MIN_TRANSPOSED_LENGTH = 8
"""Two axes of at least this length can change places in whole vectors."""


def strides_for(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Dense strides, for axes listed from the slowest to the fastest. The default is row-major."""
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = 0 if shape[axis] == 1 else step, step * shape[axis]
    return tuple(strides)


def order_of(strides: Shape) -> list[int]:
    return ordered_axes([typical(stride) for stride in strides])


def ordered_axes(steps: Sequence[float]) -> list[int]:
    """The axes from the slowest to the fastest. One that does not move stays behind the one before it."""
    inherited = accumulate(
        steps, lambda before, step: step if 0 < step < math.inf else before, initial=math.inf
    )
    ranks = list(inherited)[1:]
    return sorted(range(len(steps)), key=lambda axis: -ranks[axis])


def crosses_rows(shape: Shape, strides: Shape) -> bool:
    """Whether it takes a transposition, and one of whole vectors, to get from here to row-major order."""
    axis = next((axis for axis in reversed(order_of(strides)) if strides[axis] != 0), None)
    lengths = () if axis is None else (shape[axis], product(shape[axis + 1 :]))
    return min((bounds(length)[1] for length in lengths), default=0) >= MIN_TRANSPOSED_LENGTH


def channels_last(shape: Shape) -> Shape:
    return strides_for(shape, [0, *range(2, len(shape)), 1])


def strides_after(view: Reshape | Transpose, shape: Shape, strides: Shape) -> Shape | None:
    """The strides with which the view's result lies in its operand's memory, if there are any."""
    if isinstance(view, Transpose):
        return tuple(strides[axis] for axis in view.perm)
    found: list[Size] = []
    for old, new in reshape_groups(shape, view.shape):
        axes = [(size, stride) for size, stride in zip(shape[old], strides[old]) if size != 1]
        if any(outer != size * stride for (_, outer), (size, stride) in pairwise(axes)):
            return None
        fastest = axes[-1][1] if axes else 0
        found += [stride * fastest for stride in strides_for(view.shape[new])]
    return tuple(found)
