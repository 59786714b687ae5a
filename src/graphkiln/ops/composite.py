"""Ops that exist so that passes and targets can see a whole computation at once.

Each keeps its decomposition into primitives, which is its meaning, its fallback and its test oracle.
They take floats of 32 bits or more.
"""

import math
from typing import Literal

from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Op, Value
from graphkiln.ir.types import FLOAT32, FLOAT64, INT64, Array, TensorType
from graphkiln.ops.builder import Builder
from graphkiln.ops.interpreter import interpret
from graphkiln.ops.rules import expect, expect_same_dtype


@immutable
class Composite(Op):
    def decompose(self, b: Builder, *args: Value) -> Value:
        raise NotImplementedError

    def infer(self, *args: TensorType) -> TensorType:
        expect(args[0].dtype in (FLOAT32, FLOAT64), f"the input must hold floats, but is {args[0]}")
        return args[0]

    def evaluate(self, *args: Array) -> Array:
        b = Builder()
        inputs = [b.input("", TensorType(arg.dtype, arg.shape)) for arg in args]
        return interpret(b.finish([self.decompose(b, *inputs)]), args, {})[0]


@immutable
class Softmax(Composite):
    axes: tuple[int, ...]

    def decompose(self, b: Builder, *args: Value) -> Value:
        (x,) = args
        weights = b.map("exp", b.sub(x, b.reduce("max", x, self.axes)))
        return b.mul(weights, b.div(1, b.reduce("add", weights, self.axes)))


@immutable
class LogSoftmax(Composite):
    axes: tuple[int, ...]

    def decompose(self, b: Builder, *args: Value) -> Value:
        (x,) = args
        shifted = b.sub(x, b.reduce("max", x, self.axes))
        # One peak's term, which is exactly 1, stays out of the sum, or it would swallow the small ones.
        is_peak = b.eq(shifted, 0)
        ties = b.sub(b.reduce("add", b.cast(is_peak, x.dtype), self.axes), 1)
        others = b.reduce("add", b.select(is_peak, 0, b.map("exp", shifted)), self.axes)
        return b.sub(shifted, b.map("log1p", b.add(ties, others)))


@immutable
class Normalize(Composite):
    """Divide by the root mean square along `axes`. If `centered`, subtract the mean first."""

    axes: tuple[int, ...]
    epsilon: float
    centered: bool = True

    def inverse_deviation(self, b: Builder, x: Value) -> tuple[Value, Value]:
        """`x` after centring, and the factor that normalises it."""
        if self.centered:
            x = b.sub(x, b.mean(x, self.axes))
        return x, b.div(1, b.map("sqrt", b.add(b.mean(b.mul(x, x), self.axes), self.epsilon)))

    def decompose(self, b: Builder, *args: Value) -> Value:
        return b.mul(*self.inverse_deviation(b, *args))


@immutable
class Attention(Composite):
    """`softmax(cap(scale * queries @ keys.T) + bias) @ values`, where G query heads share each key head.

    | operand     | shape           | meaning                                                    |
    |-------------|-----------------|------------------------------------------------------------|
    | queries     | [B, H, G, Q, D] |                                                            |
    | keys        | [B, H, K, D]    |                                                            |
    | values      | [B, H, K, E]    |                                                            |
    | bias        | [B, H, G, Q, K] |                                                            |
    | first, stop | [B, H, G, Q]    | int64: a query sees only the keys `first <= k < stop`      |
    | sink        | [B, H, G, Q]    | one more score in the softmax, which has no value; or -inf |

    The result is [B, H, G, Q, E], and zero if K is. `attend` fills in the operands that a caller leaves out.
    A pass may narrow the keys and values, and for a GPU the queries.
    The result has the type of the queries.
    """

    scale: float
    softcap: float = 0.0
    zero_rows: Literal["never", "masked", "undefined"] = "never"
    """Which queries give zeros where the softmax is NaN: none, those whose scores are all -inf, or all."""

    def infer(self, *args: TensorType) -> TensorType:
        queries, keys, values, bias, first, stop, sink = args
        super().infer(bias)
        expect_same_dtype(*(x for x in (queries, keys, values, bias, sink) if x.dtype.itemsize >= 4))
        rows, length = queries.shape[:4], keys.shape[2]
        fits = (
            keys.shape == (*rows[:2], length, queries.shape[4])
            and values.shape[:3] == keys.shape[:3]
            and bias.shape == (*rows, length)
            and sink.shape == rows
            and first == stop == TensorType(INT64, rows)
        )
        expect(fits, f"the operands of attention do not fit together: {', '.join(map(str, args))}")
        return queries.with_shape((*rows, values.shape[3]))

    def scores(self, b: Builder, queries: Value, keys: Value) -> Value:
        """The scores before the bias is added."""
        scores = b.mul(b.matmul(queries, b.unsqueeze(b.move_axis(keys, 2, 3), 2)), self.scale)
        return b.mul(b.map("tanh", b.div(scores, self.softcap)), self.softcap) if self.softcap else scores

    def decompose(self, b: Builder, *args: Value) -> Value:
        queries, keys, values, bias, first, stop, sink = map(b.widen, args)
        position = b.iota(keys.shape[2])
        seen = b.map("and", b.le(b.unsqueeze(first, 4), position), b.lt(position, b.unsqueeze(stop, 4)))
        scores = b.select(seen, b.add(self.scores(b, queries, keys), bias), -math.inf)
        sink = b.unsqueeze(sink, 4)
        peak = b.max(b.reduce("max", scores, [4]), sink)
        weights = b.map("exp", b.sub(scores, peak))
        mass = b.add(b.reduce("add", weights, [4]), b.map("exp", b.sub(sink, peak)))
        # The rest of a cache may hold anything, and 0 * NaN would spread it.
        low, high, row = (
            b.reduce("min", first, [2, 3]),
            b.reduce("max", stop, [2, 3]),
            b.unsqueeze(position, 1),
        )
        used = b.map("and", b.le(low, row), b.lt(row, high))
        result = b.div(b.matmul(weights, b.unsqueeze(b.select(used, values, 0), 2)), mass)
        if self.zero_rows == "masked":
            return b.cast(b.select(b.eq(peak, -math.inf), 0, result), args[0].dtype)
        kept = b.eq(mass, mass) if self.zero_rows == "undefined" else b.lt(0, keys.shape[2])
        return b.cast(b.select(kept, result, 0), args[0].dtype)

    def attend(
        self,
        b: Builder,
        queries: Value,
        keys: Value,
        values: Value,
        *,
        bias: Value | None = None,
        first: Value | None = None,
        stop: Value | None = None,
        sink: Value | None = None,
    ) -> Value:
        """Emit this op. Narrow floats are widened, and the optional operands need only broadcast."""
        queries, keys, values = b.widen(queries), b.widen(keys), b.widen(values)
        keys = b.conform(keys, (*queries.shape[:2], keys.shape[2], queries.shape[4]))
        values = b.conform(values, (*keys.shape[:3], values.shape[3]))
        rows, length = queries.shape[:4], keys.shape[2]
        extras = (
            b.full((*rows, length), bias or 0, queries.dtype),
            b.full(rows, first or 0, INT64),
            b.full(rows, stop or length, INT64),
            b.full(rows, sink or -math.inf, queries.dtype),
        )
        return b.emit(self, queries, keys, values, *extras)
