"""Random operators.

A draw is a pure function of a key and a counter, written in elementwise primitives. So it fuses and
vectorises like any arithmetic, and cannot depend on which thread computes it. The key and half of the
counter come from an input of the program, which keeps a draw from being folded into a constant.
"""

import math
from collections.abc import Sequence

import numpy as np

from graphkiln.frontends.onnx.operators.activations import wide_float
from graphkiln.frontends.onnx.operators.shapes import as_scalar
from graphkiln.frontends.onnx.registry import Ints, Node, operator
from graphkiln.ir.condition import less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.size import MAX_AXIS_LENGTH, Shape, bounds, product
from graphkiln.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT64, DType, dtype_name, is_float, show
from graphkiln.ops import Builder, Cumulative, Gather, scalar_of
from graphkiln.ops.rules import expect

# ---------------------------------------------------------------- the generator

WORD = 2**32 - 1
ROUNDS = 10
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
NODE_STEP = 0x9E3779B97F4A7C15
"""How far apart the keys of neighbouring nodes lie: 2**64 over the golden ratio."""


def _words(b: Builder, x: Value) -> tuple[Value, Value]:
    """The low and the high half of a uint64."""
    return b.map("and", x, WORD), b.map("shr", x, 32)


def _elements(b: Builder, vector: Value, count: int) -> list[Value]:
    return [b.reshape(b.narrow(vector, 0, position, 1), ()) for position in range(count)]


def _round_keys(b: Builder, word: Value, step: int) -> list[Value]:
    offsets = b.constant(step * np.arange(ROUNDS), UINT64)
    return _elements(b, b.map("and", b.add(word, offsets), WORD), ROUNDS)


def philox(b: Builder, counter: Sequence[Value], key: Sequence[Value]) -> Sequence[Value]:
    """Philox4x32-10 (Salmon and others, 2011): four random words from a counter of four and a key of two.

    Each 32-bit word is held in a uint64, which has room for the whole product of two.
    """
    schedule = [_round_keys(b, word, step) for word, step in zip(key, KEY_STEPS)]
    for first_key, second_key in zip(*schedule):
        first_low, first_high = _words(b, b.mul(counter[0], MULTIPLIERS[0]))
        second_low, second_high = _words(b, b.mul(counter[2], MULTIPLIERS[1]))
        counter = (
            b.map("xor", b.map("xor", second_high, counter[1]), first_key),
            second_low,
            b.map("xor", b.map("xor", first_high, counter[3]), second_key),
            first_low,
        )
    return counter


def uniform(b: Builder, shape: Shape, node: Node, seed: float | None) -> tuple[Value, Value]:
    """Two independent float64 tensors, uniform in [0, 1) and fresh in each run.

    A node's own seed takes the place of the model's. Without one, each node has a key of its own.
    """
    model_seed, run = _elements(b, node.entropy(), 2)
    if seed is None:
        key = b.add(model_seed, node.position * NODE_STEP % 2**64)
    else:
        key = b.constant(np.float64(seed).view(UINT64))
    element = b.cast(b.reshape(b.iota(product(shape)), shape), UINT64)
    words = philox(b, (*_words(b, element), *_words(b, run)), _words(b, key))
    return _fraction(b, *words[:2]), _fraction(b, *words[2:])


def _fraction(b: Builder, low: Value, high: Value) -> Value:
    """Make 52 random bits the mantissa of a number in [1, 2), and subtract 1."""
    mantissa = b.map("or", b.map("shl", high, 20), b.map("shr", low, 12))
    one = b.bitcast(b.constant(1, FLOAT64), UINT64)
    return b.sub(b.bitcast(b.map("or", one, mantissa), FLOAT64), 1)


# ---------------------------------------------------------------- continuous distributions


def _stated_shape(shape: Ints) -> Shape:
    possible = min(shape, default=0) >= 0 and math.prod(shape) <= MAX_AXIS_LENGTH
    expect(possible, f"no tensor can have the shape {show(shape)}")
    return shape


def _expect_float(dtype: DType) -> None:
    expect(is_float(dtype), f"the result would be {dtype_name(dtype)}; set 'dtype' to a float type")


def _between(b: Builder, fraction: Value, low: float, high: float, dtype: DType) -> Value:
    _expect_float(dtype)
    result = b.cast(b.add(b.mul(fraction, high - low), low), dtype)
    return b.select(b.eq(result, high), low, result)  # Rounding can reach `high`, which is left out.


def _normal(b: Builder, fractions: tuple[Value, Value], mean: float, scale: float, dtype: DType) -> Value:
    """The Box-Muller transform."""
    _expect_float(dtype)
    working = FLOAT64 if dtype == FLOAT64 else FLOAT32
    tail, turn = (b.cast(b.sub(1, fraction), working) for fraction in fractions)
    radius = b.map("sqrt", b.mul(b.map("log", tail), -2))
    standard = b.mul(radius, b.map("cos", b.mul(turn, math.tau)))
    return b.cast(b.add(b.mul(standard, scale), mean), dtype)


@operator("RandomUniform")
def random_uniform(
    b: Builder,
    *,
    shape: Ints,
    dtype: DType = FLOAT32,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    node: Node,
) -> Value:
    return _between(b, uniform(b, _stated_shape(shape), node, seed)[0], low, high, dtype)


@operator("RandomUniformLike")
def random_uniform_like(
    b: Builder,
    x: Value,
    *,
    dtype: DType | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    node: Node,
) -> Value:
    return _between(b, uniform(b, x.shape, node, seed)[0], low, high, x.dtype if dtype is None else dtype)


@operator("RandomNormal")
def random_normal(
    b: Builder,
    *,
    shape: Ints,
    dtype: DType = FLOAT32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    node: Node,
) -> Value:
    return _normal(b, uniform(b, _stated_shape(shape), node, seed), mean, scale, dtype)


@operator("RandomNormalLike")
def random_normal_like(
    b: Builder,
    x: Value,
    *,
    dtype: DType | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    node: Node,
) -> Value:
    return _normal(b, uniform(b, x.shape, node, seed), mean, scale, x.dtype if dtype is None else dtype)


# ---------------------------------------------------------------- discrete distributions


@operator("Bernoulli", since=15)
def bernoulli(
    b: Builder, x: Value, *, dtype: DType | None = None, seed: float | None = None, node: Node
) -> Value:
    hits = b.lt(uniform(b, x.shape, node, seed)[0], b.cast(wide_float(b, x), FLOAT64))
    return b.cast(hits, x.dtype if dtype is None else dtype)


@operator("Dropout")
def dropout_1(
    b: Builder, data: Value, *, is_test: bool = True, ratio: float = 0.5, node: Node
) -> tuple[Value, Value]:
    """From opset 7 until 12 nothing can ask for training. Until opset 10, the mask has the data's type."""
    output, mask = dropout(b, data, b.constant(ratio), b.constant(not is_test), node=node)
    return output, mask if node.opset >= 10 else b.cast(mask, data.dtype)


@operator("Dropout", since=12)
def dropout(
    b: Builder,
    data: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
    node: Node,
) -> tuple[Value, Value]:
    if training_mode is None or scalar_of(training_mode) == 0:
        return data, b.full(data.shape, True, BOOL)
    ratio = b.cast(as_scalar(b, ratio or b.constant(0.5), "ratio"), FLOAT64)
    ratio = b.select(as_scalar(b, training_mode, "training_mode"), ratio, 0)
    b.require_all(b.map("and", b.le(0, ratio), b.lt(ratio, 1)), "'ratio' must be at least 0 and below 1")
    mask = b.le(ratio, uniform(b, data.shape, node, seed)[0])
    wide = wide_float(b, data)
    scale = b.cast(b.div(1, b.sub(1, ratio)), wide.dtype)
    return b.cast(b.mul(wide, b.select(mask, scale, 0)), data.dtype), mask


MAX_CLASSES = 2**31 - 1


@operator("Multinomial", since=7)
def multinomial(
    b: Builder, x: Value, *, dtype: DType = INT32, sample_size: int = 1, seed: float | None = None, node: Node
) -> Value:
    """Lay the classes' weights end to end, and find the class under a random point of that line."""
    expect(x.rank == 2, f"the input must be [batch, classes], but is {x.type}")
    expect(dtype in (INT32, INT64), f"'dtype' is {dtype_name(dtype)}, but must be int32 or int64")
    expect(0 <= sample_size <= MAX_AXIS_LENGTH, f"'sample_size' cannot be {sample_size}")
    for in_range in less_equal(1, x.shape[1]), less_equal(x.shape[1], MAX_CLASSES):
        b.require(in_range, f"the input {x.type} must have from 1 to {MAX_CLASSES} classes")
    logits = wide_float(b, x)
    peak = b.reduce("max", logits, [1])
    b.require_all(b.lt(-math.inf, peak), "a row of the input holds NaN or nothing but -inf")
    weights = b.select(b.eq(logits, peak), 1, b.map("exp", b.sub(logits, peak)))  # The peak may be +inf.
    ends = b.emit(Cumulative("add", 1), b.cast(weights, FLOAT64))
    fractions, _ = uniform(b, (x.shape[0], sample_size), node, seed)
    points = b.mul(fractions, b.narrow(ends, 1, ends.shape[1] - 1, 1))
    return b.cast(_bisect(b, ends, points), dtype)


def _bisect(b: Builder, ends: Value, points: Value) -> Value:
    """For each point, the position of the first end in its row that lies beyond it. The last one must."""
    last = ends.shape[1] - 1
    passed = b.full(points.shape, 0, INT64)
    for bit in reversed(range(min(bounds(last)[1], MAX_CLASSES).bit_length())):
        probe = b.min(b.add(passed, 2**bit - 1), last)
        passed = b.select(b.le(b.emit(Gather((0, None)), ends, probe), points), b.add(probe, 1), passed)
    return passed
