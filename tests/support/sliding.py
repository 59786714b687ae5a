"""Sliding windows as the specification words them, one position and one tap at a time."""

import itertools
import math

import numpy as np

AUTO_PADS = ["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]


def random_attributes(rng, rank, auto_pad):
    """Strides, dilations and padding."""
    attributes = {name: rng.integers(1, 4, rank).tolist() for name in ("strides", "dilations")}
    if auto_pad == "NOTSET":
        return attributes | {"pads": rng.integers(0, 3, 2 * rank).tolist()}
    return attributes | {"auto_pad": auto_pad}


def spans(window, dilations):
    return [(taps - 1) * dilation + 1 for taps, dilation in zip(window, dilations)]


def placement(image, window, strides, dilations, pads=None, auto_pad="NOTSET", ceil_mode=0):
    """For each axis, the padding before it, the padding after it and the number of windows."""
    axes = []
    for axis, (length, span, stride) in enumerate(zip(image, spans(window, dilations), strides)):
        before, after = pads[axis :: len(image)] if pads else (0, 0)
        if auto_pad.startswith("SAME"):
            missing = max((math.ceil(length / stride) - 1) * stride + span - length, 0)
            before = missing // 2 if auto_pad == "SAME_UPPER" else missing - missing // 2
            after = missing - before
        rounding = math.ceil if ceil_mode and auto_pad == "NOTSET" else math.floor
        count = rounding((before + length + after - span) / stride) + 1
        while rounding is math.ceil and (count - 1) * stride >= before + length:
            count -= 1
        axes.append((before, after, count))
    return tuple(zip(*axes))


def taps_at(position, window, before, strides, dilations):
    """Each tap of one window, with the pixel under it. The pixel may lie outside the image."""
    for tap in itertools.product(*map(range, window)):
        yield tap, tuple(np.multiply(position, strides) + np.multiply(tap, dilations) - before)


def inside(pixel, image):
    return all(0 <= at < length for at, length in zip(pixel, image))
