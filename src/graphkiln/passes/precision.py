"""Rewrites for 16-bit floats: models that come in float16, and float32 models that may round to go faster."""

from collections.abc import Callable

import numpy as np

from graphkiln.ir.module import Module, Value
from graphkiln.ir.narrow import BFLOAT16
from graphkiln.ir.types import FLOAT16, FLOAT32, Array, DType
from graphkiln.ops import (
    Attention,
    Cast,
    Concat,
    Conv,
    Map,
    MatMul,
    Pad,
    Reduce,
    Scatter,
    View,
    beneath_views,
    constant_of,
)
from graphkiln.ops.grouped import GroupedMatMul, gemm_of
from graphkiln.ops.quantized import BlockMatMul
from graphkiln.passes.driver import Rewrite, Rewriter
from graphkiln.passes.patterns import is_wide_gemm, with_whole_words

_EXPLICIT = frozenset({"Cast", "CastLike"})
HALVES = {"fp16": FLOAT16, "bf16": BFLOAT16}
HALF_ROUNDING = 2.0**-11
"""The relative error of a float16, unless it is subnormal."""
_BEYOND_HALF = (1 << 13) - 1
"""The bits of a float32's fraction that a float16 lacks."""
_HALF_EXPONENT, _MAX_SHIFT = 15, 24


def _is_implicit_rounding(value: Value) -> bool:
    """Whether this float16 is only an operator's float32 result on its way out, and no cast in the model."""
    was_asked_for = any(origin.op_type in _EXPLICIT for origin in value.instruction.origins)
    return value.op == Cast(FLOAT16) and value.args[0].dtype == FLOAT32 and not was_asked_for


def widen_halves(b: Rewriter, value: Value) -> Value | None:
    """What a float16 model computes stays float32 from one operator to the next, as processors compute it."""
    args = value.args
    if not any(map(_is_implicit_rounding, args)):
        return None
    if value.op == Cast(FLOAT32):
        return args[0].args[0]
    if value.op == Map("eq") and args[0] is args[1]:  # This asks for NaN, which rounding does not make.
        return b.eq(args[0].args[0], args[0].args[0])
    if not isinstance(value.op, Map | View | Pad | Concat) or value.dtype != FLOAT16:
        return None
    wide = (x.args[0] if _is_implicit_rounding(x) else b.widen(x) if x.dtype == FLOAT16 else x for x in args)
    return b.cast(b.emit(value.op, *wide), FLOAT16)


def narrow_cache(b: Rewriter, value: Value) -> Value | None:
    """Attention reads a KV cache of 16-bit floats where it lies. Widening would copy it for each token."""
    if not isinstance(value.op, Attention):
        return None
    queries, *cache = value.args[:3]
    sources = [beneath_views(x) for x in cache]
    halves = [beneath_views(x.args[0]) for x in sources if x.op == Cast(FLOAT32)]
    if len(halves) < 2 or not all(x.dtype in HALVES.values() and isinstance(x.op, Scatter) for x in halves):
        return None
    keys, values = (_cast_at_source(b, x, half.dtype) for x, half in zip(cache, halves))
    return b.emit(value.op, queries, keys, values, *value.args[3:])


def _float_weights(value: Value) -> Array | None:
    is_direct = is_wide_gemm(value) and not (isinstance(value.op, Conv) and value.op.tile > 1)
    weights = constant_of(value.args[1]) if is_direct or isinstance(value.op, GroupedMatMul) else None
    return weights if weights is not None and weights.dtype == FLOAT32 and weights.size else None


def _as_halves(weights: Array, may_round: bool) -> Array | None:
    if not np.isfinite(weights).all():
        return None
    with np.errstate(over="ignore"):
        halves = weights.astype(FLOAT16)
    if not may_round:
        return halves if np.array_equal(halves, weights) else None
    allowed = HALF_ROUNDING * abs(weights).max()
    return halves if abs(halves - weights).max() <= allowed else None


def half_weights(may_round: bool) -> Callable[[Module], Rewrite]:
    """Weights are stored as float16: all that suit its range, or just those that a float16 model had."""

    def survey(module: Module) -> Rewrite:
        values = (value for instruction in module.walk() for value in instruction.results)
        is_wanted = may_round or any(value.dtype == FLOAT16 for value in values)

        def store_as_halves(b: Rewriter, value: Value) -> Value | None:
            if not is_wanted or (weights := _float_weights(value)) is None:
                return None
            if (halves := _as_halves(weights, may_round)) is None:
                return None
            return b.emit(value.op, value.args[0], b.constant(halves), *value.args[2:])

        return store_as_halves

    return survey


def exact_halves(b: Rewriter, value: Value) -> Value | None:
    """Weights that were trained in 16 bits are stored in 16 again, which changes no bit of the result.

    A power of two brings the largest to the top of float16's range, so that the small ones of bfloat16 fit.
    """
    if value.op != MatMul() or (weights := _float_weights(value)) is None:
        return None
    if (np.ascontiguousarray(weights[0]).view(np.uint32) & _BEYOND_HALF).any():
        return None  # The first row spares most float32 weights a look at the rest.
    shift = _HALF_EXPONENT - int(np.frexp(abs(weights).max())[1])
    if not 0 <= shift <= _MAX_SHIFT or (halves := _as_halves(weights * 2.0**shift, may_round=False)) is None:
        return None
    return b.mul(b.emit(value.op, value.args[0], b.constant(halves)), 2.0**-shift)


def _cast_at_source(b: Rewriter, value: Value, dtype: DType) -> Value:
    """Beneath the views, the cast can join the kernel that makes the value."""
    if isinstance(value.op, View):
        return b.emit(value.op, _cast_at_source(b, value.args[0], dtype))
    return (
        value.args[0] if isinstance(value.op, Cast) and value.args[0].dtype == dtype else b.cast(value, dtype)
    )


def bfloat16_gemms(module: Module) -> Rewrite:
    """GEMMs with constant weights round both operands. An image that one reads is kept only rounded."""
    values = (value for instruction in module.instructions for value in instruction.results)
    gemms = (value for value in values if not isinstance(value.op, GroupedMatMul))
    products = {value for value in gemms if _float_weights(value) is not None}
    images = {value.args[0] for value in products if isinstance(value.op, Conv)} - set(module.outputs)

    def round_operands(b: Rewriter, value: Value) -> Value | None:
        result = value
        if b.original in products and (weights := constant_of(value.args[1])) is not None:
            left = _cast_at_source(b, value.args[0], BFLOAT16)
            result = b.emit(value.op, *with_whole_words(b, value.op, left, weights.astype(BFLOAT16)))
        if b.original in images and isinstance(value.op, Map | Conv):
            result = b.cast(b.cast(result, BFLOAT16), FLOAT32)
        return result

    return round_operands


def narrow_operands(dtype: DType) -> Callable[[Module], Rewrite]:
    """GEMMs and attention read 16-bit floats, and a value that they read is kept only rounded.

    Keys and values that lie in a float32 cache stay as they are: rounding would copy all of it at each step.
    """

    def survey(module: Module) -> Rewrite:
        values = (value for instruction in module.walk() for value in instruction.results)
        readers = {value: positions for value in values if (positions := _narrowable(value, dtype))}
        sources = {beneath_views(value.args[n]) for value, positions in readers.items() for n in positions}
        sources -= {beneath_views(output) for output in module.outputs}

        def narrowed(b: Rewriter, value: Value) -> Value:
            array = constant_of(value)
            return _cast_at_source(b, value, dtype) if array is None else b.constant(array.astype(dtype))

        def round_operands(b: Rewriter, value: Value) -> Value | None:
            result = value
            if positions := readers.get(b.original):
                args = (narrowed(b, arg) if n in positions else arg for n, arg in enumerate(value.args))
                result = b.emit(value.op, *args)
            if b.original in sources and isinstance(value.op, Map | Reduce | MatMul | GroupedMatMul | Conv):
                result = b.cast(result, dtype)
            return b.cast(result, value.dtype)

        return round_operands

    return survey


def _narrowable(value: Value, dtype: DType) -> list[int]:
    """The positions of the operands to round. Weights that do not suit the range of float16 forbid it."""
    if isinstance(value.op, Attention):
        sources = [beneath_views(arg) for arg in value.args[:3]]
        is_cache = [not x.args or isinstance(x.op, Scatter | Concat) for x in sources]
        return [0, *(n for n in (1, 2) if not is_cache[n])]
    if isinstance(gemm_of(value.op), BlockMatMul):
        return [0]
    if type(gemm_of(value.op)) not in (MatMul, Conv) or value.args[0].dtype != FLOAT32:
        return []
    constants = (constant_of(beneath_views(arg)) for arg in value.args[:2] if dtype == FLOAT16)
    fits = all(array is None or not array.size or _as_halves(array, True) is not None for array in constants)
    return [0, 1] if fits else []
