"""The recurrence of linear attention. Each head has a state S of [key size, value size], and for each token:

    S = retention * S
    delta = rate * (value - key @ S), or just the value if there are no rates
    S = S + outer(key, delta)
    output = query @ S

A single token is computed just so. Several are taken a chunk at a time, which turns the work into GEMMs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from graphkiln.ir.condition import equal
from graphkiln.ir.module import Value
from graphkiln.ir.size import Size
from graphkiln.ir.types import BOOL, FLOAT32, INT64, is_float
from graphkiln.ops import Builder, Cumulative
from graphkiln.ops.nesting import Trip
from graphkiln.ops.rules import expect
from graphkiln.ops.views import replaced

UpdateRule = Literal["linear", "gated", "delta", "gated_delta"]

CHUNK = 32
"""A longer chunk passes over the state less often, but has more pairs of tokens."""
CHUNK_WITH_RETENTION_BY_KEY = 8
"""There, the work on the pairs is no GEMM."""


@dataclass(frozen=True)
class Tokens:
    """Each tensor is float32 [batch, heads, tokens, size].

    The values have a head for each state. Neighbouring states share a head of a tensor that has fewer, and
    neighbouring queries share a state if they have more.
    """

    queries: Value
    keys: Value
    values: Value
    retentions: Value | None
    """The exponentials of the decays. The size is 1, or that of the keys."""
    rates: Value | None
    """The size is 1."""

    def map(self, function: Callable[[Value, float], Value]) -> Tokens:
        """`function` also gets the number that a tensor holds for a token that leaves the state alone."""
        return Tokens(
            function(self.queries, 0),
            function(self.keys, 0),
            function(self.values, 0),
            self.retentions and function(self.retentions, 1),
            self.rates and function(self.rates, 0),
        )

    def window(self, b: Builder, start: Size, length: Size) -> Tokens:
        """Some consecutive tokens. Any past the last one leave the state alone."""
        return self.map(lambda x, idle: b.pad(x, (0, 0, -start, 0), replaced(x.shape, 2, length), idle))

    def grouped(self, b: Builder) -> Tokens:
        """With the axes [batch, states, heads of one state, tokens, size]."""
        states = b.static(self.values.shape[1])

        def group(x: Value, _: float) -> Value:
            heads = b.static(x.shape[1])
            x = b.repeat(x, 1, states // heads) if heads < states else x
            return b.reshape(x, replaced(x.shape, 1, states, max(heads // states, 1)))

        return self.map(group)


def as_float32(b: Builder, name: str, x: Value) -> Value:
    is_narrow = is_float(x.dtype) and x.dtype.itemsize <= FLOAT32.itemsize
    expect(is_narrow, f"{name!r} must hold floats of at most 32 bits, but is {x.type}")
    return b.cast(x, FLOAT32)


def expect_gates(rule: UpdateRule, decay: Value | None, beta: Value | None) -> None:
    for name, gate, is_used in ("decay", decay, "gated" in rule), ("beta", beta, "delta" in rule):
        expect(
            is_used == (gate is not None), f"the rule {rule!r} {'needs' if is_used else 'takes no'} {name!r}"
        )


def recur(
    b: Builder, tokens: Tokens, state: Value, scale: float, *, values_first: bool = False
) -> tuple[Value, Value]:
    """The scaled outputs, as [batch, tokens, heads, value size], and the last state.

    A state is [batch, heads, key size, value size], with the last two swapped if `values_first`.
    A scale of 0 stands for the usual one.
    """
    count, scale = tokens.values.shape[2], scale or b.static(tokens.keys.shape[3]) ** -0.5

    def record(b: Builder, method: Callable[[Builder, Tokens, Value], tuple[Value, Value]]) -> list[Value]:
        outputs, last = method(b, tokens, b.unsqueeze(_turned(b, state) if values_first else state, 2))
        last = b.squeeze(last, 2)
        return [
            b.broadcast(outputs, replaced(outputs.shape, 1, count)),
            _turned(b, last) if values_first else last,
        ]

    is_single = b.cast(b.scalar(equal(count, 1).as_size(), INT64), BOOL)
    outputs, last = b.branch(is_single, lambda b: record(b, _single), lambda b: record(b, _in_chunks))
    return b.mul(outputs, scale), last


def deltas_of(b: Builder, tokens: Tokens, state: Value) -> Value:
    """What each of a few tokens adds to the state, as [batch, heads, tokens, value size]."""
    return b.squeeze(_chunk(b, tokens.grouped(b), b.unsqueeze(state, 2))[2], 2)


def _turned(b: Builder, x: Value) -> Value:
    return b.move_axis(x, -1, -2)


def _by_token(b: Builder, outputs: Value) -> Value:
    batch, states, group, count, size = outputs.shape
    return b.reshape(b.move_axis(outputs, 3, 1), (batch, count, states * group, size))


def _single(b: Builder, tokens: Tokens, state: Value) -> tuple[Value, Value]:
    token = tokens.map(lambda x, _: b.narrow(x, 2, 0, 1)).grouped(b)
    key, delta = _turned(b, token.keys), token.values
    if token.retentions:
        state = b.mul(state, _turned(b, token.retentions))
    if token.rates:
        delta = b.mul(token.rates, b.sub(delta, b.reduce("add", b.mul(key, state), [3])))
    state = b.add(state, b.mul(key, delta))
    return _by_token(b, b.reduce("add", b.mul(_turned(b, token.queries), state), [3])), state


def _in_chunks(b: Builder, tokens: Tokens, state: Value) -> tuple[Value, Value]:
    count = tokens.values.shape[2]
    by_key = tokens.retentions is not None and tokens.retentions.shape[3] != 1
    most = CHUNK_WITH_RETENTION_BY_KEY if by_key else CHUNK
    length = max(min(count, most), 1) if isinstance(count, int) else most

    def trip(b: Builder, number: Size, carried: Sequence[Value]) -> Trip:
        outputs, state, _ = _chunk(b, tokens.window(b, number * length, length).grouped(b), carried[0])
        return Trip([state], [_by_token(b, outputs)])

    (state,), (chunks,) = b.loop(trip, [state], limit=(count + length - 1) // length)
    trips, batch, _, *rest = chunks.shape
    outputs = b.reshape(b.move_axis(chunks, 0, 1), (batch, trips * length, *rest))
    return b.narrow(outputs, 1, 0, count), state


def _chunk(b: Builder, tokens: Tokens, state: Value) -> tuple[Value, Value, Value]:
    """The outputs, the state after the chunk, and the deltas.

    What a query or a key reads is a part from the state before the chunk, and a part from each earlier delta.
    """
    queries, keys, deltas = tokens.queries, tokens.keys, tokens.values
    length = b.static(keys.shape[3])
    rows, columns = b.iota(length, 0, 2), b.iota(length, 1, 2)
    since_start = between = None
    if tokens.retentions:
        # Products, since differences between sums of decays would cancel, and give NaN after an infinite one.
        since_start = b.emit(Cumulative("mul", 3), tokens.retentions)
        factors = b.select(b.unsqueeze(b.lt(columns, rows), 2), b.unsqueeze(tokens.retentions, 4), 1)
        between = b.emit(Cumulative("mul", 3), factors)

    def from_state(readers: Value) -> Value:
        if since_start and since_start.shape[4] != 1:
            return b.matmul(b.mul(readers, since_start), state)
        return b.mul(b.matmul(readers, state), since_start or 1)

    def shares_of_deltas(readers: Value) -> Value:
        if between and between.shape[5] != 1:
            terms = b.mul(b.mul(b.unsqueeze(readers, 4), between), b.unsqueeze(keys, 3))
            return b.squeeze(b.reduce("add", terms, [5]), 5)
        return b.mul(b.matmul(readers, _turned(b, keys)), b.squeeze(between, 5) if between else 1)

    if tokens.rates:
        inverse = _unit_lower_inverse(b, b.mul(shares_of_deltas(keys), tokens.rates))
        deltas = b.matmul(inverse, b.mul(b.sub(deltas, from_state(keys)), tokens.rates))
    shares = b.select(b.le(columns, rows), shares_of_deltas(queries), 0)
    outputs = b.add(from_state(queries), b.matmul(shares, deltas))
    if since_start and between:
        state = b.mul(state, _turned(b, b.narrow(since_start, 3, length - 1, 1)))
        keys = b.mul(keys, b.squeeze(b.narrow(between, 3, length - 1, 1), 3))
    return outputs, b.add(state, b.matmul(_turned(b, keys), deltas)), deltas


def _unit_lower_inverse(b: Builder, x: Value) -> Value:
    """The inverse of a matrix with ones on its diagonal, the elements of `x` below, and zeros above.

    The inverses of blocks on the diagonal are joined in pairs. A series of powers would need as many GEMMs,
    but its terms grow huge where the keys are alike.
    """
    length = b.static(x.shape[-1])
    rows, columns = np.indices((length, length))

    def corners(block: int) -> Value:
        return b.select(b.constant((rows // block % 2 == 1) & (columns // block == rows // block - 1)), x, 0)

    inverse, block = b.sub(b.constant(rows == columns, FLOAT32), corners(1)), 2
    while block < length:
        inverse = b.sub(inverse, b.matmul(b.matmul(inverse, corners(block)), inverse))
        block *= 2
    return inverse
