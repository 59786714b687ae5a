"""Evaluation at compile time: of constants, and of small tensors of symbolic sizes."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.condition import equal, less, less_equal
from graphkiln.ir.module import Op, Value, symbols_in
from graphkiln.ir.size import (
    MAX_WEIGHT,
    Expr,
    Size,
    floor_div,
    maximum,
    minimum,
    never_negative,
    product,
    terms_of,
    total,
    weight_of,
)
from graphkiln.ir.types import BOOL, INT32, INT64, Array, BoxType, TensorType
from graphkiln.ops.elementwise import Bitcast, Cast, Map
from graphkiln.ops.indexing import Gather
from graphkiln.ops.interpreter import apply
from graphkiln.ops.leaves import SMALL, Constant, Sizes
from graphkiln.ops.reductions import Reduce
from graphkiln.ops.rules import compact, integers
from graphkiln.ops.views import Broadcast, Concat, Pad, Reshape, View
from graphkiln.system.memory import require_memory

GROWTH = 1 << 18
"""Folding may add this many elements to what the operands hold. Beyond that, kernels do the work."""
REPEATS = 1 << 22
"""A constant may repeat its elements, at no cost in memory. But whatever reads all of it pays for them."""


def fold(op: Op, args: Sequence[Value], types: Sequence[TensorType]) -> list[Op] | None:
    """A leaf for each result of `op`, if they can be known now.

    A broadcast beyond `REPEATS` stays an instruction, but weights that are scaled by it still fold.
    """
    if isinstance(op, Constant | Sizes) or not op.may_fold or op.has_effect or op.binds or op.modules:
        return None
    sources = [arg.args[0] if isinstance(op, Map) and isinstance(arg.op, Broadcast) else arg for arg in args]
    if not all(isinstance(source.op, Constant | Sizes) for source in sources) or symbols_in((op, *types)):
        return None
    if any(isinstance(type_, BoxType) for type_ in types):
        return None
    try:
        arrays = [source.op.array for source in sources if isinstance(source.op, Constant)]
        if len(arrays) == len(args):
            return _fold_constants(op, arrays, types)
        return _fold_sizes(op, args, types[0])
    except InputError:
        return None  # The instruction may be on a path that never runs. If it runs, it will say so then.


def _fold_constants(op: Op, arrays: list[Array], types: Sequence[TensorType]) -> list[Op] | None:
    shape = integers(types[0].shape)
    count, held = math.prod(shape), sum(compact(array).size for array in arrays)
    if count > held + REPEATS:
        return None
    if isinstance(op, Map | Cast | Bitcast):
        arrays = [compact(array) for array in arrays]
        count = math.prod(np.broadcast_shapes(*(array.shape for array in arrays)))
    if isinstance(op, Concat):
        repeated = [
            axis != op.axis and not any(x.strides[axis] for x in arrays) for axis in range(len(shape))
        ]
        arrays = [array[tuple(slice(1 if repeats else None) for repeats in repeated)] for array in arrays]
        count = sum(array.size for array in arrays)
    if isinstance(op, Reshape):
        try:
            return [Constant(np.reshape(arrays[0], shape, copy=False))]
        except ValueError:
            pass  # The elements are not evenly spaced, so the result is a copy like any other.
    elif isinstance(op, View):
        count = 0
    if count > held + GROWTH:
        return None
    require_memory(count * types[0].dtype.itemsize)
    results = apply(op, arrays)
    return [Constant(np.broadcast_to(array, integers(t.shape))) for array, t in zip(results, types)]


def elements_of(value: Value) -> Array | None:
    """The elements of a small tensor as an object array of sizes, if they are known."""
    match value.op:
        case Sizes(elements, shape):
            return np.fromiter(elements, object, len(elements)).reshape(integers(shape))
        case Constant(array) if array.dtype in (BOOL, INT32, INT64) and array.size <= SMALL:
            return array.astype(INT64).astype(object)
    return None


def sizes_leaf(elements: Sequence[Size], type_: TensorType) -> Op:
    leaf = Sizes(tuple(elements), type_.shape, type_.dtype)
    return leaf if any(isinstance(element, Expr) for element in elements) else Constant(leaf.evaluate())


def _divide(x: Size, y: Size) -> Size | None:
    """Integers round towards zero."""
    return floor_div(maximum(x, 0), y) - floor_div(maximum(-x, 0), y) if never_negative(y) else None


def _remainder(x: Size, y: Size) -> Size | None:
    return maximum(x, 0) % y - maximum(-x, 0) % y if never_negative(y - 1) else None


_ON_SIZES: dict[str, Callable[..., Size | None]] = {
    "neg": operator.neg,
    "abs": lambda x: maximum(x, -x),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "rem": _remainder,
    "pow": lambda x, y: product([x] * y) if isinstance(y, int) and 0 <= y <= 4 else None,
    "min": minimum,
    "max": maximum,
    "eq": lambda x, y: equal(x, y).as_size(),
    "lt": lambda x, y: less(x, y).as_size(),
    "le": lambda x, y: less_equal(x, y).as_size(),
    "select": lambda condition, x, y: y + condition * (x - y),
}
_ON_TRUTHS: dict[str, Callable[..., Size | None]] = _ON_SIZES | {
    "not": lambda x: 1 - x,
    "and": minimum,
    "or": maximum,
    "xor": lambda x, y: (~equal(x, y)).as_size(),
}


def _is_manageable(size: Size) -> bool:
    """The algebra's integers are unbounded, so it would not wrap around as a tensor does."""
    return weight_of(size) <= MAX_WEIGHT and all(-(2**63) <= c < 2**63 for c in terms_of(size).values())


def _fold_sizes(op: Op, args: Sequence[Value], type_: TensorType) -> list[Op] | None:
    arrays = [array for arg in args if (array := elements_of(arg)) is not None]
    if (
        len(arrays) < len(args)
        or type_.dtype not in (BOOL, INT32, INT64)
        or integers([type_.count])[0] > SMALL
    ):
        return None
    found: list[Size | None]
    match op:
        case View() | Concat() | Pad():
            found = list(op.evaluate(*arrays).flat)
        case Gather() if all(isinstance(arg.op, Constant) for arg in args[1:]):
            found = list(op.evaluate(arrays[0], *(index.astype(INT64) for index in arrays[1:])).flat)
        case Cast(dtype):
            found = [(~equal(x, 0)).as_size() if dtype == BOOL else x for x in arrays[0].flat]
        case Map(function) if function in (table := _ON_TRUTHS if args[0].dtype == BOOL else _ON_SIZES):
            found = [table[function](*xs) for xs in zip(*(array.flat for array in arrays))]
        case Reduce("add" | "mul" as combine) if type_.count == 1:
            found = [(total if combine == "add" else product)(arrays[0].flat)]
        case _:
            return None
    elements = [x for x in found if x is not None and _is_manageable(x)]
    return [sizes_leaf(elements, type_)] if len(elements) == len(found) else None
