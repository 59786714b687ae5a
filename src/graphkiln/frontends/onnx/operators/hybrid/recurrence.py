"""The recurrence of linear attention. Each head has a state S of [key size, value size], and for each token:

    S = retention * S
    delta = rate * (value - key @ S), or just the value if there are no rates
    S = S + outer(key, delta)
    output = query @ S

A single token takes two passes over the state. Several are taken a chunk at a time, in GEMMs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from graphkiln.ir.condition import Condition, equal, less_equal
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Value
from graphkiln.ir.size import Size, bounds, ceil_div, maximum, minimum
from graphkiln.ir.types import BOOL, FLOAT32, Array, is_float
from graphkiln.ops import Builder, Cumulative, Sizes
from graphkiln.ops.builder import Operand
from graphkiln.ops.nesting import Trip
from graphkiln.ops.rules import expect
from graphkiln.ops.views import replaced

UpdateRule = Literal["linear", "gated", "delta", "gated_delta"]

CHUNK = 32
"""A longer chunk passes over the state less often, but has more pairs of tokens."""
CHUNK_WITH_RETENTIONS_BY_KEY = 8
"""There, the work on the pairs is no GEMM."""

_Branch = Callable[[Builder], Sequence[Value]]


@immutable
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

    @property
    def count(self) -> Size:
        return self.values.shape[2]

    @property
    def chunk_length(self) -> int:
        return CHUNK_WITH_RETENTIONS_BY_KEY if self.retentions and self.retentions.shape[3] != 1 else CHUNK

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
    count, scale = tokens.count, scale or b.static(tokens.keys.shape[3]) ** -0.5

    def turned(b: Builder, state: Value) -> Value:
        return _turned(b, state) if values_first else state

    def taking(method: Callable[[Builder, Tokens, Value, float], Sequence[Value]]) -> _Branch:
        def record(b: Builder) -> Sequence[Value]:
            outputs, last, *_ = method(b, tokens, turned(b, state), scale)
            batch, states, group, length, size = outputs.shape
            outputs = b.reshape(b.move_axis(outputs, 3, 1), (batch, length, states * group, size))
            return b.pad(outputs, [0] * 4, replaced(outputs.shape, 1, count)), turned(b, last)

        return record

    def when(condition: Condition, chosen: _Branch, otherwise: _Branch) -> _Branch:
        return lambda b: b.branch(b.emit(Sizes((condition.as_size(),), (), BOOL)), chosen, otherwise)

    several = when(less_equal(count, tokens.chunk_length), taking(_few), taking(_in_chunks))
    outputs, last = when(equal(count, 1), taking(_single), several)(b)
    return outputs, last


def recur_by_token(b: Builder, tokens: Tokens, state: Value, scale: float) -> tuple[Value, Value, Value]:
    """What `recur` gives, and the state after each token, as [batch, tokens, heads, key size, value size]."""

    def trip(b: Builder, number: Size, carried: Sequence[Value]) -> Trip:
        outputs, state = recur(b, tokens.map(lambda x, _: b.narrow(x, 2, number, 1)), carried[0], scale)
        return Trip([state], [b.squeeze(outputs, 1), state])

    (state,), (outputs, states) = b.loop(trip, [state], limit=tokens.count)
    return b.move_axis(outputs, 0, 1), state, b.move_axis(states, 0, 1)


def deltas_of(b: Builder, tokens: Tokens, state: Value) -> Value:
    """What each of a few tokens adds to the state, as [batch, heads, tokens, value size]."""
    return b.squeeze(_chunk(b, tokens, state, 1)[2], 2)


def _turned(b: Builder, x: Value) -> Value:
    return b.move_axis(x, -1, -2)


def _single(b: Builder, tokens: Tokens, state: Value, scale: float) -> tuple[Value, Value]:
    """One pass over the old state serves the queries and the key, and a second one updates it."""
    token = tokens.map(lambda x, _: b.narrow(x, 2, 0, 1)).grouped(b)

    def recall(readers: Value) -> Value:
        weights = _turned(b, b.mul(readers, token.retentions or 1))
        return b.reduce("add", b.mul(weights, b.unsqueeze(state, 2)), [3])

    recalled, delta = recall(token.queries), token.values
    if token.rates:
        # As rows of one tensor, both sums are made by one kernel.
        both = b.select(b.eq(b.iota(2, 0, 2), 0), recalled, recall(token.keys))
        recalled, expected = b.narrow(both, 3, 0, 1), b.slice(both, (0, 0, 0, 1, 0), delta.shape)
        delta = b.mul(token.rates, b.sub(delta, expected))
    outputs = b.add(recalled, b.mul(b.reduce("add", b.mul(token.queries, token.keys), [4]), delta))
    kept = b.mul(state, _turned(b, b.squeeze(token.retentions, 2))) if token.retentions else state
    return b.mul(outputs, scale), b.add(
        kept, b.mul(_turned(b, b.squeeze(token.keys, 2)), b.squeeze(delta, 2))
    )


def _few(b: Builder, tokens: Tokens, state: Value, scale: float) -> Sequence[Value]:
    """One chunk, as long as it needs to be. Without a loop, the state is never copied."""
    length = minimum(maximum(tokens.count, 1), tokens.chunk_length)
    return _chunk(b, tokens.window(b, 0, length), state, scale)


def _in_chunks(b: Builder, tokens: Tokens, state: Value, scale: float) -> tuple[Value, Value]:
    length = tokens.chunk_length

    def trip(b: Builder, number: Size, carried: Sequence[Value]) -> Trip:
        outputs, state, _ = _chunk(b, tokens.window(b, number * length, length), carried[0], scale)
        return Trip([state], [outputs])

    (state,), (chunks,) = b.loop(trip, [state], limit=ceil_div(tokens.count, length))
    outputs = b.reshape(b.move_axis(chunks, 0, 3), replaced(chunks.shape[1:], 3, chunks.shape[0] * length))
    return b.narrow(outputs, 3, 0, tokens.count), state


def _chunk(b: Builder, tokens: Tokens, state: Value, scale: float) -> tuple[Value, Value, Value]:
    """The outputs, the state after the chunk, and the deltas.

    A query or a key reads a part from the state before the chunk, and a share of each earlier delta.
    """
    tokens = tokens.grouped(b)
    keys, deltas, retentions = tokens.keys, tokens.values, tokens.retentions
    readers = b.concat([tokens.queries, keys], 2) if tokens.rates else tokens.queries
    group, length = tokens.queries.shape[2], keys.shape[3]
    rows, columns = b.iota(length, 0, 2), b.iota(length, 1, 2)

    def read(readers: Value, matrix: Value) -> Value:
        """All the readers of a state go through one GEMM."""
        stacked = b.reshape(readers, (*readers.shape[:2], readers.shape[2] * length, readers.shape[4]))
        return b.reshape(b.matmul(stacked, matrix), replaced(readers.shape, 4, matrix.shape[3]))

    if retentions is None:
        recalled, shares = read(readers, state), read(readers, _turned(b, b.squeeze(keys, 2)))
    else:
        # Products, since differences between sums of decays would cancel, and give NaN after an infinite one.
        since_start = b.emit(Cumulative("mul", 3), retentions)
        factors = b.select(b.unsqueeze(b.lt(columns, rows), 2), b.unsqueeze(retentions, 4), 1)
        between = b.emit(Cumulative("mul", 3), factors)
        if retentions.shape[4] == 1:
            recalled = b.mul(read(readers, state), since_start)
            shares = b.mul(read(readers, _turned(b, b.squeeze(keys, 2))), b.squeeze(between, 5))
        else:
            recalled = read(b.mul(readers, since_start), state)
            terms = b.mul(b.mul(b.unsqueeze(readers, 4), between), b.unsqueeze(keys, 3))
            shares = b.squeeze(b.reduce("add", terms, [5]), 5)
        state = b.mul(state, _turned(b, b.squeeze(b.narrow(since_start, 3, length - 1, 1), 2)))
        keys = b.mul(keys, b.squeeze(b.narrow(between, 3, length - 1, 1), 3))
    if tokens.rates:
        inverse = _unit_lower_inverse(b, b.mul(b.narrow(shares, 2, group, 1), tokens.rates))
        deltas = b.matmul(inverse, b.mul(b.sub(deltas, b.narrow(recalled, 2, group, 1)), tokens.rates))
    shares = b.select(b.le(columns, rows), b.narrow(shares, 2, 0, group), 0)
    outputs = b.mul(b.add(b.narrow(recalled, 2, 0, group), b.matmul(shares, deltas)), scale)
    return outputs, b.add(state, b.matmul(_turned(b, b.squeeze(keys, 2)), b.squeeze(deltas, 2))), deltas


def _unit_lower_inverse(b: Builder, x: Value) -> Value:
    """The inverse of a matrix with ones on its diagonal, the elements of `x` below, and zeros above.

    The inverses of blocks on the diagonal are joined in pairs. A series of powers would need as many GEMMs,
    but its terms grow huge where the keys are alike.
    """
    length = x.shape[-1]
    longest = bounds(length)[1]
    rows, columns = np.indices((longest, longest))

    def where(mask: Array, chosen: Operand) -> Value:
        return b.select(b.slice(b.constant(mask), (0, 0), (length, length)), chosen, b.scalar(0, FLOAT32))

    def corners(block: int) -> Value:
        return where((rows // block % 2 == 1) & (columns // block == rows // block - 1), x)

    inverse, block = b.sub(where(rows == columns, 1), corners(1)), 2
    while block < longest:
        inverse = b.sub(inverse, b.matmul(b.matmul(inverse, corners(block)), inverse))
        block *= 2
    return inverse
