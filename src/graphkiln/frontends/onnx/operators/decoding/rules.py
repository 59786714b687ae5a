"""What is done to the scores of the next token before one is chosen, in ONNX Runtime's order."""

import numpy as np

from graphkiln.frontends.onnx.operators.decoding.ngrams import repeating_tokens
from graphkiln.frontends.onnx.operators.expectations import shaped
from graphkiln.frontends.onnx.operators.shapes import as_scalar
from graphkiln.ir.condition import less_equal
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Value
from graphkiln.ir.size import MAX_AXIS_LENGTH, Size
from graphkiln.ir.types import FLOAT32, INT64
from graphkiln.ops import Builder, Gather, Scatter
from graphkiln.ops.rules import expect

FORBIDDEN = float(np.finfo(FLOAT32).min)
LATEST_FIRST_TIMESTAMP = 50


def factor_from(b: Builder, name: str, x: Value | None) -> Value | None:
    """An optional input that must be a positive number."""
    if x is None:
        return None
    factor = b.cast(as_scalar(b, x, name), FLOAT32)
    b.require_all(b.lt(0, factor), f"{name!r} must be positive")
    return factor


@immutable
class Timestamps:
    """Whisper's rules for its timestamps, which are the tokens from `first` on."""

    enabled: Value
    first: int
    end_of_text: int
    never: tuple[int, ...]
    only_before: tuple[int, ...]
    """The tokens that cannot follow the one after the first timestamp."""

    def apply(self, b: Builder, scores: Value, tokens: Value) -> Value:
        b.require(less_equal(self.first + 1, scores.shape[1]), "the vocabulary has no timestamps")
        return b.branch(self.enabled, lambda b: [self._enforce(b, scores, tokens)], lambda _: [scores])[0]

    def _enforce(self, b: Builder, scores: Value, tokens: Value) -> Value:
        length, token = tokens.shape[1], b.iota(scores.shape[1])
        tokens, place = b.index(tokens), b.iota(length)
        stamped, is_stamp = b.le(self.first, tokens), b.le(self.first, token)

        def both(x: Value, y: Value) -> Value:
            return b.map("and", x, y)

        def stamped_at(position: Value) -> Value:
            return b.reduce("max", both(stamped, b.eq(place, position)), [1])

        def among(listed: tuple[int, ...]) -> Value:
            return b.squeeze(b.reduce("max", b.eq(b.constant([[n] for n in listed], INT64), token), [0]), 0)

        has_begun = b.reduce("max", both(stamped, b.lt(place, length - 1)), [1])
        ends_stamped = stamped_at(b.scalar(length - 1, INT64))
        follows_text = both(has_begun, b.map("not", stamped_at(b.scalar(length - 2, INT64))))
        is_unpaired = both(ends_stamped, follows_text)
        latest_place = b.reduce("max", b.select(stamped, place, -1), [1])
        latest = b.reduce("max", b.select(both(stamped, b.eq(place, latest_place)), tokens, -1), [1])
        for forbidden in (
            among(self.never),
            both(has_begun, among(self.only_before)),
            both(ends_stamped, b.select(is_unpaired, b.lt(token, self.end_of_text), is_stamp)),
            both(is_stamp, b.lt(token, b.select(is_unpaired, latest, b.add(latest, 1)))),
            both(b.map("not", has_begun), b.lt(self.first + LATEST_FIRST_TIMESTAMP, token)),
        ):
            scores = b.select(forbidden, FORBIDDEN, scores)

        # If the timestamps together are likelier than any other token, one of them comes next.
        stamps = b.narrow(scores, 1, self.first, scores.shape[1] - self.first)
        peak = b.reduce("max", stamps, [1])
        together = b.add(b.map("log", b.reduce("add", b.map("exp", b.sub(stamps, peak)), [1])), peak)
        is_due = b.lt(b.reduce("max", b.narrow(scores, 1, 0, self.first), [1]), together)
        return b.select(both(is_due, b.map("not", is_stamp)), FORBIDDEN, scores)


@immutable
class ScoreRules:
    eos_token: int
    vocab_size: int
    no_repeat_ngram_size: int
    min_length: Value | None
    repetition_penalty: Value | None
    vocab_mask: Value | None
    prefix_vocab_mask: Value | None
    temperature: Value | None = None
    timestamps: Timestamps | None = None

    def __post_init__(self) -> None:
        expect(self.eos_token >= 0, "'eos_token_id' must not be negative")
        expect(self.no_repeat_ngram_size <= MAX_AXIS_LENGTH, "'no_repeat_ngram_size' is too large")

    def within_vocabulary(self, b: Builder, logits: Value) -> Value:
        """A decoder may pad its logits to a round number."""
        if self.vocab_size <= 0:
            return logits
        b.require(
            less_equal(self.vocab_size, logits.shape[1]), f"'vocab_size' exceeds the logits {logits.type}"
        )
        return b.narrow(logits, 1, 0, self.vocab_size)

    def apply(self, b: Builder, scores: Value, tokens: Value, beams: Size, is_first: bool) -> Value:
        """`scores` is [rows, vocabulary], and `tokens` holds what each row has so far."""
        rows, vocabulary = scores.shape
        if (penalty := self.repetition_penalty) is not None:
            seen = b.emit(Gather((0, None)), scores, b.index(tokens))
            lowered = b.select(b.lt(seen, 0), b.mul(seen, penalty), b.div(seen, penalty))
            scores = b.emit(Scatter((0, None)), scores, lowered, b.index(tokens))
        forbidden = []
        if self.no_repeat_ngram_size > 0:
            forbidden.append(repeating_tokens(b, tokens, vocabulary, self.no_repeat_ngram_size))
        if self.vocab_mask:
            forbidden.append(b.eq(shaped(b, "vocab_mask", self.vocab_mask, vocabulary), 0))
        if self.prefix_vocab_mask and is_first:
            mask = shaped(b, "prefix_vocab_mask", self.prefix_vocab_mask, rows // beams, vocabulary)
            forbidden.append(b.eq(b.repeat(mask, 0, beams), 0))
        if self.min_length:
            is_short = b.lt(tokens.shape[1], b.index(as_scalar(b, self.min_length, "min_length")))
            forbidden.append(b.map("and", is_short, b.eq(b.iota(vocabulary), self.eos_token)))
        for each in forbidden:
            scores = b.select(each, FORBIDDEN, scores)
        if self.temperature:
            scores = b.div(scores, self.temperature)
        return self.timestamps.apply(b, scores, tokens) if self.timestamps else scores
