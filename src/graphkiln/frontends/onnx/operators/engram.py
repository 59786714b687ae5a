"""The parts of Engram, a memory of embeddings that are looked up by hashes of the last few tokens."""

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.activations import wide_float
from graphkiln.frontends.onnx.operators.expectations import expect_rank, shaped
from graphkiln.frontends.onnx.operators.shapes import as_scalar
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.ir.condition import less_equal
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Value
from graphkiln.ir.size import MAX_AXIS_LENGTH, maximum
from graphkiln.ir.types import INT32, INT64
from graphkiln.ops import Builder, Cumulative, Normalize, Scatter
from graphkiln.ops.rules import expect, expect_same_dtype

DOMAIN = "com.microsoft"
LONGEST_NGRAM = 256


@operator("EngramGate", domain=DOMAIN)
def engram_gate(
    b: Builder,
    key: Value,
    query: Value,
    value: Value,
    key_norm_scale: Value,
    query_norm_scale: Value,
    conv_norm_scale: Value | None = None,
    *,
    epsilon: float = 1e-5,
    node: Node,
) -> list[Value | None]:
    expect_rank("key", key, 4)
    expect_same_dtype(
        *(x.type for x in (key, query, value, key_norm_scale, query_norm_scale, conv_norm_scale) if x)
    )
    batch, tokens, branches, hidden = key.shape

    def normalized(x: Value, name: str, scale: Value) -> Value:
        scale = b.widen(shaped(b, name, scale, branches, hidden))
        return b.mul(b.emit(Normalize((3,), epsilon, centered=False), wide_float(b, x)), scale)

    keys = normalized(key, "key_norm_scale", key_norm_scale)
    queries = normalized(shaped(b, "query", query, *key.shape), "query_norm_scale", query_norm_scale)
    dot = b.div(b.reduce("add", b.mul(keys, queries), [3]), b.map("sqrt", b.scalar(hidden, keys.dtype)))
    root = b.map("sqrt", b.max(b.map("abs", dot), 1e-6))
    gate = b.map("sigmoid", b.select(b.lt(dot, 0), b.map("neg", root), b.select(b.eq(dot, 0), 0, root)))
    gated = b.mul(gate, b.unsqueeze(b.widen(shaped(b, "value", value, batch, tokens, hidden)), 2))
    if not node.wants(1):
        return [b.cast(gated, key.dtype), None]
    if conv_norm_scale is None:
        raise ModelError("the normalised output needs 'conv_norm_scale'")
    return [b.cast(x, key.dtype) for x in (gated, normalized(gated, "conv_norm_scale", conv_norm_scale))]


@immutable
class _Requests:
    """Sequences that lie end to end in one list of tokens."""

    starts: Value
    stops: Value
    """Both [requests]."""
    owners: Value
    """[tokens]: the request of each."""

    def lookup(self, b: Builder, tokens: Value, past: Value, requests: Value, places: Value) -> Value:
        """The tokens at these places of the list. Before the start of a request come those of its past."""
        requests = b.broadcast(requests, places.shape)
        local = b.sub(places, b.take(self.starts, requests, 0))
        earlier = b.add(b.add(b.mul(b.add(requests, 1), past.shape[1]), local), tokens.shape[0])
        both = b.concat([tokens, b.reshape(past, [past.type.count])], 0)
        return b.take(both, b.select(b.lt(local, 0), earlier, places), 0)

    def windows(self, b: Builder, tokens: Value, past: Value) -> Value:
        """[tokens, n]: each token, and then those before it."""
        places = b.sub(b.iota(tokens.shape[0], 0, 2), b.iota(past.shape[1] + 1))
        return self.lookup(b, tokens, past, b.unsqueeze(self.owners, 1), places)

    def histories(self, b: Builder, tokens: Value, past: Value, stops: Value) -> Value:
        """[requests, stops, n - 1]: the tokens that come just before each of a request's `stops`."""
        places = b.add(b.unsqueeze(stops, 2), b.sub(b.iota(past.shape[1]), past.shape[1]))
        return self.lookup(b, tokens, past, b.iota(past.shape[0], 0, 3), places)

    def present(self, b: Builder, tokens: Value, past: Value) -> Value:
        return b.squeeze(self.histories(b, tokens, past, b.unsqueeze(self.stops, 1)), 1)


@immutable
class _NGramHasher:
    size: int
    heads: int
    """Of each size of n-gram."""
    multipliers: Value
    vocab_sizes: Value
    head_offsets: Value | None
    filler: Value
    """The token that stands for what came before the start, or before a reset."""
    resets_at_filler: bool

    def __post_init__(self) -> None:
        expect(2 <= self.size <= LONGEST_NGRAM, f"'max_ngram_size' must lie between 2 and {LONGEST_NGRAM}")
        expect(0 < self.heads <= MAX_AXIS_LENGTH, f"'n_head_per_ngram' cannot be {self.heads}")

    def past(self, b: Builder, given: Value | None, requests: _Requests) -> Value:
        shape = requests.starts.shape[0], self.size - 1
        return shaped(b, "past_ids", given, *shape) if given else b.broadcast(self.filler, shape)

    def hashes(self, b: Builder, windows: Value, crossings: Value | None) -> Value:
        """`crossings` is shaped like `windows`, and marks the tokens that lie in another segment."""
        given = windows, self.multipliers, self.vocab_sizes, self.head_offsets, self.filler
        expect_same_dtype(*(x.type for x in given if x))
        expect(windows.dtype in (INT32, INT64), f"the ids must be int32 or int64, but are {windows.type}")
        cuts = [crossings] if crossings else []
        if self.resets_at_filler:
            cuts.append(b.map("and", b.lt(0, b.iota(self.size)), b.eq(windows, self.filler)))
        for cut in cuts:
            windows = b.select(
                b.eq(b.emit(Cumulative("max", 1), b.cast(cut, INT32)), 1), self.filler, windows
            )
        multipliers = shaped(b, "multipliers", self.multipliers, None)
        b.require(less_equal(self.size, multipliers.shape[0]), f"there must be {self.size} 'multipliers'")
        terms = b.mul(windows, b.narrow(multipliers, 0, 0, self.size))
        mixes = [b.narrow(terms, 1, 0, 1)]
        for shift in range(1, self.size):
            mixes.append(b.map("xor", mixes[-1], b.narrow(terms, 1, shift, 1)))
        mixed = b.repeat(b.concat(mixes[1:], 1), 1, self.heads)
        moduli = shaped(b, "vocab_sizes", self.vocab_sizes, mixed.shape[1])
        b.require_all(b.lt(0, moduli), "'vocab_sizes' must be positive")
        rest = b.map("rem", mixed, moduli)
        rest = b.select(b.lt(rest, 0), b.add(rest, moduli), rest)
        return (
            b.add(rest, shaped(b, "head_offsets", self.head_offsets, mixed.shape[1]))
            if self.head_offsets
            else rest
        )


def _filler(b: Builder, ids: Value, eos_token_id: Value | None, pad_id: int) -> Value:
    return as_scalar(b, eos_token_id, "eos_token_id") if eos_token_id else b.constant(pad_id, ids.dtype)


def _own_past(b: Builder, requests: _Requests, segments: Value, length: int) -> Value:
    """Unless it is said otherwise, what came before a request is in the segment of its first token."""
    firsts = b.take(b.pad(segments, [0], [segments.shape[0] + 1]), requests.starts, 0)
    return b.broadcast(b.unsqueeze(firsts, 1), [firsts.shape[0], length])


def _crossings(b: Builder, requests: _Requests, segments: Value, past: Value) -> Value:
    return b.map("not", b.eq(requests.windows(b, segments, past), b.unsqueeze(segments, 1)))


@operator("NGramHashMapping", domain=DOMAIN)
def ngram_hash_mapping(
    b: Builder,
    input_ids: Value,
    multipliers: Value,
    vocab_sizes: Value,
    past_ids: Value | None = None,
    head_offsets: Value | None = None,
    eos_token_id: Value | None = None,
    segment_ids: Value | None = None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: bool = False,
) -> list[Value]:
    expect_rank("input_ids", input_ids, 2)
    batch, length = input_ids.shape
    filler, resets = _filler(b, input_ids, eos_token_id, pad_id), reset_on_eos and eos_token_id is not None
    hasher = _NGramHasher(
        max_ngram_size, n_head_per_ngram, multipliers, vocab_sizes, head_offsets, filler, resets
    )
    starts = b.mul(b.iota(batch), length)
    requests = _Requests(starts, b.add(starts, length), b.repeat(b.iota(batch), 0, length))
    tokens, past, crossings = b.reshape(input_ids, [batch * length]), hasher.past(b, past_ids, requests), None
    if segment_ids:
        segments = b.reshape(shaped(b, "segment_ids", segment_ids, batch, length), tokens.shape)
        crossings = _crossings(b, requests, segments, _own_past(b, requests, segments, max_ngram_size - 1))
    hashes = hasher.hashes(b, requests.windows(b, tokens, past), crossings)
    return [b.reshape(hashes, [batch, length, hashes.shape[1]]), requests.present(b, tokens, past)]


def _packed_requests(b: Builder, bounds: Value, tokens: Value) -> _Requests:
    expect_rank("cumulative_sequence_length", bounds, 1)
    complaint = (
        "'cumulative_sequence_length' must rise from 0 to the number of tokens, by 1 or more at a time"
    )
    b.require(less_equal(1, bounds.shape[0]), complaint)
    bounds, count = b.index(bounds), maximum(bounds.shape[0] - 1, 0)
    starts, stops = b.narrow(bounds, 0, 0, count), b.narrow(bounds, 0, 1, count)
    first, last = b.narrow(bounds, 0, 0, 1), b.narrow(bounds, 0, count, 1)
    b.require_all(b.concat([b.lt(starts, stops), b.eq(first, 0), b.eq(last, tokens.shape[0])], 0), complaint)
    marks = b.emit(Scatter((None,)), b.full(tokens.shape, 0, INT64), b.iota(count), starts)
    return _Requests(starts, stops, b.emit(Cumulative("max", 0), marks))


@operator("VarlenNGramHashMapping", domain=DOMAIN)
def varlen_ngram_hash_mapping(
    b: Builder,
    input_ids: Value,
    multipliers: Value,
    vocab_sizes: Value,
    cumulative_sequence_length: Value,
    past_ids: Value | None = None,
    head_offsets: Value | None = None,
    eos_token_id: Value | None = None,
    segment_ids: Value | None = None,
    past_segment_ids: Value | None = None,
    capture_count: Value | None = None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: bool = False,
    state_update_capacity: int = 0,
) -> list[Value | None]:
    expect_rank("input_ids", input_ids, 1)
    expect(0 <= state_update_capacity <= 8, "'state_update_capacity' must lie between 0 and 8")
    expect(
        bool(capture_count) == bool(state_update_capacity),
        "'capture_count' goes with 'state_update_capacity'",
    )
    expect(bool(segment_ids) or not past_segment_ids, "'past_segment_ids' needs 'segment_ids'")
    filler, resets = _filler(b, input_ids, eos_token_id, pad_id), reset_on_eos and eos_token_id is not None
    hasher = _NGramHasher(
        max_ngram_size, n_head_per_ngram, multipliers, vocab_sizes, head_offsets, filler, resets
    )
    requests = _packed_requests(b, cumulative_sequence_length, input_ids)
    past, crossings, present_segments = hasher.past(b, past_ids, requests), None, None
    if segment_ids:
        segments = shaped(b, "segment_ids", segment_ids, *input_ids.shape)
        earlier = past_segment_ids or _own_past(b, requests, segments, max_ngram_size - 1)
        earlier = shaped(b, "past_segment_ids", earlier, *past.shape)
        crossings = _crossings(b, requests, segments, earlier)
        present_segments = requests.present(b, segments, earlier)
    hashes = hasher.hashes(b, requests.windows(b, input_ids, past), crossings)

    starts, stops = b.unsqueeze(requests.starts, 1), b.unsqueeze(requests.stops, 1)
    ends = b.add(starts, b.add(b.iota(state_update_capacity), 1))
    states = requests.histories(b, input_ids, past, b.min(ends, stops))
    if capture_count:
        counts = b.unsqueeze(b.index(shaped(b, "capture_count", capture_count, past.shape[0])), 1)
        is_captured = b.le(ends, b.min(stops, b.add(starts, counts)))
        states = b.select(b.unsqueeze(is_captured, 2), states, pad_id)
    return [hashes, requests.present(b, input_ids, past), present_segments, states]
