"""Linear models."""

from graphkiln.frontends.onnx.operators.ml.common import (
    Transform,
    affine,
    as_rows,
    best_label,
    both_classes,
    either,
    matrix,
    ml_operator,
    transformed,
)
from graphkiln.frontends.onnx.registry import Floats, Ints, Strings
from graphkiln.ir.module import Value
from graphkiln.ops import Builder


@ml_operator("LinearRegressor")
def linear_regressor(
    b: Builder,
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    targets: int = 1,
    post_transform: Transform = "NONE",
) -> Value:
    scores = affine(b, as_rows(b, x), matrix("coefficients", coefficients, targets), intercepts)
    return transformed(b, scores, post_transform)


@ml_operator("LinearClassifier")
def linear_classifier(
    b: Builder,
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    post_transform: Transform = "NONE",
    multi_class: int = 0,  # This tells how the model was trained, which `post_transform` already reflects.
) -> tuple[Value, Value]:
    labels = either("class labels", ints=classlabels_ints, strings=classlabels_strings)
    weights = matrix("coefficients", coefficients, len(intercepts) or len(labels))
    scores = affine(b, as_rows(b, x), weights, intercepts)
    if (len(weights), len(labels)) == (1, 2):
        scores = both_classes(b, scores)
    return best_label(b, scores, labels), transformed(b, scores, post_transform)
