"""BeamSearch and WhisperBeamSearch."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.frontends.onnx.operators.decoding.decoders import (
    Prefill,
    count_from,
    prefill_gpt,
    prefill_t5,
    prefill_whisper,
    reordered,
)
from graphkiln.frontends.onnx.operators.decoding.rules import ScoreRules, Timestamps, factor_from
from graphkiln.frontends.onnx.operators.shapes import as_scalar
from graphkiln.frontends.onnx.registry import Ints, Node, Subgraph, operator
from graphkiln.ir.condition import less, less_equal
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Value
from graphkiln.ir.size import Size
from graphkiln.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64
from graphkiln.ops import ArgSort, Builder, Gather, LogSoftmax, Softmax, Trip
from graphkiln.ops.rules import expect

_UNUSED_BEAM = -1e9
"""The score with which all beams but the first start, so that they do not choose the same tokens."""
_VACANT, _WORST = -math.inf, -1e300
"""Results are ranked in float64, so that a vacant place comes after one whose float32 score is -inf."""


class _Beams(NamedTuple):
    """Each is [batch, beams], with one more axis where it holds sequences."""

    sequences: Value
    scores: Value
    parents: Value
    """The row from which each beam has grown. Those of an entry that is done follow row 0."""
    results: Value
    """The best sequences that have ended, in order."""
    result_scores: Value
    done: Value
    """[batch, 1]"""


def _picked(b: Builder, x: Value, places: Value) -> Value:
    """For each entry of the batch, what `x` has at these places of its second axis."""
    spread = b.broadcast(b.unsqueeze(places, *range(2, x.rank)), (*places.shape, *x.shape[2:]))
    return b.emit(Gather((0, None, *range(2, x.rank))), x, spread)


@immutable
class _BeamSearch:
    rules: ScoreRules
    batch: Size
    beams: Size
    pad_token: int
    length_penalty: Value
    early_stopping: bool

    def run(self, b: Builder, prefill: Prefill, returned: Size, wants_scores: bool) -> list[Value | None]:
        decoder, shape = prefill.decoder, (self.batch, self.beams)
        (rows, start), capacity = decoder.prompt.shape, decoder.capacity
        padded = b.pad(
            b.reshape(decoder.prompt, (*shape, start)), [0] * 3, (*shape, capacity), self.pad_token
        )
        initial = _Beams(
            sequences=padded,
            scores=b.broadcast(
                b.select(b.eq(b.iota(self.beams), 0), b.constant(0, FLOAT32), _UNUSED_BEAM), shape
            ),
            parents=b.full(shape, 0, INT64),
            results=padded,
            result_scores=b.full(shape, _VACANT, FLOAT64),
            done=b.full([self.batch, 1], False, BOOL),
        )
        first, first_scores = self._advance(b, initial, prefill.logits, start, is_first=True)

        def trip(b: Builder, number: Size, carried: Sequence[Value]) -> Trip:
            state, length = _Beams(*carried[: len(first)]), start + 1 + number
            is_alone = b.eq(b.scalar(self.beams, INT64), 1)  # It keeps its cache even once it is done.
            parents = b.select(is_alone, b.iota(rows), b.reshape(state.parents, [rows]))
            caches = reordered(b, carried[len(first) :], parents)
            logits, caches = decoder.step(b, self._tokens(b, state, length), caches)
            state, scores = self._advance(b, state, logits, length)
            return Trip([*state, *caches], [scores] if wants_scores else [], _goes_on(b, state))

        finals, stacks = b.loop(trip, [*first, *prefill.caches], capacity - start - 1, _goes_on(b, first))
        last = _Beams(*finals[: len(first)])
        last = self._admit(b, last, last.sequences, last.scores, b.map("not", last.done), capacity)
        best = [b.narrow(x, 1, 0, returned) for x in (last.results, b.cast(last.result_scores, FLOAT32))]
        if not wants_scores:
            return [*best, None]
        steps = b.concat([b.unsqueeze(first_scores, 0), stacks[0]], 0)
        return [*best, b.pad(steps, [0] * 4, (capacity - start, *steps.shape[1:]))]

    def _tokens(self, b: Builder, state: _Beams, length: Size) -> Value:
        return b.reshape(b.narrow(state.sequences, 2, 0, length), [self.batch * self.beams, length])

    def _normalized(self, b: Builder, scores: Value, length: Size) -> Value:
        divisor = b.map("pow", b.scalar(length, FLOAT64), self.length_penalty)
        return b.cast(b.cast(b.div(b.cast(scores, FLOAT64), divisor), FLOAT32), FLOAT64)

    def _admit(
        self, b: Builder, state: _Beams, sequences: Value, scores: Value, ended: Value, length: Size
    ) -> _Beams:
        """Rank the sequences that have `ended` among the results. The earlier of two equals wins."""
        ranked = b.select(ended, b.max(self._normalized(b, scores, length), _WORST), _VACANT)
        ranked = b.concat([state.result_scores, ranked], 1)
        best = b.emit(ArgSort(1, True, self.beams), ranked)
        results = _picked(b, b.concat([state.results, sequences], 1), best)
        return state._replace(results=results, result_scores=_picked(b, ranked, best))

    def _advance(
        self, b: Builder, state: _Beams, logits: Value, length: Size, is_first: bool = False
    ) -> tuple[_Beams, Value]:
        """The beams with one more token, and the score that each token would have given each beam.

        Each beam can end in only one way, so twice as many candidates as beams leave enough that go on.
        """
        batch, beams = self.batch, self.beams
        scores = b.emit(LogSoftmax((1,)), self.rules.within_vocabulary(b, logits))
        scores = self.rules.apply(b, scores, self._tokens(b, state, length), beams, is_first)
        vocabulary = scores.shape[1]
        b.require(less_equal(2, vocabulary), "a beam search needs a vocabulary of two tokens or more")
        scores = b.add(b.reshape(scores, [batch, beams, vocabulary]), b.unsqueeze(state.scores, 2))
        flat = b.reshape(scores, [batch, beams * vocabulary])
        candidates = b.emit(ArgSort(1, True, 2 * beams), flat)
        totals, origins = _picked(b, flat, candidates), b.div(candidates, vocabulary)
        tokens = b.cast(b.map("rem", candidates, vocabulary), INT32)
        ends = b.eq(tokens, self.rules.eos_token)

        best_origins, best_totals, best_ends = (b.narrow(x, 1, 0, beams) for x in (origins, totals, ends))
        ended = b.map("and", best_ends, b.map("not", state.done))
        state = self._admit(b, state, _picked(b, state.sequences, best_origins), best_totals, ended, length)

        kept = b.emit(ArgSort(1, False, beams), b.cast(ends, INT32))
        parents = b.add(_picked(b, origins, kept), b.mul(b.iota(batch, 0, 2), beams))
        parents = b.select(state.done, 0, parents)
        capacity = state.sequences.shape[2]
        grown = b.take(b.reshape(state.sequences, [batch * beams, capacity]), parents, 0)
        token = b.select(state.done, self.pad_token, _picked(b, tokens, kept))
        advanced = state._replace(
            sequences=b.select(b.eq(b.iota(capacity), length), b.unsqueeze(token, 2), grown),
            scores=b.select(state.done, 0, _picked(b, totals, kept)),
            parents=parents,
            done=b.map("or", state.done, self._is_settled(b, state, totals, length)),
        )
        return advanced, scores

    def _is_settled(self, b: Builder, state: _Beams, totals: Value, length: Size) -> Value:
        """Whether there are enough results, and no candidate is better than the worst of them.

        ONNX Runtime seeks an entry's candidates at half their stride, so all but the first are judged by
        those of earlier entries. That only moves the end of a search, and is followed for the same tokens.
        """
        worst = b.narrow(state.result_scores, 1, self.beams - 1, 1)
        is_full = b.lt(_VACANT, worst)
        if self.early_stopping:
            return is_full
        places = b.add(b.mul(b.iota(self.batch, 0, 2), self.beams), b.iota(2 * self.beams))
        best = b.reduce("max", b.take(b.reshape(totals, [totals.type.count]), places, 0), [1])
        return b.map("and", is_full, b.le(self._normalized(b, best, length), worst))


def _goes_on(b: Builder, state: _Beams) -> Value:
    return b.any_true(b.map("not", state.done))


def _timestamps(
    b: Builder, wanted: Value | None, eos_token: int, first: int, never: Ints, only_before: Ints
) -> Timestamps | None:
    if wanted is None:
        return None
    enabled = b.eq(as_scalar(b, wanted, "logits_processor"), 1)
    if first > 0:
        return Timestamps(enabled, first, eos_token, never, only_before)
    complaint = "timestamps need a WhisperBeamSearch with a 'beginning_timestamp_token_id'"
    b.require_all(b.map("not", enabled), complaint)
    return None


@operator("BeamSearch", domain="com.microsoft")
@operator("WhisperBeamSearch", domain="com.microsoft")
def beam_search(
    b: Builder,
    input_ids: Value,
    max_length: Value,
    min_length: Value | None,
    num_beams: Value,
    num_return_sequences: Value,
    length_penalty: Value | None = None,
    repetition_penalty: Value | None = None,
    vocab_mask: Value | None = None,
    prefix_vocab_mask: Value | None = None,
    attention_mask: Value | None = None,
    decoder_input_ids: Value | None = None,
    logits_processor: Value | None = None,
    cross_qk_layer_head: Value | None = None,
    extra_decoding_ids: Value | None = None,
    temperature: Value | None = None,
    *,
    decoder: Subgraph,
    eos_token_id: int,
    pad_token_id: int,
    encoder: Subgraph | None = None,
    init_decoder: Subgraph | None = None,
    model_type: Literal[0, 1, 2] | None = None,
    decoder_start_token_id: int = -1,
    early_stopping: bool = False,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
    decoder_output_cross_qk: Literal[0] = 0,
    translate_token_id: int = -1,
    transcribe_token_id: int = -1,
    start_of_lm_token_id: int = -1,
    no_speech_token_id: int = -1,
    no_timestamps_token_id: int = -1,
    beginning_timestamp_token_id: int = -1,
    node: Node,
) -> list[Value | None]:
    """Whisper's encoder has no use for `attention_mask`, nor have the other models for `logits_processor`."""
    if cross_qk_layer_head or extra_decoding_ids:
        raise UnsupportedError("'cross_qk_layer_head' and 'extra_decoding_ids' are not supported")
    is_whisper = model_type == 2 or (model_type is None and input_ids.rank == 3)
    if decoder_input_ids and not is_whisper:
        raise UnsupportedError("'decoder_input_ids' is supported only for Whisper")
    capacity, beams = count_from(b, "max_length", max_length), count_from(b, "num_beams", num_beams)
    returned = count_from(b, "num_return_sequences", num_return_sequences)
    b.require(less_equal(returned, beams), "'num_return_sequences' must not exceed 'num_beams'")
    timestamps = None
    if not is_whisper and not model_type:
        prefill = prefill_gpt(b, decoder, init_decoder, input_ids, attention_mask, capacity, pad_token_id)
    elif encoder is None:
        raise ModelError("the attribute 'encoder' is missing")
    elif is_whisper:
        start = decoder_start_token_id
        prefill = prefill_whisper(b, decoder, encoder, input_ids, decoder_input_ids, capacity, start)
        never, tasks = (
            (no_timestamps_token_id, start_of_lm_token_id),
            (translate_token_id, transcribe_token_id),
        )
        timestamps = _timestamps(
            b, logits_processor, eos_token_id, beginning_timestamp_token_id, never, (start, *tasks)
        )
    else:
        prefill = prefill_t5(
            b, decoder, encoder, input_ids, attention_mask, capacity, pad_token_id, decoder_start_token_id
        )
    rules = ScoreRules(
        eos_token_id,
        vocab_size,
        no_repeat_ngram_size,
        min_length,
        factor_from(b, "repetition_penalty", repetition_penalty),
        vocab_mask,
        prefix_vocab_mask,
        temperature=temperature and _divisor(b, temperature),
        timestamps=timestamps,
    )
    exponent = b.scalar(as_scalar(b, length_penalty, "length_penalty") if length_penalty else 1, FLOAT64)
    search = _BeamSearch(rules, prefill.logits.shape[0], beams, pad_token_id, exponent, early_stopping)
    results = search.run(b, prefill.for_beams(b, beams), returned, node.wants(2))
    logits = rules.within_vocabulary(b, prefill.logits)
    return [*results, None, _probability(b, logits, no_speech_token_id) if node.wants(4) else None]


def _divisor(b: Builder, temperature: Value) -> Value:
    """A temperature that is not positive leaves the scores as they are."""
    given = b.cast(as_scalar(b, temperature, "temperature"), FLOAT32)
    return b.select(b.lt(0, given), given, 1)


def _probability(b: Builder, logits: Value, token: int) -> Value:
    expect(token >= 0, "'no_speech_token_id' is missing")
    b.require(less(token, logits.shape[1]), "'no_speech_token_id' lies outside the vocabulary")
    return b.squeeze(b.narrow(b.emit(Softmax((1,)), logits), 1, token, 1), 1)
