"""Records branches and loops, whose bodies are sub-modules."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Self, TypeAlias, TypeVar

from graphkiln.errors import InputError, ModelError
from graphkiln.ir.condition import equal
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Instruction, Module, Value, parameter
from graphkiln.ir.shape_env import FeedsNeeded
from graphkiln.ir.size import MAX_AXIS_LENGTH, Size, Symbol, maximum, minimum, symbols_of
from graphkiln.ir.types import BOOL, BoxType, TensorType
from graphkiln.ops.control import If, Loop
from graphkiln.ops.leaves import Constant, Sizes, scalar_of
from graphkiln.ops.recorder import Recorder, StructureVaries
from graphkiln.ops.views import Reshape


@immutable
class Trip:
    """What one trip through a loop's body gives."""

    carried: Sequence[Value]
    emitted: Sequence[Value] = ()
    again: Value | None = None
    """A boolean scalar: whether the loop goes on. Without it, only the limit ends the loop."""


R = TypeVar("R")
Body: TypeAlias = Callable[[R, Size, Sequence[Value]], Trip]


class NestingRecorder(Recorder):
    def branch(
        self,
        condition: Value,
        chosen: Callable[[Self], Sequence[Value]],
        otherwise: Callable[[Self], Sequence[Value]],
    ) -> Sequence[Value]:
        """The results of one of two functions, as a boolean scalar says. Each may be called twice.

        A function that does not suit the shapes at hand is an error only in the runs that reach it.
        Raises `StructureVaries` if the ranks of the results differ.
        """
        records = {True: chosen, False: otherwise}
        if isinstance(condition.op, Constant):
            return records[bool(condition.op.array)](self)
        bodies = []
        for answer, record in records.items():
            body = type(self)(self.context, self)
            body.entered_if = condition, answer
            try:
                bodies.append((body, record(body)))
            except (ModelError, InputError) as error:
                if self.shape_env.guessed:
                    raise FeedsNeeded from None
                self.require(equal(self.truth(condition), int(not answer)), str(error))
                return records[not answer](self)
        (first, second), captured = self._close(bodies)
        if len(first.outputs) != len(second.outputs):
            raise ModelError(f"one branch has {len(first.outputs)} outputs, the other {len(second.outputs)}")
        symbols: list[Symbol] = []
        inner = bound_by([*first.instructions, *second.instructions])
        types = tuple(
            self._join(a.type, b.type, symbols, inner) for a, b in zip(first.outputs, second.outputs)
        )
        return self.emit_all(If(types, tuple(symbols), first, second), condition, *captured)

    def loop(
        self,
        record: Body[Self],
        initial: Sequence[Value],
        limit: Size = MAX_AXIS_LENGTH,
        enter: Value | None = None,
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        """The carried values after the last trip, and the emitted ones stacked along a new first axis.

        `record` gets a recorder, the number of the trip from 0, and the carried values. It may be called
        several times. The loop makes at most `limit` trips, and none unless `enter` is true. Raises
        `StructureVaries` if a carried value changes its rank.
        """
        if limit == 1 and enter is None:
            trip = record(self, 0, initial)
            return trip.carried, [self.emit(Reshape((1, *row.shape)), row) for row in trip.emitted]
        body, trip = self._record_trip(record, initial)
        if unchanged := {k: initial[k] for k, value in enumerate(trip.carried) if value is body.inputs[k]}:
            return self._loop_without(unchanged, record, initial, limit, enter)
        (counter, *symbols), limit = body.varying, maximum(limit, 0)
        carried = trip.carried
        conditional = any(flag is not None and scalar_of(flag) is not True for flag in (enter, trip.again))
        if conditional:
            true = self.emit(Sizes((1,), (), BOOL))
            initial, carried = [enter or true, *initial], [trip.again or true, *carried]
            body.inputs.insert(0, parameter("running", true.type))
        types = [value.type for value in body.inputs]
        for value in trip.emitted:
            element, sizes = body._stackable(value)
            types.append(element.with_shape((counter if conditional else limit, *element.shape)))
            symbols += sizes
        (module,), captured = self._close([(body, [*carried, *trip.emitted])])
        op = Loop(tuple(types), tuple(symbols), module, counter, limit, len(carried), conditional)
        results = self.emit_all(op, *initial, *captured)
        return results[conditional : len(carried)], results[len(carried) :]

    def _record_trip(self, record: Body[Self], initial: Sequence[Value]) -> tuple[Self, Trip]:
        """Record a body until the types that it takes are general enough for those that it gives."""
        symbols = [self.fresh_symbol()]
        types = tuple(value.type for value in initial)
        while True:
            body = type(self)(self.context, self)
            body.varying = tuple(symbols)
            trip = record(body, symbols[0], [body.input("carried", type_) for type_ in types])
            assumed = self.shape_env.resolve(types)
            types = tuple(self._join(t, v.type, symbols) for t, v in zip(assumed, trip.carried, strict=True))
            if types == assumed:
                return body, trip

    def _loop_without(
        self,
        unchanged: dict[int, Value],
        record: Body[Self],
        initial: Sequence[Value],
        limit: Size,
        enter: Value | None,
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        """A body can read from outside what it never changes, which keeps weights constant."""

        def without(values: Sequence[Value]) -> list[Value]:
            return [value for k, value in enumerate(values) if k not in unchanged]

        def restored(values: Sequence[Value]) -> list[Value]:
            rest = iter(values)
            return [unchanged.get(k) or next(rest) for k in range(len(initial))]

        def record_rest(body: Self, number: Size, carried: Sequence[Value]) -> Trip:
            trip = record(body, number, restored(carried))
            return replace(trip, carried=without(trip.carried))

        finals, stacks = self.loop(record_rest, without(initial), limit, enter)
        return restored(finals), stacks

    def _stackable(self, value: Value) -> tuple[TensorType, list[Symbol]]:
        """The type that an emitted value has outside this body, and the new symbols in that type."""
        if isinstance(value.type, BoxType):
            raise ModelError(f"only tensors can be stacked, but a trip gives {value.type}")
        symbols: list[Symbol] = []
        element = self._join(value.type, value.type, symbols, {*self.varying, *bound_by(self.instructions)})
        for before, now in zip(element.shape, value.shape):
            complaint = "what the loop stacks must have the same shape on every trip"
            self.require(equal(minimum(self.varying[0], 1) * (now - before), 0), complaint)
        return element, symbols

    def truth(self, condition: Value) -> Size:
        """A boolean scalar as a size, 0 or 1."""
        return condition.op.elements[0] if isinstance(condition.op, Sizes) else self.bind(condition, 0, 1)[0]

    def _join(
        self, first: TensorType, second: TensorType, symbols: list[Symbol], inner: Collection[Symbol] = ()
    ) -> TensorType:
        """A type for either of two values. A size that differs or uses `inner` is made one of `symbols`."""
        if isinstance(first, BoxType) and isinstance(second, BoxType):
            return first.joined(second)
        if isinstance(first, BoxType) or isinstance(second, BoxType):
            raise StructureVaries(f"a value is {first} or {second}, depending on the path taken")
        if first.dtype != second.dtype:
            raise ModelError(f"a value cannot be {first} on one path and {second} on another")
        if first.rank != second.rank:
            raise StructureVaries(f"a value is {first} or {second}, depending on the path taken")
        shape = []
        for size, other in zip(first.shape, second.shape):
            is_shared = size == other and symbols_of(size).isdisjoint(inner)
            if not is_shared and size not in symbols:
                symbols.append(size := self.fresh_symbol())
            shape.append(size)
        return first.with_shape(shape)

    def _close(self, bodies: Sequence[tuple[Self, Sequence[Value]]]) -> tuple[list[Module], list[Value]]:
        """Finish sub-modules, given with their outputs. Also returns the outer values that they read.

        Each module takes those values after its own inputs.
        """
        opened = [body.finish(outputs) for body, outputs in bodies]
        outer: dict[Value, None] = {}
        for module in opened:
            self.refresh(module)
            inside = {*module.inputs, *(result for i in module.instructions for result in i.results)}
            read = [*(arg for i in module.instructions for arg in i.args), *module.outputs]
            outer |= dict.fromkeys(value for value in read if value not in inside)
        captured = [value for value in outer if not isinstance(value.op, Constant | Sizes)]
        closed = []
        for module in opened:
            copy = type(self)(self.context)
            inputs = [*module.inputs, *captured]
            renamed = {value: copy.input(f"argument {n}", value.type) for n, value in enumerate(inputs)}
            renamed |= {value: copy.emit(value.op) for value in outer if value not in renamed}
            for i in module.instructions:
                made = Instruction(i.op, [renamed[a] for a in i.args], [r.type for r in i.results], i.origins)
                renamed.update(zip(i.results, copy.append(made).results))
            closed.append(copy.finish([renamed[value] for value in module.outputs]))
        return closed, captured


def bound_by(instructions: Sequence[Instruction]) -> set[Symbol]:
    return {symbol for instruction in instructions for symbol in instruction.op.binds}
