"""Batches whose sequences differ in length and lie end to end, and the causal convolution over them."""

from typing import Literal

from graphkiln.errors import UnsupportedError
from graphkiln.frontends.onnx.operators.activations import swish, wide_float
from graphkiln.frontends.onnx.operators.expectations import expect_rank, shaped
from graphkiln.frontends.onnx.registry import operator
from graphkiln.ir.condition import less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.size import Size
from graphkiln.ops import Builder
from graphkiln.ops.rules import expect, expect_same_dtype

MAX_CAPTURED = 8


class Ragged:
    """Where each sequence lies among `total` tokens. `offsets` has the start of each, and then the end."""

    def __init__(self, b: Builder, name: str, offsets: Value, total: Size) -> None:
        expect_rank(name, offsets, 1)
        b.require(less_equal(2, offsets.shape[0]), f"{name!r} must have two elements or more")
        self._b, self._total = b, total
        self.batch = offsets.shape[0] - 1
        self.starts, self.stops = (b.narrow(b.index(offsets), 0, n, self.batch) for n in range(2))
        self.lengths = b.sub(self.stops, self.starts)
        first, last = b.narrow(self.starts, 0, 0, 1), b.narrow(self.stops, 0, self.batch - 1, 1)
        spans_all = b.map("and", b.eq(first, 0), b.eq(last, total))
        b.require_all(
            b.map("and", spans_all, b.le(0, self.lengths)),
            f"{name!r} must rise from 0 to the number of tokens",
        )

    def places(self) -> tuple[Value, Value]:
        """For each token, the number of its sequence, and its position there."""
        b = self._b
        is_past = b.cast(b.le(self.stops, b.iota(self._total, 0, 2)), self.stops.dtype)
        sequences = b.squeeze(b.reduce("add", is_past, [1]), 1)
        return sequences, b.sub(b.iota(self._total), b.take(self.starts, sequences, 0))

    def leading(self, x: Value, count: int) -> Value:
        """The first rows of each sequence, as [batch, count, ...]. Those past its end are arbitrary."""
        b = self._b
        return b.take(x, b.min(b.add(b.unsqueeze(self.starts, 1), b.iota(count)), self._total - 1), 0)


def captured(b: Builder, capture_count: Value | None, capacity: int, lengths: Value) -> Value | None:
    """Which of each sequence's first tokens are recorded for speculative decoding, as [batch, capacity]."""
    expect(0 <= capacity <= MAX_CAPTURED, f"'state_update_capacity' must be from 0 to {MAX_CAPTURED}")
    expect(
        (capacity > 0) == (capture_count is not None),
        "'capture_count' and a positive 'state_update_capacity' must be given together",
    )
    if capture_count is None:
        return None
    counts = b.min(b.index(shaped(b, "capture_count", capture_count, *lengths.shape)), lengths)
    return b.lt(b.iota(capacity), b.unsqueeze(counts, 1))


@operator("VarlenCausalConvWithState", domain="com.microsoft")
def varlen_causal_conv_with_state(
    b: Builder,
    x: Value,
    weight: Value,
    cumulative_sequence_length: Value,
    bias: Value | None,
    initial_state: Value,
    capture_count: Value | None = None,
    kernel_delta: Value | None = None,
    previous_mask: Value | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: int = 1,
    state_update_capacity: int = 0,
    delta_offset: Literal[0] = 0,
    group_size: Literal[1] = 1,
) -> tuple[Value, Value, Value]:
    if kernel_delta or previous_mask:
        raise UnsupportedError("'kernel_delta' and 'previous_mask' are not supported")
    expect_rank("input", x, 2)
    expect_same_dtype(*(operand.type for operand in (x, weight, bias, initial_state) if operand))
    total, channels = x.shape
    weight = shaped(b, "weight", weight, channels, 1, None)
    taps = b.static(weight.shape[2])
    expect(min(taps, dilation) >= 1, "the kernel's size and 'dilation' must be at least 1")
    ragged = Ragged(b, "cumulative_sequence_length", cumulative_sequence_length, total)
    batch, history = ragged.batch, (taps - 1) * dilation
    state = b.move_axis(shaped(b, "initial_state", initial_state, batch, channels, history), 1, 2)
    samples = b.concat([x, b.reshape(state, (batch * history, channels))], 0)

    def samples_at(sequences: Value, positions: Value) -> Value:
        """A negative position is in the state."""
        in_state = b.add(b.mul(sequences, history), total + history)
        first = b.select(b.lt(positions, 0), in_state, b.take(ragged.starts, sequences, 0))
        return b.take(samples, b.add(first, positions), 0)

    sequences, positions = (b.unsqueeze(each, 1) for each in ragged.places())
    windows = samples_at(sequences, b.add(b.sub(positions, history), b.mul(b.iota(taps), dilation)))
    terms = b.mul(wide_float(b, windows), b.widen(b.move_axis(b.squeeze(weight, 1), 0, 1)))
    result = b.squeeze(b.reduce("add", terms, [1]), 1)
    if bias is not None:
        result = b.add(result, b.widen(shaped(b, "bias", bias, channels)))
    result = result if activation == "none" else swish(b, result)
    last = b.add(b.unsqueeze(b.sub(ragged.lengths, history), 1), b.iota(history))
    final_state = b.move_axis(samples_at(b.iota(batch, 0, 2), last), 1, 2)
    update = b.full((batch, 0, channels), 0, x.dtype)
    if kept := captured(b, capture_count, state_update_capacity, ragged.lengths):
        update = b.select(b.unsqueeze(kept, 2), ragged.leading(x, state_update_capacity), 0)
    return b.cast(result, x.dtype), final_state, update
