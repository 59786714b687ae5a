"""Branches and loops."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from graphkiln.errors import InputError, ModelError, UnsupportedError
from graphkiln.frontends.onnx.operators.sequences import chunks_of
from graphkiln.frontends.onnx.operators.shapes import as_scalar
from graphkiln.frontends.onnx.registry import Boxable, Ints, Node, Subgraph, operator
from graphkiln.frontends.onnx.support import UnknownOperator
from graphkiln.ir.condition import equal, less, less_equal
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Value
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.size import MAX_AXIS_LENGTH, Shape, Size, symbols_of
from graphkiln.ir.types import BOOL, FLOAT32, INT64
from graphkiln.ops import Builder, Loop, Sizes, Trip
from graphkiln.ops.nesting import bound_by
from graphkiln.ops.recorder import StructureVaries
from graphkiln.ops.rules import expect
from graphkiln.ops.sequences import Collect, Insert

MAX_UNROLLED_TRIPS = 32


def element_at(b: Builder, x: Value, position: Size) -> Value:
    """`x[position]`, which the caller knows to exist."""
    return b.reshape(b.narrow(x, 0, position, 1), x.shape[1:])


def flipped(b: Builder, x: Value) -> Value:
    """`x[::-1]`."""
    return b.narrow(x, 0, x.shape[0] - 1, x.shape[0], -1)


def _condition(b: Builder, x: Value) -> Value:
    expect(x.dtype == BOOL, f"the condition must be boolean, but is {x.type}")
    return as_scalar(b, x, "cond")


def _settle(b: Builder, condition: Value) -> bool:
    """Specialise this variant to one answer. A guess would often cost a compilation, so none is made."""
    return bool(b.known(condition))


@operator("If")
def if_(
    b: Builder, cond: Value, *, then_branch: Subgraph, else_branch: Subgraph, node: Node
) -> Sequence[Value]:
    cond = _condition(b, cond)
    is_on_shapes = isinstance(cond.op, Sizes) and b.can_decide(equal(b.truth(cond), 0))
    if not is_on_shapes:
        try:
            return b.branch(cond, partial(_side, b, then_branch), partial(_side, b, else_branch))
        except StructureVaries:
            pass  # The ranks of the results depend on data, so each answer gets a variant.
    return (then_branch if node.questions.answer(cond, guess=np.array(False)) else else_branch)(b)


def _side(outer: Builder, graph: Subgraph, b: Builder) -> Sequence[Value]:
    """`Builder.branch` puts off a `ModelError` until a run takes the branch."""
    try:
        return graph(b)
    except UnknownOperator as error:
        if b is outer:
            raise
        raise ModelError(str(error)) from None


@immutable
class _Loop:
    """An ONNX loop. Where no one body can serve all its trips, the first ones are unrolled."""

    body: Subgraph
    limit: Size
    counter_shape: Shape
    condition_shape: Shape

    def trip(self, b: Builder, number: Size, carried: Sequence[Value]) -> Trip:
        counter = b.reshape(b.scalar(number, INT64), self.counter_shape)
        condition = b.reshape(b.constant(True), self.condition_shape)
        again, *results = self.body(b, counter, condition, *carried)
        return Trip(results[: len(carried)], results[len(carried) :], _condition(b, again))

    def run(self, b: Builder, start: int, enter: Value, carried: Sequence[Value]) -> list[Value]:
        """The results of the trips from `start` on."""
        try:
            finals, stacks = self._loop(b, start, enter, carried, {})
        except (ModelError, InputError, StructureVaries):
            return self._unroll(b, start, enter, carried)
        made = [k for k, final in enumerate(finals) if final is not carried[k]]
        if lists := {k: carried[k] for k in made if _is_list_of_equals(finals[k])}:
            finals, stacks = self._loop(b, start, enter, carried, lists)
        specs = self.body.outputs[1 + len(carried) :]
        return [*finals, *(_as_declared_if_empty(b, stack, spec) for stack, spec in zip(stacks, specs))]

    def _loop(
        self, b: Builder, start: int, enter: Value, initial: Sequence[Value], lists: dict[int, Value]
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        """Each trip gets the empty `lists`. What it appends is stacked, which needs no host step."""

        def record(b: Builder, number: Size, carried: Sequence[Value]) -> Trip:
            trip = self.trip(b, start + number, [lists.get(k, x) for k, x in enumerate(carried)])
            kept = [carried[k] if k in lists else x for k, x in enumerate(trip.carried)]
            return Trip(kept, [*(trip.carried[k].args[0] for k in lists), *trip.emitted], trip.again)

        finals, stacks = b.loop(record, initial, self.limit - start, enter)
        filled = {k: chunks_of(b, stack, 0, None) for k, stack in zip(lists, stacks)}
        return [filled.get(k, x) for k, x in enumerate(finals)], stacks[len(lists) :]

    def _unroll(self, b: Builder, start: int, enter: Value, carried: Sequence[Value]) -> list[Value]:
        """Take one trip by itself. It may never be made, or may leave values that suit a loop."""
        if not _settle(b, b.map("and", enter, b.scalar(less(start, self.limit).as_size(), BOOL))):
            return [*carried, *(_no_rows(b, spec) for spec in self.body.outputs[1 + len(carried) :])]
        if start == MAX_UNROLLED_TRIPS:
            raise UnsupportedError(f"a rank or an axis within the loop still changes after {start} trips")
        first = self.trip(b, start, carried)
        results = self.run(b, start + 1, first.again or b.constant(True), first.carried)
        for position, row in enumerate(first.emitted, len(carried)):
            rest = results[position]
            if _settle(b, b.scalar(equal(rest.shape[0], 0).as_size(), BOOL)):
                rest = b.full((0, *row.shape), 0, row.dtype)
            results[position] = b.concat([b.unsqueeze(row, 0), rest], 0)
        return results


def _is_list_of_equals(final: Value) -> bool:
    """Whether a carried value starts as an empty sequence, to which each trip appends the same shape."""
    loop, k = final.op, final.instruction.results.index(final)
    assert isinstance(loop, Loop)
    before, uses = loop.body.inputs[k], loop.body.uses()
    match final.args[k], loop.body.outputs[k]:
        case Value(Collect(), []), Value(Insert(), [sequence, item]) as after if sequence is before:
            changing = {*loop.binds, *bound_by(loop.body.instructions)}
            return uses[before] == uses[after] == 1 and changing.isdisjoint(symbols_of(*item.shape))
    return False


def _declared(spec: TensorSpec) -> list[int]:
    return [size if isinstance(size, int) else 0 for size in spec.shape or ()]


def _no_rows(b: Builder, spec: TensorSpec) -> Value:
    return b.full((0, *_declared(spec)), 0, spec.dtype or FLOAT32)


def _as_declared_if_empty(b: Builder, stack: Value, spec: TensorSpec) -> Value:
    """Without a trip, the sizes that only the body computes are those that the file declares."""
    trips, *sizes = stack.shape
    if len(sizes) != len(declared := _declared(spec)):
        return stack
    for axis, size in enumerate(sizes):
        if any(symbol in stack.op.binds for symbol in symbols_of(size)) and declared[axis]:
            sizes[axis] = b.named(size + less_equal(trips, 0).as_size() * declared[axis])
    return b.reshape(stack, (trips, *sizes))


def _shape_of_one(spec: TensorSpec, undeclared_rank: int) -> Shape:
    """A body may take its counter and its condition as scalars or as tensors of one element."""
    return (1,) * (undeclared_rank if spec.shape is None else len(spec.shape))


@operator("Loop")
def loop(
    b: Builder, trip_count: Value | None, cond: Value | None, *initial: Boxable, body: Subgraph
) -> Sequence[Value]:
    """The body's condition counts even without `cond`, since that is how ONNX Script writes a `break`."""
    expect(len(body.inputs) >= 2, "the body must take a counter and a condition")
    expect(len(body.outputs) > len(initial), "the body must give a condition, and each carried value")
    limit = MAX_AXIS_LENGTH if trip_count is None else b.sizes(as_scalar(b, trip_count, "M"))[0]
    enter = b.constant(True) if cond is None else _condition(b, cond)
    counter_shape = _shape_of_one(body.inputs[0], 0)
    condition_shape = _shape_of_one(body.inputs[1], 0 if cond is None else cond.rank)
    return _Loop(body, limit, counter_shape, condition_shape).run(b, 0, enter, initial)


def _scan(
    b: Builder, body: Subgraph, states: Sequence[Value], inputs: Sequence[Value]
) -> tuple[Sequence[Value], Sequence[Value]]:
    """Scan along the first axis of each input."""
    expect(len(body.outputs) >= len(states), "the body must give each state")
    length = inputs[0].shape[0]
    for x in inputs:
        b.require(equal(x.shape[0], length), "the scanned inputs must be equally long")

    def trip(b: Builder, position: Size, states: Sequence[Value]) -> Trip:
        results = body(b, *states, *(element_at(b, x, position) for x in inputs))
        return Trip(results[: len(states)], results[len(states) :])

    return b.loop(trip, states, length)


def _split_inputs(values: Sequence[Value], scanned: int) -> tuple[Sequence[Value], Sequence[Value]]:
    expect(0 < scanned <= len(values), f"{scanned} of {len(values)} inputs cannot be scanned")
    return values[:-scanned], values[-scanned:]


def _flags(given: Ints | None, count: int, name: str) -> Ints:
    expect(given is None or len(given) == count, f"{name!r} must have {count} values")
    return given or (0,) * count


@operator("Scan", since=9)
def scan(
    b: Builder,
    *values: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
) -> Sequence[Value]:
    states, given = _split_inputs(values, num_scan_inputs)
    axes = _flags(scan_input_axes, len(given), "scan_input_axes")
    backwards = _flags(scan_input_directions, len(given), "scan_input_directions")
    inputs = [b.move_axis(x, b.axis(axis, x.rank), 0) for x, axis in zip(given, axes)]
    inputs = [flipped(b, x) if back else x for x, back in zip(inputs, backwards)]
    finals, stacks = _scan(b, body, states, inputs)
    axes = _flags(scan_output_axes, len(stacks), "scan_output_axes")
    backwards = _flags(scan_output_directions, len(stacks), "scan_output_directions")
    stacks = [flipped(b, x) if back else x for x, back in zip(stacks, backwards)]
    return [*finals, *(b.move_axis(x, 0, b.axis(axis, x.rank)) for x, axis in zip(stacks, axes))]


@operator("Scan", since=8)
def batched_scan(
    b: Builder,
    sequence_lens: Value | None,
    *values: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Ints | None = None,
) -> Sequence[Value]:
    """Every input has a batch axis first. Beyond the length of a sequence, its outputs are zero."""
    states, inputs = _split_inputs(values, num_scan_inputs)
    backwards = _flags(directions, len(inputs), "directions")
    expect(all(x.rank >= 1 for x in states) and all(x.rank >= 2 for x in inputs), "a batch axis is missing")
    batch, longest = inputs[0].shape[:2]
    states = [b.conform(x, (batch, *x.shape[1:])) for x in states]
    inputs = [b.conform(x, (batch, longest, *x.shape[2:])) for x in inputs]
    lengths = b.conform(sequence_lens, [batch]) if sequence_lens else b.full([batch], longest, INT64)

    def trip(b: Builder, row: Size, _: Sequence[Value]) -> Trip:
        length = b.sizes(element_at(b, lengths, row), 0, MAX_AXIS_LENGTH)[0] if sequence_lens else longest
        b.require(less_equal(length, longest), "a sequence cannot be longer than the inputs")
        rows = [b.narrow(element_at(b, x, row), 0, 0, length) for x in inputs]
        rows = [flipped(b, x) if back else x for x, back in zip(rows, backwards)]
        finals, stacks = _scan(b, body, [element_at(b, x, row) for x in states], rows)
        return Trip((), [*finals, *(b.pad(x, [0] * x.rank, (longest, *x.shape[1:])) for x in stacks)])

    return b.loop(trip, (), batch)[1]
