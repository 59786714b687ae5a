"""The order of a tensor's axes in memory.

The IR has no layouts: an image is `[N, C, H, W]` throughout. A convolution writes its result with the
channels last, other kernels follow the layout of what they read, and a transpose costs nothing.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

from graphkiln.ir.size import Shape, Size, typical
from graphkiln.ops import Reshape, Transpose
from graphkiln.ops.views import reshape_groups


def strides_for(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Dense strides, for axes listed from the slowest to the fastest. The default is row-major."""
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = 0 if shape[axis] == 1 else step, step * shape[axis]
    return tuple(strides)


def order_of(strides: Shape) -> list[int]:
    """The axes from the slowest to the fastest. Those that do not move keep their places."""
    return ordered_axes([typical(stride) for stride in strides])


def ordered_axes(steps: Sequence[float]) -> list[int]:
    moving = [axis for axis, step in enumerate(steps) if 0 < step < math.inf]
    ranked = dict(zip(moving, sorted(moving, key=lambda axis: -steps[axis])))
    return [ranked.get(axis, axis) for axis in range(len(steps))]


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
