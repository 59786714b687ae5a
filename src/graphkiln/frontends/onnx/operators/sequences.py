"""Sequences and optionals.

Each operator first looks at where its sequence came from. One that was built from known tensors, or cut
from one tensor, is never made at run time: its items are used directly, and no host step is left.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.operators.shapes import as_scalar, lengths_from
from graphkiln.frontends.onnx.registry import Boxable, Subgraph, operator
from graphkiln.ir.condition import equal, less, less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.shape_env import SizeConflict
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.size import Size, Symbol, clamp, maximum, product, symbols_of, total
from graphkiln.ir.types import FLOAT32, INT64, BoxType, DType, PartialShape, TensorType, show
from graphkiln.ops import Builder, Cumulative, Trip, constant_of, scalar_of
from graphkiln.ops.rules import expect
from graphkiln.ops.sequences import (
    Chunks,
    Collect,
    Erase,
    Insert,
    IsPresent,
    ItemAt,
    Join,
    Length,
    NoValue,
    Present,
    Ranks,
    position_complaint,
)


def _sequence_type(x: Value) -> BoxType:
    if not isinstance(x.type, BoxType) or x.type.containers[-1] != "sequence":
        raise ModelError(f"the input must be a sequence of tensors, but is {x.type}")
    return x.type


def _known_items(sequence: Value) -> list[Value] | None:
    _sequence_type(sequence)
    return list(sequence.args) if isinstance(sequence.op, Collect) else None


def _collect(b: Builder, items: Sequence[Value], dtype: DType) -> Value:
    return b.emit(Collect(BoxType(element=dtype).holding(*(item.type for item in items))), *items)


def chunks_of(b: Builder, x: Value, axis: int, length: Size | None) -> Value:
    partial_shape = [
        *x.shape[:axis],
        *([] if length is None else [1 if length == 1 else None]),
        *x.shape[axis + 1 :],
    ]
    return b.emit(Chunks(BoxType(element=x.dtype).admitting(partial_shape), axis, length), x)


def _scalar_position(b: Builder, position: Value) -> Value:
    return b.index(as_scalar(b, position, "position"))


def _known_position(position: Value, length: int, beyond: int = 0) -> int | None:
    """A constant position as a count from the front. It may lie `beyond` the last item."""
    if (constant := constant_of(position)) is None:
        return None
    if not -length <= (at := int(constant)) < length + beyond:
        raise SizeConflict(position_complaint(at, length))
    return at + length if at < 0 else at


def _unboxed(b: Builder, dtype: DType, partial_shape: PartialShape) -> tuple[TensorType, tuple[Symbol, ...]]:
    """A type with a fresh symbol for each unknown size, and those symbols."""
    symbols = {axis: b.fresh_symbol() for axis, size in enumerate(partial_shape) if size is None}
    shape = tuple(symbols[axis] if size is None else size for axis, size in enumerate(partial_shape))
    return TensorType(dtype, shape), tuple(symbols.values())


def _partial_shape_at(b: Builder, boxed: Value, position: Value) -> PartialShape:
    """What is known of one tensor in a box. Where the ranks in it differ, each rank gets a variant."""
    assert isinstance(boxed.type, BoxType)
    if not (partial_shapes := boxed.type.partial_shapes):
        raise SizeConflict(f"the {boxed.type.containers[0]} is empty")
    if len(partial_shapes) == 1:
        return partial_shapes[0]
    rank = np.argmax(b.known(b.emit(Ranks(), boxed, position)))
    return next(partial_shape for partial_shape in partial_shapes if len(partial_shape) == rank)


# ---------------------------------------------------------------- making sequences


@operator("SequenceEmpty")
def sequence_empty(b: Builder, *, dtype: DType = FLOAT32) -> Value:
    return _collect(b, [], dtype)


@operator("SequenceConstruct")
def sequence_construct(b: Builder, *inputs: Value) -> Value:
    expect(bool(inputs), "there must be at least one input")
    return _collect(b, inputs, inputs[0].dtype)


MAX_SUMMED = 16
"""A kernel adds up any more lengths than this that come from data, lest each part depend on them all."""


@operator("SplitToSequence")
def split_to_sequence(
    b: Builder, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: bool = True
) -> Value:
    axis = b.axis(axis, x.rank)
    # The specification has `keepdims` ignored beside a `split`, but PyTorch writes `unbind` with both.
    if split is None or (split.rank == 0 and scalar_of(split) == 1):
        return chunks_of(b, x, axis, 1 if keepdims else None)
    expect(split.rank <= 1, f"'split' must be a scalar or a vector, but is {split.type}")
    lengths = lengths_from(b, split)
    if split.rank == 0:
        b.require(less_equal(1, lengths[0]), "'split' must be positive")
        return chunks_of(b, x, axis, maximum(lengths[0], 1))
    complaint = f"the axis {axis} of {x.type} cannot be split into parts of lengths {show(lengths)}"
    b.require(equal(total(lengths), x.shape[axis]), complaint)
    if len(symbols_of(*lengths)) <= MAX_SUMMED:
        ends = tuple(itertools.accumulate(lengths))
    else:
        ends = lengths_from(b, b.emit(Cumulative("add", 0), b.cast(split, INT64)))
    parts = [b.narrow(x, axis, end - length, length) for end, length in zip(ends, lengths)]
    return _collect(b, parts, x.dtype)


@operator("SequenceInsert")
def sequence_insert(b: Builder, sequence: Boxable, tensor: Value, position: Value | None = None) -> Value:
    given = [] if position is None else [_scalar_position(b, position)]
    if (items := _known_items(sequence)) is not None:
        at = _known_position(given[0], len(items), beyond=1) if given else len(items)
        if at is not None:
            return _collect(b, [*items[:at], tensor, *items[at:]], tensor.dtype)
    return b.emit(Insert(_sequence_type(sequence).holding(tensor.type)), sequence, tensor, *given)


@operator("SequenceErase")
def sequence_erase(b: Builder, sequence: Boxable, position: Value | None = None) -> Value:
    position = b.constant(-1, INT64) if position is None else _scalar_position(b, position)
    items = _known_items(sequence)
    if items is not None and (at := _known_position(position, len(items))) is not None:
        return _collect(b, items[:at] + items[at + 1 :], items[at].dtype)
    return b.emit(Erase(sequence.type), sequence, position)


@operator("SequenceMap")
def sequence_map(b: Builder, first: Boxable, *others: Boxable, body: Subgraph) -> Sequence[Value]:
    def length_of(sequence: Value) -> Size:
        return b.sizes(sequence_length(b, sequence), 0)[0]

    def trip(b: Builder, number: Size, results: Sequence[Value]) -> Trip:
        at = b.scalar(number, INT64)
        items = [sequence_at(b, x, at) if isinstance(x.type, BoxType) else x for x in (first, *others)]
        outputs = body(b, *items)
        expect(not any(isinstance(x.type, BoxType) for x in outputs), "the body must give tensors")
        return Trip([sequence_insert(b, result, x) for result, x in zip(results, outputs)])

    for other in others:
        if isinstance(other.type, BoxType):
            b.require(equal(length_of(other), length_of(first)), "the sequences must be equally long")
    results: Sequence[Value] = [_collect(b, [], spec.dtype or FLOAT32) for spec in body.outputs]
    if (items := _known_items(first)) is None and _sequence_type(first).partial_shapes:
        return b.loop(trip, results, length_of(first))[0]
    for number in range(len(items or ())):
        results = trip(b, number, results).carried
    return results


# ---------------------------------------------------------------- reading sequences


@operator("SequenceLength")
def sequence_length(b: Builder, sequence: Boxable) -> Value:
    if (items := _known_items(sequence)) is not None:
        return b.constant(len(items), INT64)
    if isinstance(sequence.op, Chunks):
        return b.scalar(sequence.op.count(sequence.args[0].type), INT64)
    return b.emit(Length(), sequence)


@operator("SequenceAt")
def sequence_at(b: Builder, sequence: Boxable, position: Value) -> Value:
    position = _scalar_position(b, position)
    if (items := _known_items(sequence)) is not None:
        if (at := _known_position(position, len(items))) is not None:
            return items[at]
    elif isinstance(sequence.op, Chunks):
        return _chunk_at(b, sequence.op, sequence.args[0], b.sizes(position)[0])
    partial_shape = _partial_shape_at(b, sequence, position)
    return b.emit(ItemAt(*_unboxed(b, _sequence_type(sequence).element, partial_shape)), sequence, position)


def _chunk_at(b: Builder, chunks: Chunks, x: Value, position: Size) -> Value:
    axis, length, count = chunks.axis, chunks.length or 1, chunks.count(x.type)
    for within in (less_equal(-count, position), less(position, count)):
        b.require(within, position_complaint(position, count))
    start = (position + less(position, 0).as_size() * count) * length
    is_whole = x.shape[axis] % length == 0
    chunk = b.narrow(x, axis, start, length if is_whole else b.named(clamp(x.shape[axis] - start, 0, length)))
    return b.squeeze(chunk, axis) if chunks.length is None else chunk


@operator("ConcatFromSequence")
def concat_from_sequence(b: Builder, sequence: Boxable, *, axis: int, new_axis: bool = False) -> Value:
    if items := _known_items(sequence):
        return b.concat([b.unsqueeze(x, axis) if new_axis else x for x in items], axis)
    partial_shape = _partial_shape_at(b, sequence, b.constant(0, INT64))
    axis = b.axis(axis, len(partial_shape) + new_axis)
    if isinstance(chunks := sequence.op, Chunks) and chunks.length is None:
        (x,) = sequence.args
        b.require(less(0, x.shape[chunks.axis]), "an empty sequence cannot be joined")
        x = b.move_axis(x, chunks.axis, axis)
        merged = (*x.shape[:axis], product(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])
        return x if new_axis else b.reshape(x, merged)
    joined = (*partial_shape[:axis], None, *partial_shape[axis + (not new_axis) :])
    return b.emit(Join(*_unboxed(b, _sequence_type(sequence).element, joined), axis, new_axis), sequence)


# ---------------------------------------------------------------- optionals


@operator("Optional")
def optional(b: Builder, x: Boxable | None = None, *, type: TensorSpec | None = None) -> Value:
    """A sequence's box serves as an optional one."""
    if x is not None:
        is_boxed = isinstance(x.type, BoxType)
        return x if is_boxed else b.emit(Collect(BoxType(containers=("optional",)).holding(x.type)), x)
    if type is None or type.dtype is None:
        raise ModelError("there must be an input, or else a 'type'")
    return b.emit(NoValue(BoxType(containers=("optional", *type.containers), element=type.dtype)))


@operator("OptionalHasElement")
def optional_has_element(b: Builder, x: Boxable | None = None) -> Value:
    if x is None or isinstance(x.op, NoValue):
        return b.constant(False)
    if isinstance(x.type, BoxType) and x.type.containers[0] == "optional" and not isinstance(x.op, Collect):
        return b.emit(IsPresent(), x)
    return b.constant(True)


@operator("OptionalGetElement")
def optional_get_element(b: Builder, x: Boxable) -> Value:
    if not isinstance(x.type, BoxType) or x.type.containers[0] != "optional":
        return x
    if x.type.containers[-1] == "sequence":
        return b.emit(Present(replace(x.type, containers=("sequence",))), x)
    if isinstance(x.op, Collect):
        return x.args[0]
    first = b.constant(0, INT64)
    return b.emit(ItemAt(*_unboxed(b, x.type.element, _partial_shape_at(b, x, first))), x, first)
