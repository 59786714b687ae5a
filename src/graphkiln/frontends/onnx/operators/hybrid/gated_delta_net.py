"""GatedDeltaNet: linear attention with its gates fused in, over a batch that may be ragged."""

import math
from collections.abc import Sequence
from typing import Literal

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.activations import softplus
from graphkiln.frontends.onnx.operators.expectations import expect_paired, expect_rank, shaped
from graphkiln.frontends.onnx.operators.hybrid.ragged import Ragged, captured
from graphkiln.frontends.onnx.operators.hybrid.recurrence import (
    Tokens,
    UpdateRule,
    as_float32,
    deltas_of,
    expect_gates,
    recur,
)
from graphkiln.frontends.onnx.registry import operator
from graphkiln.ir.condition import equal, less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.size import Size, maximum, product
from graphkiln.ir.types import FLOAT32, INT64
from graphkiln.ops import Builder
from graphkiln.ops.nesting import Trip
from graphkiln.ops.rules import expect
from graphkiln.ops.views import replaced


@operator("GatedDeltaNet", domain="com.microsoft")
def gated_delta_net(
    b: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    cu_seqlens: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    initial_state: Value | None = None,
    a_log: Value | None = None,
    dt_bias: Value | None = None,
    capture_count: Value | None = None,
    state_update_active: Value | None = None,
    *,
    beta_activation: Literal["none", "sigmoid"] = "none",
    gate_activation: Literal["none", "softplus", "qwen", "sigmoid", "kda"] = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: bool = False,
    scale: float = 0.0,
    state_update_capacity: int = 0,
    update_rule: UpdateRule = "gated_delta",
    chunk_size: int = 64,  # A hint, which does not change the result.
) -> tuple[Value, Value, Value]:
    expect_gates(update_rule, decay, beta)
    expect_paired(a_log=a_log, dt_bias=dt_bias)
    expect(
        (a_log is None) == (gate_activation == "none"), "'a_log' and 'dt_bias' go with a 'gate_activation'"
    )
    expect(-math.inf < gate_lower_bound < 0, "'gate_lower_bound' must be finite and negative")
    is_bounded = gate_activation in ("sigmoid", "kda")
    queries, keys, values = _heads(b, query, key, value, initial_state)
    *rows, heads, value_size = values.shape
    key_size = keys.shape[-1]
    if qk_l2_norm:
        queries, keys = (_unit_length(b, x, 1e-6 if is_bounded else 1e-12) for x in (queries, keys))
    if decay is not None:
        decay = as_float32(b, "decay", decay)
        if decay.rank == values.rank:
            decay = shaped(b, "decay", decay, *rows, heads, key_size)
        else:
            decay = b.unsqueeze(shaped(b, "decay", decay, *rows, heads), -1)
        if a_log and dt_bias:
            decay = _activated(b, decay, a_log, dt_bias, gate_lower_bound if is_bounded else None)
    if beta is not None:
        beta = b.unsqueeze(shaped(b, "beta", as_float32(b, "beta", beta), *rows, heads), -1)
        beta = b.map("sigmoid", beta) if beta_activation == "sigmoid" else beta

    ragged = None
    if cu_seqlens is not None:
        expect(len(rows) == 1, "with 'cu_seqlens', the tokens must lie along one axis")
        ragged = Ragged(b, "cu_seqlens", cu_seqlens, rows[0])
    batch, count = (1, rows[0]) if ragged else _uniform_batch(b, rows, initial_state)
    tokens = Tokens(queries, keys, values, decay and b.map("exp", decay), beta).map(
        lambda x, _: b.move_axis(b.reshape(x, (batch, count, *x.shape[-2:])), 1, 2)
    )
    shape = ragged.batch if ragged else batch, heads, value_size, key_size
    if initial_state is None:
        state = b.full(shape, 0, FLOAT32)
    else:
        state = shaped(b, "initial_state", as_float32(b, "initial_state", initial_state), *shape)
    if ragged:
        outputs, final_state = _recur_in_turn(b, tokens, state, scale, ragged)
    else:
        outputs, final_state = recur(b, tokens, state, scale, values_first=True)

    update = b.full((shape[0], 0), 0, FLOAT32)
    lengths = ragged.lengths if ragged else b.full([batch], count, INT64)
    if kept := captured(b, capture_count, state_update_capacity, lengths):
        if state_update_active is not None:
            is_idle = b.eq(shaped(b, "state_update_active", state_update_active, 1), 0)
            kept = b.map("and", kept, b.map("not", is_idle))
        update = _transitions(b, tokens, state, kept, ragged)
    return b.cast(b.reshape(outputs, values.shape), query.dtype), final_state, update


def _heads(
    b: Builder, query: Value, key: Value | None, value: Value | None, state: Value | None
) -> Sequence[Value]:
    """The queries, the keys and the values, each as [..., heads, size]."""
    expect_paired(key=key, value=value)
    query = as_float32(b, "query", query)
    if key and value:
        expect_rank("query", query, 3, 4)
        key = shaped(b, "key", as_float32(b, "key", key), *query.shape)
        value = shaped(b, "value", as_float32(b, "value", value), *query.shape[:-2], None, None)
    else:
        query, key, value = _unpacked(b, query, state)
    sizes = [b.static(size) for size in (*query.shape[-2:], *value.shape[-2:])]
    expect(
        min(sizes) > 0 and sizes[2] % sizes[0] == 0,
        f"the heads of the values {value.type} cannot be shared evenly among the queries {query.type}",
    )
    parts = (query, sizes[:2]), (key, sizes[:2]), (value, sizes[2:])
    return [b.conform(x, (*x.shape[:-2], *last)) for x, last in parts]


def _unpacked(b: Builder, packed: Value, state: Value | None) -> Sequence[Value]:
    if state is None:
        raise ModelError("packed queries, keys and values need 'initial_state', which gives their sizes")
    expect_rank("query", packed, 2, 3)
    expect_rank("initial_state", state, 4)
    heads, value_size, key_size = map(b.static, state.shape[1:])
    width = b.static(packed.shape[-1]) - heads * value_size
    expect(
        min(width, key_size) > 0 and width % (2 * key_size) == 0,
        f"{packed.type} cannot hold the queries, keys and values for the state {state.type}",
    )
    key_shape = width // 2 // key_size, key_size
    return [
        b.reshape(b.narrow(packed, packed.rank - 1, start, product(shape)), (*packed.shape[:-1], *shape))
        for start, shape in ((0, key_shape), (width // 2, key_shape), (width, (heads, value_size)))
    ]


def _unit_length(b: Builder, x: Value, epsilon: float) -> Value:
    return b.mul(x, b.div(1, b.map("sqrt", b.add(b.reduce("add", b.mul(x, x), [-1]), epsilon))))


def _activated(b: Builder, decay: Value, a_log: Value, dt_bias: Value, lower_bound: float | None) -> Value:
    heads, size = map(b.static, decay.shape[-2:])
    found = tuple(map(b.static, dt_bias.shape))
    expect(
        found in ((heads,), (heads * size,), (heads, size)),
        f"'dt_bias' is {dt_bias.type}, but must have an element for each head, or for each of its decays",
    )
    biased = b.add(decay, b.reshape(dt_bias, (heads, math.prod(found) // heads)))
    steepness = b.unsqueeze(b.map("exp", shaped(b, "a_log", a_log, heads)), 1)
    if lower_bound is None:
        return b.mul(b.map("neg", steepness), softplus(b, biased))
    return b.mul(b.map("sigmoid", b.mul(steepness, biased)), lower_bound)


def _uniform_batch(b: Builder, rows: Sequence[Size], state: Value | None) -> Sequence[Size]:
    """How many sequences there are, and how many tokens each has."""
    if len(rows) == 2:
        return rows
    if state is None:
        raise ModelError("tokens along one axis need 'cu_seqlens' or 'initial_state', to give the batch size")
    expect_rank("initial_state", state, 4)
    batch = state.shape[0]
    complaint = f"the tokens cannot be shared evenly among the sequences of the state {state.type}"
    b.require(less_equal(1, batch), complaint)
    count = rows[0] // maximum(batch, 1)
    b.require(equal(batch * count, rows[0]), complaint)
    return batch, count


def _recur_in_turn(
    b: Builder, tokens: Tokens, states: Value, scale: float, ragged: Ragged
) -> tuple[Value, Value]:
    """One sequence after another, so that each costs only what its own length asks for."""
    (longest,) = b.bind(b.reduce("max", ragged.lengths, [0]), 0)

    def trip(b: Builder, number: Size, _: Sequence[Value]) -> Trip:
        start, count = (b.bind(b.narrow(x, 0, number, 1), 0)[0] for x in (ragged.starts, ragged.lengths))
        sequence = tokens.map(lambda x, _: b.narrow(x, 2, start, count))
        outputs, state = recur(b, sequence, b.narrow(states, 0, number, 1), scale, values_first=True)
        outputs = b.pad(outputs, [0] * 4, replaced(outputs.shape, 1, longest))
        return Trip([], [b.squeeze(outputs, 0), b.squeeze(state, 0)])

    _, (padded, states) = b.loop(trip, [], limit=ragged.batch)
    sequences, positions = ragged.places()
    rows = b.reshape(padded, (ragged.batch * longest, *padded.shape[2:]))
    return b.take(rows, b.add(b.mul(sequences, longest), positions), 0), states


def _transitions(b: Builder, tokens: Tokens, state: Value, kept: Value, ragged: Ragged | None) -> Value:
    """For each sequence, the retentions of its first tokens, then their keys, and then their deltas."""
    batch, capacity = kept.shape[0], b.static(kept.shape[1])
    kept = b.unsqueeze(kept, 1, 3)

    def leading(x: Value, _: float) -> Value:
        assert ragged is not None
        return b.move_axis(ragged.leading(b.move_axis(b.squeeze(x, 0), 0, 1), capacity), 1, 2)

    tokens = tokens.map(leading) if ragged else tokens.window(b, 0, capacity)
    tokens = tokens.map(lambda x, idle: b.select(kept, x, idle))
    retentions = tokens.retentions or b.full(replaced(tokens.values.shape, 3, 1), 1, FLOAT32)
    parts = retentions, tokens.keys, deltas_of(b, tokens, b.move_axis(state, 2, 3))
    rows = [b.move_axis(b.select(kept, part, 0), 1, 2) for part in parts]
    return b.concat([b.reshape(row, (batch, product(row.shape[1:]))) for row in rows], 1)
