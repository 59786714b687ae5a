"""The rules by which outputs agree."""

import math

import numpy as np

from benchmarks.sweep.cases import Arrays, Record

TOLERANCE = 1e-3
QUANTISED_MARGIN = 1.25


def difference(actual: Arrays, expected: Arrays) -> float:
    """The largest error of any element of any output. Outputs agree if it is at most `TOLERANCE`.

    An error is relative to the element's size plus its tensor's typical size. That is the median of those
    that are not zero, so that a few huge elements, such as masked scores, do not excuse the others. Names,
    shapes, types, integers, infinities and NaNs must be the same.
    """
    if not _alike(actual, expected):
        return math.inf
    return max(_difference(actual[name], expected[name]) for name in expected)


def distance(actual: list[Arrays], exact: list[Arrays]) -> float:
    """The largest relative L2 error of any output, over all the calls together."""
    if not all(map(_alike, actual, exact)):
        return math.inf
    errors = []
    for name in exact[0]:
        ours, theirs = (np.concatenate([call[name].ravel() for call in calls]) for calls in (actual, exact))
        errors.append(np.linalg.norm(ours - theirs.astype(np.float64)) / np.linalg.norm(theirs))
    return float(max(errors)) if np.isfinite(errors).all() else math.inf


def verdict_on(actual: list[Arrays], expected: list[Arrays], exact: list[Arrays] | None = None) -> Record:
    """`exact` has the float model's outputs, if this one quantises its activations.

    There, one rounding that falls the other way changes many later ones, so two right engines can differ from
    each other as much as from the float model. The outputs must be about as near to it as the expected ones.
    """
    if exact is None:
        error, limit = max(map(difference, actual, expected)), TOLERANCE
    else:
        error, limit = distance(actual, exact) / distance(expected, exact), QUANTISED_MARGIN
    if error <= limit:
        return {"verdict": "agrees", "error": error}
    return {"verdict": "wrong", "error": error, "cause": f"the error is {error:.3g}, and the limit {limit:g}"}


def _alike(actual: Arrays, expected: Arrays) -> bool:
    return actual.keys() == expected.keys() and all(
        (actual[name].shape, actual[name].dtype) == (x.shape, x.dtype) for name, x in expected.items()
    )


def _difference(actual: np.ndarray, expected: np.ndarray) -> float:
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    actual, expected = actual[finite].astype(np.float64), expected[finite].astype(np.float64)
    if not np.isfinite(actual).all():
        return math.inf
    sizes = np.abs(expected)
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
    return float(np.max(np.abs(actual - expected) / (sizes + typical), initial=0))
