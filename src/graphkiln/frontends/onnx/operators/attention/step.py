"""Where the new tokens of a GroupQueryAttention go in its cache.

All of this depends on the lengths alone. It is the same instructions in each layer of a model, which the
builder merges, so it is computed and checked once a run.
"""

from typing import Self

from graphkiln.frontends.onnx.operators.expectations import shaped
from graphkiln.ir.condition import equal, less_equal
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Value
from graphkiln.ir.size import MAX_AXIS_LENGTH, Size, maximum
from graphkiln.ir.types import INT64
from graphkiln.ops import Builder


@immutable
class DecodingStep:
    """Each entry of the batch has its own lengths, so the tensors are [batch, 1, 1]."""

    tokens: Size
    before: Value
    """How many tokens came earlier."""
    after: Value
    """How many there are with the new ones. A new token whose position is not below this is padding."""
    total: Size
    is_chunk: bool
    """Whether `query_seqlens` says how many of the new tokens count."""

    @classmethod
    def read(cls, b: Builder, queries: Value, seqlens_k: Value, total: Value, counts: Value | None) -> Self:
        batch, _, tokens, _ = queries.shape

        def for_each_entry(name: str, x: Value) -> Value:
            b.require(equal(x.type.count, batch), f"{name!r} is {x.type}, but the batch has {batch} entries")
            return b.reshape(b.index(x), [batch, 1, 1])

        after = b.add(for_each_entry("seqlens_k", seqlens_k), 1)
        b.require_all(b.lt(0, after), "'seqlens_k' must not be negative")
        new = b.min(after, tokens)
        if counts:
            most, new = new, for_each_entry("query_seqlens", counts)
            in_range = b.map("and", b.le(0, new), b.le(new, most))
            b.require_all(in_range, "'query_seqlens' must be between 0 and the number of new tokens")
        b.require(equal(total.type.count, 1), f"'total_sequence_length' is {total.type}, not one number")
        (total_length,) = b.sizes(total, 0, MAX_AXIS_LENGTH)
        return cls(tokens, b.sub(after, new), after, total_length, counts is not None)

    def positions(self, b: Builder) -> Value:
        """[batch, 1, tokens]: the place of each new token in its sequence."""
        return b.add(self.before, b.iota(self.tokens))

    def rotary_positions(self, b: Builder, position_ids: Value | None) -> Value:
        """[batch, tokens]. The padding of a last chunk may lie beyond the tables, so it gets position 0."""
        positions = b.squeeze(self.positions(b), 1)
        is_real = b.lt(positions, b.squeeze(self.after, 1))
        if position_ids:
            positions = b.index(shaped(b, "position_ids", position_ids, *positions.shape))
        if self.is_chunk:
            return b.select(is_real, positions, 0)
        if position_ids is None:
            return positions
        # For a first prompt, the operator is defined to count on from the very first id.
        counted = b.add(b.slice(positions, [0, 0], positions.shape, [0, 0]), b.iota(self.tokens))
        return b.select(b.eq(b.scalar(self.total, INT64), self.tokens), counted, positions)

    def capacity(self, b: Builder, past: Size) -> Size:
        """The length of a present cache that keeps every token."""
        capacity, cached = maximum(*b.shape_env.resolve((past, self.total))), largest(b, self.before)
        complaint = f"'seqlens_k' reaches beyond the cache: {cached} earlier tokens"
        b.require(less_equal(cached, past), f"{complaint} cannot be in a past of {past}")
        b.require(
            less_equal(cached + self.tokens, capacity),
            f"{complaint} and {self.tokens} new ones do not fit in {capacity}, "
            "which is the longer of the past and 'total_sequence_length'",
        )
        return capacity


def evicted(b: Builder, length: Value, capacity: Size, window: int) -> Value:
    """How many of `length` tokens a windowed cache has dropped. When full, it drops all that it can."""
    batch = capacity - window + 1
    return b.mul(b.div(b.max(b.sub(length, window), 0), batch), batch)


def largest(b: Builder, lengths: Value) -> Size:
    (size,) = b.sizes(b.max(b.reduce("max", lengths, [0]), 0), 0, MAX_AXIS_LENGTH)
    return size
