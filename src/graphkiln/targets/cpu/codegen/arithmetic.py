"""The functions of `Map`, on registers. None of them traps, whatever its operands."""

import math
import operator
from collections.abc import Callable
from functools import partial

from graphkiln.ir.types import FLOAT32, DType
from graphkiln.targets.cpu.codegen.vector_math import APPROXIMATIONS, WITHIN_RANGE
from graphkiln.targets.cpu.llvm.division import quotient
from graphkiln.targets.cpu.llvm.values import F32, Reg, Type


def apply(function: str, *args: Reg) -> Reg:
    if function == "select":
        return args[0].select(*args[1:])
    x, *others = args[0].fn.matched(*args)
    if function in _ANY_TYPE:
        return _ANY_TYPE[function](x, *others)
    if x.type.kind != "float":
        return _INTEGER[function](x, *others)
    if x.type.times(1) == F32 and function in APPROXIMATIONS:
        return APPROXIMATIONS[function](x, *others)
    if x.type.times(1) == F32 and function in WITHIN_RANGE:
        return _mostly_in_vectors(function, x, *others)
    return _FLOAT.get(function, partial(_from_c_library, function))(x, *others)


def is_long(function: str, dtype: DType) -> bool:
    """Whether this takes a long chain of vector instructions."""
    return dtype == FLOAT32 and (function in APPROXIMATIONS or function in WITHIN_RANGE)


def reduce_lanes(function: str, vector: Reg) -> Reg:
    """Combine the lanes of a vector, half with half."""
    if (half := vector.lanes // 2) == 0:
        return vector
    halves = apply(function, vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    combined = reduce_lanes(function, halves)
    return apply(function, combined, vector.shuffle([2 * half])) if vector.lanes % 2 else combined


def _extreme(limited: Callable[[Reg, Reg], Reg], x: Reg, y: Reg) -> Reg:
    if x.type.kind != "float":
        return limited(x, y)
    if x.number is not None:
        x, y = y, x  # Whether a constant is NaN is settled at compile time.
    # With `y` in place of the constant, LLVM would merge the two selections and lose the one instruction.
    return y.ne(y).select(math.nan, limited(x, y))


def _shift_left(x: Reg, y: Reg) -> Reg:
    return (_unsigned(y) < x.type.bits).select(x << (y & (x.type.bits - 1)), 0)


def _shift_right(x: Reg, y: Reg) -> Reg:
    beyond = x >> (x.type.bits - 1) if x.type.kind == "int" else 0
    return (_unsigned(y) < x.type.bits).select(x >> (y & (x.type.bits - 1)), beyond)


def _unsigned(x: Reg) -> Reg:
    return x.to(Type("uint", x.type.bits))


def _integer_power(x: Reg, y: Reg) -> Reg:
    fn = x.fn
    result, square, rest = fn.variable(x.like(1)), fn.variable(x), fn.variable(_unsigned(y))
    with fn.repeat() as leave_if:
        leave_if(~rest.value.ne(0).any())
        result.value = (rest.value & 1).eq(1).select(result.value * square.value, result.value)
        square.value *= square.value
        rest.value >>= 1
    return ((y < 0) & abs(x).ne(1)).select(0, result.value)


def _from_c_library(name: str, *args: Reg) -> Reg:
    """Call a function of one or two floats, lane by lane."""
    fn, scalar, lanes = args[0].fn, args[0].type.times(1), args[0].lanes
    name = "fmod" if name == "rem" else name
    arrays = [fn.array(scalar, lanes) for _ in args]
    for array, arg in zip(arrays, args):
        array.store(arg)
    for lane in fn.range(0, lanes):
        arrays[0][lane] = fn.call(
            f"{name}f" if scalar == F32 else name, scalar, *(array[lane] for array in arrays)
        )
    return arrays[0].load(lanes)


def _mostly_in_vectors(name: str, *args: Reg) -> Reg:
    near, is_far = WITHIN_RANGE[name](*args)
    result = near.fn.variable(near)
    with near.fn.when(is_far.any()):
        result.value = is_far.select(_from_c_library(name, *args), near)
    return result.value


def _sigmoid(x: Reg) -> Reg:
    falling = apply("exp", -abs(x))
    return (x < 0).select(falling, 1) / (1 + falling)


def _log_add_exp(x: Reg, y: Reg) -> Reg:
    gap = x.eq(y).select(0, abs(x - y))  # Infinity less itself would be NaN.
    return apply("max", x, y) + apply("log1p", apply("exp", -gap))


Table = dict[str, Callable[..., Reg]]

_ANY_TYPE: Table = {
    "neg": operator.neg,
    "abs": abs,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "fma": Reg.fma,
    "min": partial(_extreme, Reg.min),
    "max": partial(_extreme, Reg.max),
    "eq": Reg.eq,
    "lt": operator.lt,
    "le": operator.le,
}
_INTEGER: Table = {
    "div": quotient,
    "rem": lambda x, y: y.eq(0).select(0, x - y * quotient(x, y)),
    "pow": _integer_power,
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": _shift_left,
    "shr": _shift_right,
}
_FLOAT: Table = {
    "div": operator.truediv,
    "floor": lambda x: x.fn.intrinsic("floor", x),
    "ceil": lambda x: x.fn.intrinsic("ceil", x),
    "round": lambda x: x.fn.intrinsic("rint", x),
    "sqrt": lambda x: x.fn.intrinsic("sqrt", x),
    "sigmoid": _sigmoid,
    "logaddexp": _log_add_exp,
    "gelu": lambda x: 0.5 * x * _from_c_library("erfc", x * -math.sqrt(0.5)),
}
"""Every other function of floats comes from the C library."""
