"""Fourier transforms, and the windows and filter banks that go with them."""

import math
from collections.abc import Sequence

import numpy as np

from graphkiln.frontends.onnx.operators.activations import wide_float
from graphkiln.frontends.onnx.operators.shapes import as_scalar
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.ir.condition import less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.size import MAX_AXIS_LENGTH, Size, product
from graphkiln.ir.types import FLOAT32, FLOAT64, INT64, DType
from graphkiln.ops import Builder, Windows
from graphkiln.ops.host import Fourier
from graphkiln.ops.rules import expect

MAX_FRAME_LENGTH = 1024
"""Up to this length one product is about as quick as a fast transform, and it needs no host step."""
_UNLESS_SHORT = f"except for the forward transform of real frames of a fixed length up to {MAX_FRAME_LENGTH}"


def _length(b: Builder, given: Value, name: str, least: int = 1) -> Size:
    (size,) = b.sizes(as_scalar(b, given, name), least, MAX_AXIS_LENGTH)
    b.require(less_equal(least, size), f"{name!r} must be at least {least}")
    return b.named(size)


# ---------------------------------------------------------------- transforms


def _signals(b: Builder, x: Value) -> Value:
    expect(x.rank >= 2, f"the input {x.type} must have an axis of samples and one of parts")
    expect(b.static(x.shape[-1]) in (1, 2), f"the last axis of {x.type} must have length 1 or 2")
    return wide_float(b, x)


def _resized(b: Builder, x: Value, length: Size, parts: Size) -> Value:
    """`[..., length, parts]`, by cutting off or adding zeros."""
    return b.pad(x, [0] * x.rank, (*x.shape[:-2], length, parts))


def _forward(b: Builder, x: Value, onesided: bool) -> Value:
    *batch, length, parts = x.shape
    bins = length // 2 + 1 if onesided else length
    if parts == 1 and isinstance(length, int) and length <= MAX_FRAME_LENGTH:
        # Each row is the transform of one unit impulse.
        basis = np.fft.fft(np.eye(length))[:, :bins].copy().view(FLOAT64)
        rows = b.reshape(x, (product(batch), length))
        return b.reshape(b.matmul(rows, b.constant(basis, x.dtype)), (*batch, bins, 2))
    return b.narrow(b.emit(Fourier(inverse=False), _resized(b, x, length, 2)), -2, 0, bins)


def _inverse_real(b: Builder, spectrum: Value, length: Size) -> Value:
    """The missing bins are the conjugates of those given, and add as much again to the real part."""
    bins = b.iota(length, 0, 2)
    is_unpaired = b.map("or", b.eq(bins, 0), b.eq(b.mul(bins, 2), length))
    half = _resized(b, _resized(b, spectrum, length // 2 + 1, 2), length, 2)
    return b.narrow(b.emit(Fourier(inverse=True), b.select(is_unpaired, half, b.add(half, half))), -1, 0, 1)


@operator("DFT", since=17, host=_UNLESS_SHORT)
def dft(
    b: Builder,
    x: Value,
    dft_length: Value | None = None,
    axis: Value | int | None = None,
    *,
    inverse: bool = False,
    onesided: bool = False,
    node: Node,
) -> Value:
    if isinstance(axis, Value):
        axis = int(b.known(b.index(as_scalar(b, axis, "axis"))))
    signals = _signals(b, x)
    axis = b.axis((1 if node.opset < 20 else -2) if axis is None else axis, x.rank)
    expect(axis < x.rank - 1, f"the last axis of {x.type} holds the parts, and cannot be transformed")
    signals, given = b.move_axis(signals, axis, -2), signals.shape[axis]
    implied = 2 * (given - 1) if inverse and onesided else given
    length = _length(b, dft_length or b.scalar(implied, INT64), "dft_length")
    if not inverse:
        result = _forward(b, _resized(b, signals, length, signals.shape[-1]), onesided)
    elif onesided:
        result = _inverse_real(b, signals, length)
    else:
        result = b.emit(Fourier(inverse=True), _resized(b, signals, length, 2))
    return b.cast(b.move_axis(result, -2, axis), x.dtype)


@operator("STFT", since=17, host=_UNLESS_SHORT)
def stft(
    b: Builder,
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: bool = True,
) -> Value:
    # PyTorch's exporters leave out the last axis of a real signal.
    samples = _signals(b, b.unsqueeze(signal, 2) if signal.rank == 2 else signal)
    expect(samples.rank == 3, f"the signal {signal.type} must have three axes")
    step, implied = _length(b, frame_step, "frame_step"), window.type.count if window else samples.shape[1]
    length = _length(b, frame_length or b.scalar(implied, INT64), "frame_length")
    b.require(
        less_equal(length, samples.shape[1]), f"a frame of {length} is longer than the signal {signal.type}"
    )
    count = b.named((samples.shape[1] - length) // step + 1)
    frames = b.emit(Windows((count,), (length,), (step,), (1,)), b.move_axis(samples, 2, 1))
    if window is not None:
        frames = b.mul(frames, b.conform(b.widen(window), [length], f"the window is not {length} long"))
    return b.cast(_forward(b, b.move_axis(frames, 1, 3), onesided), signal.dtype)


# ---------------------------------------------------------------- windows


def _cosine_window(
    b: Builder, size: Value, periodic: bool, dtype: DType, coefficients: Sequence[float]
) -> Value:
    length = _length(b, size, "size", least=0)
    angles = b.div(b.mul(b.cast(b.iota(length), FLOAT64), math.tau), length if periodic else length - 1)
    window = b.full([length], coefficients[0], FLOAT64)
    for harmonic, coefficient in enumerate(coefficients[1:], 1):
        window = b.add(window, b.mul(b.map("cos", b.mul(angles, harmonic)), coefficient))
    return b.cast(window, dtype)


@operator("HannWindow", since=17)
def hann_window(b: Builder, size: Value, *, output_datatype: DType = FLOAT32, periodic: bool = True) -> Value:
    return _cosine_window(b, size, periodic, output_datatype, (0.5, -0.5))


@operator("BlackmanWindow", since=17)
def blackman_window(
    b: Builder, size: Value, *, output_datatype: DType = FLOAT32, periodic: bool = True
) -> Value:
    return _cosine_window(b, size, periodic, output_datatype, (0.42, -0.5, 0.08))


@operator("HammingWindow", since=17)
def hamming_window_17(
    b: Builder, size: Value, *, output_datatype: DType = FLOAT32, periodic: bool = True
) -> Value:
    return _cosine_window(b, size, periodic, output_datatype, (25 / 46, -21 / 46))


@operator("HammingWindow", since=29)
def hamming_window(
    b: Builder,
    size: Value,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: DType = FLOAT32,
    periodic: bool = True,
) -> Value:
    return _cosine_window(b, size, periodic, output_datatype, (alpha, -beta))


@operator("MelWeightMatrix", since=17)
def mel_weight_matrix(
    b: Builder,
    num_mel_bins: Value,
    dft_length: Value,
    sample_rate: Value,
    lower_edge_hertz: Value,
    upper_edge_hertz: Value,
    *,
    output_datatype: DType = FLOAT32,
) -> Value:
    """Triangles whose corners are evenly spaced on the mel scale, and then rounded down to whole bins."""
    bands, length = _length(b, num_mel_bins, "num_mel_bins", least=0), _length(b, dft_length, "dft_length")
    rate = b.cast(as_scalar(b, sample_rate, "sample_rate"), FLOAT64)
    edges = (b.cast(as_scalar(b, edge, "an edge"), FLOAT64) for edge in (lower_edge_hertz, upper_edge_hertz))
    low, high = (b.map("log1p", b.div(edge, 700)) for edge in edges)
    mels = b.add(low, b.mul(b.cast(b.iota(bands + 2), FLOAT64), b.div(b.sub(high, low), bands + 2)))
    corners = b.map("floor", b.div(b.mul(b.mul(b.map("expm1", mels), 700), length + 1), rate))
    left, peak, right = (b.narrow(corners, 0, start, bands) for start in range(3))
    bins = b.cast(b.iota(length // 2 + 1, 0, 2), FLOAT64)
    rising, falling = (b.div(b.sub(bins, foot), b.sub(peak, foot)) for foot in (left, right))
    slopes = b.select(b.lt(bins, peak), rising, falling)
    between = b.map("and", b.lt(left, bins), b.lt(bins, right))
    return b.cast(b.select(b.eq(bins, peak), 1, b.select(between, slopes, 0)), output_datatype)
