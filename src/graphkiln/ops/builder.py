"""The vocabulary in which operators, decompositions and rewrites are written.

Primitives never broadcast or promote by themselves. These methods add the reshapes, broadcasts and casts,
skip those that would change nothing, and state what the shapes must satisfy.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from graphkiln.errors import ModelError
from graphkiln.ir.condition import Condition, equal, less_equal
from graphkiln.ir.module import Value
from graphkiln.ir.shape_env import SizeConflict
from graphkiln.ir.size import MAX_WEIGHT, Expr, Shape, Size, maximum, minimum, product, weight_of
from graphkiln.ir.types import FLOAT32, INT32, INT64, STRING, DType, is_float, is_integer, show
from graphkiln.ops.control import Check
from graphkiln.ops.elementwise import Bitcast, Cast, Map
from graphkiln.ops.indexing import Gather, Scatter
from graphkiln.ops.leaves import Constant, Iota, Sizes
from graphkiln.ops.matmul import MatMul
from graphkiln.ops.nesting import NestingRecorder
from graphkiln.ops.reductions import Combiner, Reduce
from graphkiln.ops.rules import expect_possible
from graphkiln.ops.views import Broadcast, Concat, Pad, Reshape, Slice, Transpose, replaced

Operand: TypeAlias = Value | Expr | float
"""A number or a size takes the element type of the tensors beside it."""


class Builder(NestingRecorder):
    # ------------------------------------------------------------ leaves

    def constant(self, contents: npt.ArrayLike, dtype: DType | None = None) -> Value:
        try:
            with np.errstate(over="ignore"):
                array = np.asarray(contents, dtype)
        except (OverflowError, ValueError):  # For an integer type, those of infinity and of NaN.
            raise ModelError(f"{contents!r} does not fit in {dtype}") from None
        return self.emit(Constant(array))

    def scalar(self, operand: Operand, dtype: DType) -> Value:
        if isinstance(operand, Expr):
            operand = self.emit(Sizes((operand,), (), INT64))
        return self.cast(operand, dtype) if isinstance(operand, Value) else self.constant(operand, dtype)

    def full(self, shape: Sequence[Size], fill: Operand, dtype: DType) -> Value:
        return self.broadcast(self.scalar(fill, dtype), shape)

    def size_vector(self, sizes: Sequence[Size]) -> Value:
        return self.emit(Sizes(tuple(sizes), (len(sizes),), INT64))

    def iota(self, length: Size, axis: int = 0, rank: int = 1) -> Value:
        """0, 1, 2 and so on along one axis of a tensor whose other axes have length 1."""
        return self.reshape(self.emit(Iota(length)), replaced([1] * rank, axis, length))

    # ------------------------------------------------------------ axes and sizes

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            raise ModelError(f"the axis {axis} is out of range for a tensor of rank {rank}")
        return axis % rank

    def axes(self, axes: Iterable[int], rank: int) -> tuple[int, ...]:
        expect_possible((1,) * rank)
        found = tuple(self.axis(axis, rank) for axis in axes)
        if len(set(found)) < len(found):
            raise ModelError(f"the axes {show(found)} name one axis twice")
        return found

    def conform(self, x: Value, shape: Sequence[Size], complaint: str | None = None) -> Value:
        """Require that `x` has this shape, and return it with the shape spelt the same way."""
        complaint = complaint or f"expected the shape {show(shape)}, but got {x.type}"
        if x.rank != len(shape):
            raise ModelError(complaint)
        for actual, wanted in zip(x.shape, shape):
            self.require(equal(actual, wanted), complaint)
        return self.slice(x, [0] * x.rank, shape)

    def broadcast_shape(self, *shapes: Sequence[Size]) -> Shape:
        """The shape to which all of `shapes` broadcast, by NumPy's rule."""
        rank = max(map(len, shapes))
        result: list[Size] = [1] * rank
        for shape in shapes:
            for axis, size in enumerate(shape, rank - len(shape)):
                result[axis] = self._broadcast_size(result[axis], size, shapes)
        return self.shape_env.resolve(tuple(result))

    def _broadcast_size(self, first: Size, second: Size, shapes: Sequence[Sequence[Size]]) -> Size:
        if first == second or 1 in (first, second):
            return second if first == 1 else first
        for short, other in ((first, second), (second, first)):
            # `x[-1:]` has length 1 unless `x` is empty, which is likelier than that both sides are so short.
            if (
                less_equal(short, 1).known
                and self.can_decide(is_one := equal(short, 1))
                and self.decide(is_one)
            ):
                return other
        complaint = f"the shapes {' and '.join(map(show, shapes))} cannot be broadcast together"
        options = equal(first, second), equal(first, 1), equal(second, 1)
        if self._settles_broadcast(*options):
            chosen = self._choose_broadcast(*options)
            if chosen is None:
                example = self.shape_env.example
                raise SizeConflict(options[0].explain(complaint, example.value_of) if example else complaint)
            return second if chosen == 1 or (chosen == 0 and isinstance(second, int)) else first
        self._require_broadcast(options, complaint)
        if isinstance(first, int) or isinstance(second, int):
            return first if isinstance(first, int) else second
        return self.named(maximum(first, second) * minimum(minimum(first, second), 1))

    def _settles_broadcast(self, *options: Condition) -> bool:
        """Whether this variant is to be specialised to one way of broadcasting."""
        if self.shape_env.broadcasts_at_run_time:
            return self.can_decide(*options) and any(self.shape_env.resolve(each).known for each in options)
        return self.can_decide(*options)

    def _choose_broadcast(self, *options: Condition) -> int | None:
        """The first option is that nothing broadcasts. Each of the others is that one size is 1."""
        if chosen := self.choose(*options):
            self.shape_env.broadcast_sizes.add(options[chosen].left)
        return chosen

    def _require_broadcast(self, options: Sequence[Condition], complaint: str) -> None:
        if self.shape_env.broadcasts_at_run_time:  # As a guard, it would settle which option holds.
            self.emit_all(Check(any_of(*options), complaint))
        else:
            self.require(any_of(*options), complaint)

    def named(self, size: Size) -> Size:
        """A size that must not be negative, as one symbol if it is a long expression over data symbols."""
        if isinstance(size, int) or self.can_decide(equal(size, 0)) or len(str(size)) < 12:
            self.require(less_equal(0, size), f"a size would be negative: {size}")
            return maximum(self.shape_env.resolve(size), 0)
        return self.bind(self.size_vector([size]), 0)[0]

    def lightened(self, x: Value) -> Value:
        """`x` with a symbol in place of each size that has grown too heavy."""
        if all(weight_of(size) <= MAX_WEIGHT for size in x.shape):
            return x
        shape = [self.bind(self.size_vector([n]), 0)[0] if weight_of(n) > MAX_WEIGHT else n for n in x.shape]
        return self.slice(x, [0] * x.rank, shape)

    def require_all(self, truths: Value, complaint: str) -> None:
        """Make sure that a boolean tensor is true throughout. If it depends on data, that ends a stage."""
        (holds,) = self.sizes(self.cast(self.reduce("min", truths, range(truths.rank)), INT64), 0, 1)
        self.require(equal(holds, 1), complaint)

    # ------------------------------------------------------------ views

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        """The caller knows, or has required, that the element counts are equal."""
        shape = self.shape_env.resolve(tuple(shape))
        if isinstance(x.op, Reshape):
            x = x.args[0]
        return x if x.shape == shape else self.emit(Reshape(shape), x)

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        rank = x.rank + len(axes)
        new, sizes = self.axes(axes, rank), iter(x.shape)
        return self.reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)])

    def squeeze(self, x: Value, *axes: int) -> Value:
        gone = self.axes(axes, x.rank)
        for axis in gone:
            self.require(equal(x.shape[axis], 1), f"the axis {axis} of {x.type} does not have length 1")
        return self.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])

    def transpose(self, x: Value, perm: Sequence[int]) -> Value:
        Transpose(tuple(perm)).infer(x.type)
        if isinstance(x.op, Transpose):
            inner = x.op.perm
            x, perm = x.args[0], [inner[axis] for axis in perm]
        return x if list(perm) == sorted(perm) else self.emit(Transpose(tuple(perm)), x)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        perm = list(range(x.rank))
        perm.insert(destination % x.rank, perm.pop(source))
        return self.transpose(x, perm)

    def broadcast(self, x: Value, shape: Sequence[Size]) -> Value:
        """Broadcast `x` to exactly this shape."""
        if x.shape == tuple(shape):
            return x
        complaint = f"{x.type} cannot be broadcast to {show(shape)}"
        if x.rank > len(shape):
            raise ModelError(complaint)
        x = self.reshape(x, [1] * (len(shape) - x.rank) + list(x.shape))
        steps: list[Size] = []
        for old, new in zip(x.shape, shape):
            options = equal(old, new), equal(old, 1)
            if old in (new, 1):
                steps.append(1)
            elif not self._settles_broadcast(*options):
                self._require_broadcast(options, complaint)
                steps.append(minimum(maximum(old - 1, 0), 1))
            elif (chosen := self._choose_broadcast(*options)) is not None:
                steps.append(1 - chosen)
            else:
                raise SizeConflict(complaint)
        shape = self.shape_env.resolve(tuple(shape))
        kept = [1 if old == 1 else new for old, new in zip(x.shape, shape)]
        x = self.slice(x, [0] * x.rank, kept, [1 if size == 1 else step for size, step in zip(kept, steps)])
        if isinstance(x.op, Broadcast):
            x = x.args[0]
        return x if x.shape == shape else self.emit(Broadcast(shape), x)

    def slice(
        self, x: Value, starts: Sequence[Size], shape: Sequence[Size], steps: Sequence[Size] | None = None
    ) -> Value:
        """The caller knows, or has required, that every selected element exists."""
        op = self.shape_env.resolve(Slice(tuple(starts), tuple(steps or [1] * x.rank), tuple(shape)))
        whole = op.shape == x.shape and set(op.starts) <= {0} and set(op.steps) <= {1}
        return x if whole else self.emit(op, x)

    def narrow(self, x: Value, axis: int, start: Size, length: Size, step: Size = 1) -> Value:
        """Slice one axis."""
        starts, steps = replaced([0] * x.rank, axis, start), replaced([1] * x.rank, axis, step)
        return self.slice(x, starts, replaced(x.shape, axis, length), steps)

    def repeat(self, x: Value, axis: int, times: Size) -> Value:
        """`np.repeat`: each element along one axis appears several times in a row."""
        axis = self.axis(axis, x.rank)
        copies = self.broadcast(self.unsqueeze(x, axis + 1), replaced(x.shape, axis, x.shape[axis], times))
        return self.reshape(copies, replaced(x.shape, axis, x.shape[axis] * times))

    def pad(self, x: Value, before: Sequence[Size], shape: Sequence[Size], fill: Operand = 0) -> Value:
        """Place `x` at `before` within a tensor of this shape. What falls outside is cut off."""
        op = self.shape_env.resolve(Pad(tuple(before), tuple(shape)))
        if op.shape == x.shape and set(op.before) <= {0}:
            return x
        return self.emit(op, x, self.scalar(fill, x.dtype))

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        axis = self.axis(axis, parts[0].rank)
        complaint = f"{', '.join(str(part.type) for part in parts[:8])} cannot be joined along axis {axis}"
        if any(part.rank != parts[0].rank for part in parts):
            raise ModelError(complaint)
        parts = [self.conform(p, replaced(parts[0].shape, axis, p.shape[axis]), complaint) for p in parts]
        parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
        return parts[0] if len(parts) == 1 else self.emit(Concat(axis), *parts)

    # ------------------------------------------------------------ indexing

    def index(self, indices: Value) -> Value:
        if not is_integer(indices.dtype):
            raise ModelError(f"indices must be integers, but are {indices.type}")
        return self.cast(indices, INT64)

    def take(self, data: Value, indices: Value, axis: int) -> Value:
        """`np.take`: the axes of `indices` take the place of one axis of `data`."""
        shape = replaced(data.shape, axis, *indices.shape)
        spread = self.reshape(self.index(indices), replaced([1] * data.rank, axis, *indices.shape))
        axes = (*range(axis), None, *range(axis + indices.rank, len(shape)))
        return self.emit(Gather(axes), data, self.broadcast(spread, shape))

    def take_along_last(self, data: Value, indices: Value) -> Value:
        """`np.take_along_axis` on the last axis: each row of `indices` picks from its own row of `data`."""
        return self.emit(Gather((*range(data.rank - 1), None)), data, indices)

    def inverse_permutation(self, order: Value) -> Value:
        """Where each position is to be found in `order`."""
        return self.emit(Scatter((None,)), self.full(order.shape, 0, INT64), self.iota(order.shape[0]), order)

    # ------------------------------------------------------------ arithmetic

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.emit(Cast(dtype), x)

    def bitcast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.emit(Bitcast(dtype), x)

    def widen(self, x: Value) -> Value:
        """`x` in a type of at least 32 bits, in which sums can be accumulated."""
        if x.dtype.itemsize >= 4 or not (is_float(x.dtype) or is_integer(x.dtype)):
            return x
        return self.cast(x, FLOAT32 if is_float(x.dtype) else INT32)

    def map(self, function: str, *operands: Operand) -> Value:
        """Apply one of `elementwise.FUNCTIONS` to operands that broadcast together."""
        typed = operands[1:] if function == "select" else operands
        dtype = next((operand.dtype for operand in typed if isinstance(operand, Value)), INT64)
        if dtype == STRING and not all(isinstance(operand, Value) for operand in operands):
            raise ModelError(f"'{function}' is not defined for strings")
        values = [x if isinstance(x, Value) else self.scalar(x, dtype) for x in operands]
        shape = self.broadcast_shape(*(value.shape for value in values))
        return self.emit(Map(function), *[self.broadcast(value, shape) for value in values])

    def add(self, x: Operand, y: Operand) -> Value:
        return self.map("add", x, y)

    def sub(self, x: Operand, y: Operand) -> Value:
        return self.map("sub", x, y)

    def mul(self, x: Operand, y: Operand) -> Value:
        return self.map("mul", x, y)

    def div(self, x: Operand, y: Operand) -> Value:
        return self.map("div", x, y)

    def min(self, x: Operand, y: Operand) -> Value:
        return self.map("min", x, y)

    def max(self, x: Operand, y: Operand) -> Value:
        return self.map("max", x, y)

    def clamp(self, x: Value, low: Operand, high: Operand) -> Value:
        return self.min(self.max(x, low), high)

    def eq(self, x: Operand, y: Operand) -> Value:
        return self.map("eq", x, y)

    def lt(self, x: Operand, y: Operand) -> Value:
        return self.map("lt", x, y)

    def le(self, x: Operand, y: Operand) -> Value:
        return self.map("le", x, y)

    def select(self, condition: Value, chosen: Operand, otherwise: Operand) -> Value:
        return self.map("select", condition, chosen, otherwise)

    def reduce(self, combine: Combiner, x: Value, axes: Iterable[int]) -> Value:
        """The reduced axes stay, with length 1."""
        folded = tuple(axis for axis in sorted(self.axes(axes, x.rank)) if x.shape[axis] != 1)
        if not folded:
            return x
        # The extremes of no integers are those of their own type, which a wider one would lose.
        wide = x if combine in ("min", "max") and is_integer(x.dtype) else self.widen(x)
        return self.cast(self.emit(Reduce(combine, folded), wide), x.dtype)

    def any_true(self, flags: Value) -> Value:
        return self.reshape(self.reduce("max", flags, range(flags.rank)), ())

    def mean(self, x: Value, axes: Sequence[int]) -> Value:
        summed = self.reduce("add", self.widen(x), axes)
        return self.cast(self.div(summed, product(x.shape[axis] for axis in axes)), x.dtype)

    def matmul(self, left: Value, right: Value) -> Value:
        """Multiply stacks of matrices whose batch axes broadcast. Narrow types give a widened result."""
        complaint = f"{left.type} cannot be multiplied by {right.type}"
        right = self.conform(right, replaced(right.shape, -2, left.shape[-1]), complaint)
        batch = self.broadcast_shape(left.shape[:-2], right.shape[:-2])
        left, right = (self.broadcast(self.widen(x), batch + x.shape[-2:]) for x in (left, right))
        return self.emit(MatMul(), left, right)


def any_of(*conditions: Condition) -> Condition:
    """The condition that at least one of several holds."""
    return equal(product(1 - condition.as_size() for condition in conditions), 0)
