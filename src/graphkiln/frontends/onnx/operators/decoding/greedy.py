"""GreedySearch and Sampling, which extend each sequence by itself."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from graphkiln.frontends.onnx.operators.decoding.decoders import Prefill, count_from, prefill_gpt
from graphkiln.frontends.onnx.operators.decoding.rules import ScoreRules, factor_from
from graphkiln.frontends.onnx.operators.expectations import shaped
from graphkiln.frontends.onnx.operators.reductions import position_of
from graphkiln.frontends.onnx.operators.shapes import as_scalar
from graphkiln.frontends.onnx.registry import Subgraph, operator
from graphkiln.ir.module import Value
from graphkiln.ir.size import Size
from graphkiln.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64
from graphkiln.ops import ArgSort, Builder, Cumulative, Gather, Scatter, Softmax, Trip
from graphkiln.ops.rules import expect

TokenChoice: TypeAlias = Callable[[Builder, Value, Sequence[Value]], tuple[Value, Sequence[Value]]]
"""From the scores and a state of its own, gives a token for each row as [rows, 1], and its next state."""

_MODULUS, _MULTIPLIER = 2**31 - 1, 16807
"""Of Park and Miller's minimal standard generator, which ONNX Runtime draws from on Linux."""


def _generate(
    b: Builder,
    prefill: Prefill,
    rules: ScoreRules,
    pad_token: int,
    choose: TokenChoice,
    state: Sequence[Value],
) -> Value:
    """The token that ends a sequence is replaced by padding."""
    decoder = prefill.decoder
    rows, start = decoder.prompt.shape

    def extend(
        b: Builder, logits: Value, length: Size, carried: Sequence[Value], is_first: bool = False
    ) -> tuple[list[Value], Value]:
        sequences, ended, *state = carried
        scores = rules.apply(
            b, rules.within_vocabulary(b, logits), b.narrow(sequences, 1, 0, length), 1, is_first
        )
        token, next_state = choose(b, scores, state)
        ended = b.map("or", ended, b.eq(token, rules.eos_token))
        token = b.select(ended, pad_token, b.cast(token, INT32))
        sequences = b.select(b.eq(b.iota(decoder.capacity), length), token, sequences)
        return [sequences, ended, *next_state], b.any_true(b.map("not", ended))

    def trip(b: Builder, number: Size, carried: Sequence[Value]) -> Trip:
        length, own = start + 1 + number, len(first)
        logits, caches = decoder.step(b, b.narrow(carried[0], 1, 0, length), carried[own:])
        extended, again = extend(b, logits, length, carried[:own])
        return Trip([*extended, *caches], again=again)

    padded = b.pad(decoder.prompt, [0, 0], [rows, decoder.capacity], pad_token)
    first, again = extend(b, prefill.logits, start, [padded, b.full([rows, 1], False, BOOL), *state], True)
    return b.loop(trip, [*first, *prefill.caches], decoder.capacity - start - 1, again)[0][0]


@operator("GreedySearch", domain="com.microsoft")
def greedy_search(
    b: Builder,
    input_ids: Value,
    max_length: Value,
    min_length: Value | None = None,
    repetition_penalty: Value | None = None,
    vocab_mask: Value | None = None,
    prefix_vocab_mask: Value | None = None,
    attention_mask: Value | None = None,
    *,
    decoder: Subgraph,
    eos_token_id: int,
    pad_token_id: int,
    init_decoder: Subgraph | None = None,
    model_type: Literal[0] = 0,
    decoder_start_token_id: int = -1,  # Only a model with an encoder has use for it.
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
) -> Value:
    def likeliest(b: Builder, scores: Value, state: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
        return position_of(b, "max", scores, b.iota(scores.shape[1]), [1]), state

    capacity = count_from(b, "max_length", max_length)
    prefill = prefill_gpt(b, decoder, init_decoder, input_ids, attention_mask, capacity, pad_token_id)
    penalty = factor_from(b, "repetition_penalty", repetition_penalty)
    rules = ScoreRules(
        eos_token_id, vocab_size, no_repeat_ngram_size, min_length, penalty, vocab_mask, prefix_vocab_mask
    )
    return _generate(b, prefill, rules, pad_token_id, likeliest, [])


def _outside_nucleus(b: Builder, scores: Value, top_p: float, least_kept: int, from_the_top: bool) -> Value:
    """The unlikely tokens that together have at most `1 - top_p` of the probability. One always stays."""
    order = b.emit(ArgSort(1, from_the_top), scores)
    totals = b.emit(Cumulative("add", 1), b.emit(Softmax((1,)), b.emit(Gather((0, None)), scores, order)))
    if from_the_top:
        dropped = b.pad(b.lt(top_p, totals), [0, 1], scores.shape, False)
    else:
        may_go = b.lt(b.iota(scores.shape[1]), scores.shape[1] - max(least_kept, 1))
        dropped = b.map("and", may_go, b.le(totals, b.sub(1, b.constant(top_p, FLOAT32))))
    return b.emit(Scatter((0, None)), b.full(scores.shape, False, BOOL), dropped, order)


def _fractions(b: Builder, state: Value, count: Size) -> tuple[Value, Value]:
    """[count, 1], uniform in [0, 1), and the generator's next state. Each is made of two of its numbers."""

    def trip(b: Builder, _: Size, carried: Sequence[Value]) -> Trip:
        low = b.map("rem", b.mul(carried[0], _MULTIPLIER), _MODULUS)
        high = b.map("rem", b.mul(low, _MULTIPLIER), _MODULUS)
        digits = b.add(b.mul(b.sub(high, 1), _MODULUS - 1), b.sub(low, 1))
        return Trip([high], [b.div(b.cast(digits, FLOAT64), float(_MODULUS - 1) ** 2)])

    (state,), (fractions,) = b.loop(trip, [state], count)
    return b.reshape(fractions, [count, 1]), state


@operator("Sampling", domain="com.microsoft")
def sampling(
    b: Builder,
    input_ids: Value,
    max_length: Value,
    min_length: Value | None = None,
    repetition_penalty: Value | None = None,
    vocab_mask: Value | None = None,
    prefix_vocab_mask: Value | None = None,
    attention_mask: Value | None = None,
    presence_mask: Value | None = None,
    seed: Value | None = None,
    *,
    decoder: Subgraph,
    eos_token_id: int,
    pad_token_id: int,
    init_decoder: Subgraph | None = None,
    model_type: Literal[0] = 0,
    decoder_start_token_id: int = -1,  # Only a model with an encoder has use for it.
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
    temperature: float = 1.0,
    top_p: float = 0.0,
    filter_value: float = -1e20,
    min_tokens_to_keep: int = 0,
    presence_penalty: float = 0.0,
    custom: bool = False,
) -> Value:
    """The draws follow from `seed` alone, so the same feeds give the same tokens in every run."""

    def draw(b: Builder, scores: Value, state: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
        if presence_mask and presence_penalty:
            present = b.cast(shaped(b, "presence_mask", presence_mask, *scores.shape), FLOAT32)
            scores = b.sub(scores, b.mul(present, presence_penalty))
        scores = b.select(
            _outside_nucleus(b, scores, top_p, min_tokens_to_keep, custom), filter_value, scores
        )
        wide = b.cast(scores, FLOAT64)
        ends = b.emit(Cumulative("add", 1), b.map("exp", b.sub(wide, b.reduce("max", wide, [1]))))
        fractions, generator = _fractions(b, state[0], scores.shape[0])
        last = scores.shape[1] - 1
        passed = b.le(b.narrow(ends, 1, 0, last), b.mul(fractions, b.narrow(ends, 1, last, 1)))
        return b.reduce("add", b.cast(passed, INT64), [1]), [generator]

    expect(min_tokens_to_keep >= 0, "'min_tokens_to_keep' must not be negative")
    capacity = count_from(b, "max_length", max_length)
    prefill = prefill_gpt(b, decoder, init_decoder, input_ids, attention_mask, capacity, pad_token_id)
    penalty = factor_from(b, "repetition_penalty", repetition_penalty)
    rules = ScoreRules(
        eos_token_id,
        vocab_size,
        no_repeat_ngram_size,
        min_length,
        penalty,
        vocab_mask,
        prefix_vocab_mask,
        temperature=b.constant(temperature, FLOAT32) if temperature > 0 else None,
    )
    given = b.index(as_scalar(b, seed, "seed")) if seed else b.constant(0, INT64)
    b.require_all(b.le(0, given), "'seed' must not be negative")
    return _generate(b, prefill, rules, pad_token_id, draw, [b.max(b.map("rem", given, _MODULUS), 1)])
