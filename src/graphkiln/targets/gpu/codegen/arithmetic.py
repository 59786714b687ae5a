"""Element types and the functions of `Map`, as Triton expressions. Operands are names."""

import math
from functools import reduce

from graphkiln.ir.types import BOOL, FLOAT32, DType, extremes, is_float
from graphkiln.ops.elementwise import COMPARISONS, integer_step
from graphkiln.planner.ir.expressions import Literal
from graphkiln.planner.ir.expressions import literal as literal_node
from graphkiln.targets.polynomials import LOG2_NORMAL_TAIL, NORMAL_TAIL_END


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def stored_name(dtype: DType) -> str:
    """As a signature spells it. A boolean is a byte in memory."""
    kind = {"b": "u", "f": "fp"}.get(dtype.kind, dtype.kind)
    return "bf16" if dtype.name == "bfloat16" else f"{kind}{8 * dtype.itemsize}"


def working_type(dtype: DType) -> DType:
    return FLOAT32 if is_float(dtype) and dtype.itemsize < 4 else dtype


def literal(node: Literal) -> str:
    """Only its bits can spell a 16-bit float, an infinity, a NaN or a negative zero."""
    dtype, value = node.dtype, node.value
    if working_type(dtype) == dtype and math.isfinite(value) and (value or not any(node.bits)):
        return f"tl.full([], {value!r}, {type_name(dtype)})"
    bits = f"tl.full([], {int.from_bytes(node.bits, 'little'):#x}, tl.uint{8 * dtype.itemsize})"
    return f"{bits}.to({type_name(dtype)}, bitcast=True)"


def constant(value: float, dtype: DType) -> str:
    return literal(literal_node(value, dtype))


def cast(x: str, source: DType, target: DType) -> str:
    if source == target:
        return x
    if working_type(source) != source:
        return cast(f"{x}.to(tl.float32)", FLOAT32, target)
    if target == BOOL:
        return f"{x} != 0"
    if is_float(source) and not is_float(target):
        step = integer_step(target)
        low, high = extremes(step)
        x = f"device.truncate({x}, {float(low)}, {float(high + 1)}).to({type_name(step)})"
    elif working_type(target) != target and source != FLOAT32:
        x = f"device.round_to_odd({x})" if source.itemsize >= 4 else f"{x}.to(tl.float32)"
    return f"{x}.to({type_name(target)})"


def apply(function: str, dtype: DType, *args: str) -> str:
    if function == "select":
        return "tl.where({}, {}, {})".format(*args)
    if working_type(dtype) != dtype:
        wide = apply(function, FLOAT32, *(cast(arg, dtype, FLOAT32) for arg in args))
        return wide if function in COMPARISONS else f"({wide}).to({type_name(dtype)})"
    table = _ANY_TYPE | (_FLOAT if is_float(dtype) else _INTEGER) | (_FLOAT32 if dtype == FLOAT32 else {})
    return table.get(function, f"libdevice.{function}({', '.join(['{}'] * len(args))})").format(*args)


_ANY_TYPE = {
    "abs": "tl.abs({})",
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "min": "device.min({}, {})",
    "max": "device.max({}, {})",
    "eq": "{} == {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
}
_INTEGER = {
    "neg": "-{}",
    "div": "device.quotient({}, {})",
    "rem": "device.remainder({}, {})",
    "pow": "device.power({}, {})",
    "not": "~{}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "shl": "device.shift_left({}, {})",
    "shr": "device.shift_right({}, {})",
}
_FLOAT = {
    "neg": "{} * -1.0",  # Triton's minus subtracts from zero, which loses the sign of a zero.
    "div": "{} / {}",
    "rem": "libdevice.fmod({}, {})",
    "fma": "tl.fma({}, {}, {})",
    "floor": "tl.floor({})",
    "ceil": "tl.ceil({})",
    "round": "libdevice.nearbyint({})",
    "sqrt": "tl.sqrt({})",
    "sigmoid": "device.sigmoid({})",
    "gelu": "device.gelu({})",
    "logaddexp": "device.logaddexp({}, {})",
}
"""Every other function of floats has the same name in the vendors' libraries."""
_LOG2_TAIL = reduce("tl.fma({}, tl.abs({{0}}), {})".format, map(repr, reversed(LOG2_NORMAL_TAIL)))
_FLOAT32 = {
    "div": "tl.div_rn({}, {})",  # The plain ones are approximate.
    "sqrt": "tl.sqrt_rn({})",
    "gelu": f"device.gelu_from_tail({{0}}, {_LOG2_TAIL}, {NORMAL_TAIL_END})",
}
