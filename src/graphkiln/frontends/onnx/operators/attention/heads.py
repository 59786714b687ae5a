"""What the attention operators share. They all work on tensors of [batch, heads, tokens, head size]."""

import math
from typing import Literal

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.expectations import expect_rank, shaped
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Value
from graphkiln.ir.types import is_float
from graphkiln.ops import Attention, Builder, Scatter, Softmax
from graphkiln.ops.rules import expect

Stage = Literal["scaled", "capped", "masked", "normalized"]


def split_heads(b: Builder, name: str, x: Value, heads: int) -> Value:
    """Take [batch, tokens, heads * head size] apart. Kernels need to know the head size."""
    expect_rank(name, x, 3)
    width = b.static(x.shape[2])
    if heads < 1 or width < 1 or width % heads:
        raise ModelError(f"{name!r} is {x.type}, whose last axis cannot be split among {heads} heads")
    return b.transpose(b.reshape(x, [*x.shape[:2], heads, width // heads]), [0, 2, 1, 3])


def merge_heads(b: Builder, x: Value) -> Value:
    batch, heads, tokens, size = x.shape
    return b.reshape(b.transpose(x, [0, 2, 1, 3]), [batch, tokens, heads * size])


def group_size(query_heads: int, key_heads: int) -> int:
    if min(query_heads, key_heads) < 1 or query_heads % key_heads:
        raise ModelError(f"{query_heads} query heads cannot be shared evenly among {key_heads} key heads")
    return query_heads // key_heads


def past_like(b: Builder, name: str, past: Value, new: Value) -> Value:
    """Require that a cache has room for tokens like `new`."""
    expect(past.dtype == new.dtype, f"{name!r} is {past.type}, but the new tokens are {new.type}")
    return shaped(b, name, past, *new.shape[:2], None, new.shape[3])


def write_tokens(b: Builder, cache: Value, new: Value, positions: Value) -> Value:
    """The cache with the new tokens at `positions`, which broadcast to [batch, heads, tokens]."""
    return b.emit(Scatter((0, 1, None, 3)), cache, new, b.broadcast(b.unsqueeze(positions, -1), new.shape))


@immutable
class AttentionMask:
    """Which keys a query sees, as the `Attention` composite takes it.

    The bias broadcasts to [batch, query heads, queries, keys], and the others to the first three of those.
    """

    bias: Value | None = None
    first: Value | None = None
    stop: Value | None = None
    sink: Value | None = None


class Heads:
    """Attention in which neighbouring query heads share a key head. Results are float32 or float64."""

    def __init__(
        self,
        b: Builder,
        queries: Value,
        keys: Value,
        values: Value,
        mask: AttentionMask,
        scale: float | None,
        softcap: float = 0.0,
    ) -> None:
        expect(is_float(queries.dtype), f"the queries must hold floats, but are {queries.type}")
        head_size = b.static(queries.shape[3])
        expect(head_size > 0 and b.static(values.shape[3]) > 0, "a head cannot have the size 0")
        key_heads = b.static(keys.shape[1])
        self._group = key_heads, group_size(b.static(queries.shape[1]), key_heads)
        self._b, self._mask = b, mask
        self._queries = b.widen(queries)
        self._keys = shaped(b, "key", keys, queries.shape[0], None, None, head_size)
        self._values = shaped(b, "value", values, *self._keys.shape[:3], None)
        self._op = Attention(head_size**-0.5 if scale is None else scale, max(softcap, 0.0), "masked")

    def attend(self) -> Value:
        b, mask, rows = self._b, self._mask, self._queries.shape[:3]
        result = self._op.attend(
            b,
            self._grouped(self._queries),
            self._wide(self._keys),
            self._wide(self._values),
            bias=mask.bias and self._grouped(b.broadcast(mask.bias, (*rows, self._keys.shape[2]))),
            first=mask.first and self._grouped(b.broadcast(mask.first, rows)),
            stop=mask.stop and self._grouped(b.broadcast(mask.stop, rows)),
            sink=mask.sink and self._grouped(b.broadcast(mask.sink, rows)),
        )
        return self._ungrouped(result)

    def scores(self, stage: Stage) -> Value:
        """The whole matrix of scores, which `attend` never holds, for the operators that return it."""
        b, mask = self._b, self._mask
        op = Attention(self._op.scale) if stage == "scaled" else self._op
        scores = self._ungrouped(op.scores(b, self._grouped(self._queries), self._wide(self._keys)))
        if stage in ("scaled", "capped"):
            return scores
        length = scores.shape[3]
        if mask.bias:
            scores = b.add(scores, b.broadcast(self._wide(mask.bias), scores.shape))
        if mask.first:
            scores = b.select(b.le(b.unsqueeze(mask.first, -1), b.iota(length)), scores, -math.inf)
        if mask.stop:
            scores = b.select(b.lt(b.iota(length), b.unsqueeze(mask.stop, -1)), scores, -math.inf)
        if stage == "masked":
            return scores
        if mask.sink:
            sink = b.broadcast(b.unsqueeze(self._wide(mask.sink), -1), (*scores.shape[:3], 1))
            scores = b.concat([scores, sink], 3)
        sees_nothing = b.eq(b.reduce("max", scores, [3]), -math.inf)
        return b.narrow(b.select(sees_nothing, 0, b.emit(Softmax((3,)), scores)), 3, 0, length)

    def weigh(self, weights: Value) -> Value:
        """The sums of the values under weights that are shaped like `scores`."""
        values = self._b.unsqueeze(self._wide(self._values), 2)
        return self._ungrouped(self._b.matmul(self._grouped(self._wide(weights)), values))

    def _wide(self, x: Value) -> Value:
        return self._b.cast(x, self._queries.dtype)

    def _grouped(self, x: Value) -> Value:
        return self._b.reshape(x, (x.shape[0], *self._group, *x.shape[2:]))

    def _ungrouped(self, x: Value) -> Value:
        return self._b.reshape(x, (x.shape[0], math.prod(self._group), *x.shape[3:]))
