"""Operators that select, mend and rescale features, which lie along the last axis."""

import math
from typing import Literal

from graphkiln.frontends.onnx.operators.gathers import gather
from graphkiln.frontends.onnx.operators.ml.common import (
    as_rows,
    either,
    expect_lengths,
    ml_operator,
    with_features,
    working_type,
)
from graphkiln.frontends.onnx.operators.reductions import lp_norm
from graphkiln.frontends.onnx.operators.shapes import flatten
from graphkiln.frontends.onnx.registry import Floats, Ints
from graphkiln.ir.module import Value
from graphkiln.ir.types import FLOAT32, FLOAT64, is_float
from graphkiln.ops import Builder
from graphkiln.ops.rules import expect


def _per_feature(b: Builder, x: Value, values: Floats | Ints) -> Value:
    """One value for all features, or one for each, in the type and the shape of `x`."""
    shape = x.shape if len(values) == 1 else with_features(b, x, len(values)).shape
    return b.broadcast(b.cast(b.constant(values[0] if len(values) == 1 else values), x.dtype), shape)


@ml_operator("ArrayFeatureExtractor")
def array_feature_extractor(b: Builder, x: Value, indices: Value) -> Value:
    """The indices count as a flat list, and a vector as one row."""
    picked = gather(b, x, b.reshape(indices, [indices.type.count]), axis=-1)
    return b.unsqueeze(picked, 0) if x.rank == 1 else picked


@ml_operator("FeatureVectorizer")
def feature_vectorizer(b: Builder, *inputs: Value, inputdimensions: Ints) -> Value:
    """Each input is flattened to rows, and cut or filled up with zeros to the width given for it."""
    expect_lengths(len(inputs), inputdimensions=inputdimensions)
    expect(min(inputdimensions, default=-1) >= 0, "there must be an input, and no negative width")
    parts = [b.cast(as_rows(b, flatten(b, x) if x.rank > 2 else x), FLOAT32) for x in inputs]
    return b.concat([b.pad(x, (0, 0), (x.shape[0], width)) for x, width in zip(parts, inputdimensions)], 1)


@ml_operator("Imputer")
def imputer(
    b: Builder,
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    values = either("imputed values", floats=imputed_value_floats, ints=imputed_value_int64s)
    expect(is_float(values.dtype) == is_float(x.dtype), f"the imputed values do not suit the input {x.type}")
    replaced = replaced_value_float if is_float(x.dtype) else replaced_value_int64
    is_kept = (
        b.eq(x, x) if math.isnan(replaced) else b.map("not", b.eq(x, b.cast(b.constant(replaced), x.dtype)))
    )
    return b.select(is_kept, x, _per_feature(b, x, imputed_value_floats or imputed_value_int64s))


@ml_operator("Scaler")
def scaler(b: Builder, x: Value, *, offset: Floats = (0,), scale: Floats = (1,)) -> Value:
    x = b.cast(x, working_type(x))
    return b.cast(b.mul(b.sub(x, _per_feature(b, x, offset)), _per_feature(b, x, scale)), FLOAT32)


@ml_operator("Normalizer")
def normalizer(b: Builder, x: Value, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Value:
    x = b.cast(x, working_type(x))
    divisor = b.reduce("max", x, [-1]) if norm == "MAX" else lp_norm(b, x, [-1], 1 if norm == "L1" else 2)
    return b.cast(b.select(b.eq(divisor, 0), x, b.div(x, divisor)), FLOAT32)


@ml_operator("Binarizer")
def binarizer(b: Builder, x: Value, *, threshold: float = 0.0) -> Value:
    return b.cast(b.lt(threshold, x if is_float(x.dtype) else b.cast(x, FLOAT64)), x.dtype)
