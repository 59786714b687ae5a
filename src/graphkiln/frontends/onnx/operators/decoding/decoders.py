"""How the subgraphs of a decoder like GPT, T5 or Whisper are called, first for the prompt and then in a loop.

A row is one beam of one entry of the batch. The prompt is run once for each entry, and what comes of it is
then repeated for the beams.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.expectations import expect_rank, shaped
from graphkiln.frontends.onnx.operators.shapes import as_scalar
from graphkiln.frontends.onnx.registry import Subgraph
from graphkiln.ir.condition import less, less_equal
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Value
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.size import MAX_AXIS_LENGTH, Size
from graphkiln.ir.types import FLOAT32, INT32, is_float
from graphkiln.ops import Builder, Cumulative
from graphkiln.ops.rules import expect
from graphkiln.ops.views import replaced

_ROWS = -4
"""The axis of the rows in a cache, which is [rows, heads, tokens, head size]. GPT stacks two of those."""
_TOKENS = -2


def count_from(b: Builder, name: str, x: Value) -> Size:
    """An input that must be a positive integer."""
    count = b.index(as_scalar(b, x, name))
    b.require_all(b.lt(0, count), f"{name!r} must be positive")
    return b.sizes(count, 1, MAX_AXIS_LENGTH)[0]


@immutable
class TokenDecoder:
    graph: Subgraph
    prompt: Value
    """[rows, tokens]"""
    capacity: Size
    """The length of a finished sequence."""
    beams: Size
    context: Mapping[str, Value]
    """The leading inputs that stay the same, by name. For GPT, those that the prompt was given."""
    cross_caches: Sequence[Value] = ()
    """The keys and values of the encoder's output."""

    def __post_init__(self) -> None:
        names = [spec.name for spec in self.graph.inputs]
        expect(names[:1] == ["input_ids"], "the decoder's first input must be 'input_ids'")
        expect(len(self.graph.outputs) > 1, "the decoder must give its logits, and then its caches")

    def step(self, b: Builder, tokens: Value, caches: Sequence[Value]) -> tuple[Value, list[Value]]:
        """The logits that follow each row of `tokens`, and the caches, which lacked only its last token."""
        rows, length = tokens.shape
        feeds = {**self.context, "input_ids": b.narrow(tokens, 1, length - 1, 1)}
        if "position_ids" in feeds:
            added = length - self.prompt.shape[1]
            feeds["position_ids"] = b.add(feeds["position_ids"], added - 1)
            feeds["attention_mask"] = b.pad(feeds["attention_mask"], [0, 0], [rows, length], 1)
        elif (declared := self.graph.inputs[0].shape) and declared[-1] != 1:
            feeds["input_ids"] = tokens
        return self.call(b, feeds, caches, length - 1)

    def call(
        self, b: Builder, feeds: Mapping[str, Value], caches: Sequence[Value], cached: Size
    ) -> tuple[Value, list[Value]]:
        rows = self.prompt.shape[0]
        inputs = [*(feeds[name] for name in _leading(self.graph, feeds)), *caches, *self.cross_caches]
        for spec in self.graph.inputs[len(inputs) :]:
            inputs.append(self._bookkeeping(b, spec.name, cached))
        logits, *presents = self.graph(b, *inputs)
        expect(len(presents) == len(caches), f"the decoder takes {len(caches)} caches, not {len(presents)}")
        conformed = [
            shaped(b, "a cache", present, *past.shape[:_TOKENS], None, past.shape[-1])
            for past, present in zip(caches, presents)
        ]
        return _last_logits(b, logits, rows), conformed

    def _bookkeeping(self, b: Builder, name: str, cached: Size) -> Value:
        """An input of a decoder whose caches have a fixed capacity."""
        if name == "past_sequence_length":
            return b.full([1], cached, INT32)
        if name == "beam_width":
            return b.full([1], self.beams, INT32)
        if name == "cache_indirection":  # The caches are reordered with the beams, so each reads its own.
            own = b.cast(b.iota(self.beams, 1, 3), INT32)
            return b.broadcast(own, [self.prompt.shape[0] // self.beams, self.beams, self.capacity])
        raise ModelError(f"nothing feeds the decoder's input {name!r}")

    def with_room(self, b: Builder, cache: Value) -> Value:
        """The cache with room for every token, if this decoder writes into it in place."""
        if all(spec.name != "past_sequence_length" for spec in self.graph.inputs):
            return cache
        return b.pad(cache, [0] * cache.rank, replaced(cache.shape, cache.rank + _TOKENS, self.capacity))

    def empty_caches(self, b: Builder, count: int) -> list[Value]:
        first = len(_leading(self.graph, {*self.context, "input_ids"}))
        specs = self.graph.inputs[first : first + count]
        return [self.with_room(b, _empty_cache(b, spec, self.prompt.shape[0])) for spec in specs]


@immutable
class Prefill:
    """A decoder that has read its prompt."""

    decoder: TokenDecoder
    logits: Value
    caches: Sequence[Value]

    def for_beams(self, b: Builder, beams: Size) -> "Prefill":
        decoder = replace(
            self.decoder,
            prompt=b.repeat(self.decoder.prompt, 0, beams),
            beams=beams,
            context={name: b.repeat(x, 0, beams) for name, x in self.decoder.context.items()},
            cross_caches=[b.repeat(x, 0, beams) for x in self.decoder.cross_caches],
        )
        return Prefill(
            decoder, b.repeat(self.logits, 0, beams), [b.repeat(x, _ROWS, beams) for x in self.caches]
        )


def reordered(b: Builder, caches: Sequence[Value], parents: Value) -> list[Value]:
    return [b.take(cache, parents, cache.rank + _ROWS) for cache in caches]


def _leading(graph: Subgraph, known: Collection[str]) -> list[str]:
    """The names of the inputs before the caches."""
    return list(itertools.takewhile(known.__contains__, (spec.name for spec in graph.inputs)))


def _empty_cache(b: Builder, spec: TensorSpec, rows: Size) -> Value:
    shape = spec.shape or ()
    if (
        spec.dtype is None
        or len(shape) not in (4, 5)
        or not isinstance(shape[-3], int)
        or not isinstance(shape[-1], int)
    ):
        raise ModelError(f"the decoder must declare the type, the heads and the head size of {spec.name!r}")
    halves = (2,) if len(shape) == 5 else ()
    return b.full((*halves, rows, shape[-3], 0, shape[-1]), 0, spec.dtype)


def _last_logits(b: Builder, logits: Value, rows: Size) -> Value:
    expect(is_float(logits.dtype), f"the logits must be floats, but are {logits.type}")
    logits = shaped(b, "logits", logits, rows, None, None)
    b.require(less_equal(1, logits.shape[1]), "the decoder gives logits for no token")
    return b.cast(b.squeeze(b.narrow(logits, 1, logits.shape[1] - 1, 1), 1), FLOAT32)


def _checked_prompt(b: Builder, name: str, prompt: Value, capacity: Size) -> Value:
    expect_rank(name, prompt, 2)
    expect(prompt.dtype == INT32, f"{name!r} must be int32, but is {prompt.type}")
    b.require(less_equal(1, prompt.shape[1]), f"{name!r} holds no token")
    b.require(less(prompt.shape[1], capacity), "'max_length' must exceed the length of the prompt")
    return prompt


def _mask_or(b: Builder, given: Value | None, default: Value) -> Value:
    return b.cast(shaped(b, "attention_mask", given, *default.shape) if given else default, INT32)


def prefill_gpt(
    b: Builder,
    graph: Subgraph,
    first_graph: Subgraph | None,
    input_ids: Value,
    attention_mask: Value | None,
    capacity: Size,
    pad_token: int,
) -> Prefill:
    """Positions count the tokens that are not padding, whatever the mask says."""
    prompt = _checked_prompt(b, "input_ids", input_ids, capacity)
    is_real = b.cast(b.map("not", b.eq(prompt, pad_token)), INT32)
    mask = _mask_or(b, attention_mask, is_real)
    context = {"position_ids": b.reduce("add", is_real, [1]), "attention_mask": mask}
    decoder = TokenDecoder(graph, prompt, capacity, 1, context)
    first = replace(decoder, graph=first_graph or graph)
    positions = b.mul(b.sub(b.emit(Cumulative("add", 1), is_real), 1), is_real)
    feeds = {"input_ids": prompt, "position_ids": positions, "attention_mask": mask}
    return Prefill(decoder, *first.call(b, feeds, first.empty_caches(b, len(graph.outputs) - 1), 0))


def _prefill_after(b: Builder, decoder: TokenDecoder, encoder: Subgraph, inputs: Sequence[Value]) -> Prefill:
    """An encoder gives only the caches of its own output, or else runs the decoder's prompt too."""
    count, batch = len(decoder.graph.outputs) - 1, decoder.prompt.shape[0]
    reads_prompt = len(encoder.inputs) > len(inputs)
    outputs = encoder(b, *inputs, *([decoder.prompt] if reads_prompt else []))
    expected = 2 + 2 * count if reads_prompt else count
    expect(len(outputs) == expected, f"the encoder has {len(outputs)} outputs, but must have {expected}")
    caches = [shaped(b, "a cache", x, batch, None, None, None) for x in outputs[2 * reads_prompt :]]
    if not reads_prompt:
        decoder = replace(decoder, cross_caches=caches)
        feeds = {**decoder.context, "input_ids": decoder.prompt}
        return Prefill(decoder, *decoder.call(b, feeds, decoder.empty_caches(b, count), 0))
    context = {
        **decoder.context,
        "encoder_hidden_states": shaped(b, "hidden states", outputs[1], batch, None, None),
    }
    decoder = replace(decoder, context=context, cross_caches=caches[count:])
    return Prefill(
        decoder, _last_logits(b, outputs[0], batch), [decoder.with_room(b, x) for x in caches[:count]]
    )


def _start(b: Builder, batch: Size, token: int) -> Value:
    expect(token >= 0, "'decoder_start_token_id' is missing")
    return b.full([batch, 1], token, INT32)


def prefill_t5(
    b: Builder,
    graph: Subgraph,
    encoder: Subgraph,
    input_ids: Value,
    attention_mask: Value | None,
    capacity: Size,
    pad_token: int,
    start_token: int,
) -> Prefill:
    """Without a mask, only the padding on the left is hidden, since the last token may look like padding."""
    expect_rank("input_ids", input_ids, 2)
    expect(input_ids.dtype == INT32, f"'input_ids' must be int32, but is {input_ids.type}")
    is_real = b.cast(b.map("not", b.eq(input_ids, pad_token)), INT32)
    mask = _mask_or(b, attention_mask, b.emit(Cumulative("max", 1), is_real))
    prompt = _checked_prompt(b, "the prompt", _start(b, input_ids.shape[0], start_token), capacity)
    context = {"encoder_input_ids": input_ids, "encoder_attention_mask": mask}
    return _prefill_after(b, TokenDecoder(graph, prompt, capacity, 1, context), encoder, [input_ids, mask])


def prefill_whisper(
    b: Builder,
    graph: Subgraph,
    encoder: Subgraph,
    features: Value,
    decoder_input_ids: Value | None,
    capacity: Size,
    start_token: int,
) -> Prefill:
    expect_rank("input_features", features, 3)
    prompt = decoder_input_ids or _start(b, features.shape[0], start_token)
    prompt = shaped(b, "decoder_input_ids", prompt, features.shape[0], None)
    prompt = _checked_prompt(b, "decoder_input_ids", prompt, capacity)
    return _prefill_after(b, TokenDecoder(graph, prompt, capacity, 1, {}), encoder, [features])
