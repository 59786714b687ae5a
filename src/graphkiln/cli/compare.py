"""Judges whether a result agrees with the reference's."""

from dataclasses import dataclass

import numpy as np

from graphkiln.ir.types import FLOAT64, Array, TensorType, is_float, show


@dataclass(frozen=True)
class Tolerance:
    """A float may be off by `atol + rtol * abs(expected)`. All else must be exact."""

    rtol: float | None = None
    """By default 1e-3, and 2e-2 for floats narrower than 32 bits."""
    atol: float | None = None
    """By default `rtol` times the tensor's typical magnitude, so that the scale does not matter."""
    rms: float | None = None
    """A bound on the root-mean-square error, over the largest magnitude. Given alone, it is the only test."""

    def mismatch(self, actual: Array, expected: Array) -> str | None:
        """What is wrong with `actual`, if anything."""
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            found, wanted = (TensorType(x.dtype, x.shape) for x in (actual, expected))
            return f"it is {found}, where ref gives {wanted}"
        wrong = ~self._close(actual, expected) if is_float(actual.dtype) else np.asarray(actual != expected)
        if not wrong.any():
            return self._spread_error(actual, expected) if is_float(actual.dtype) else None
        first = np.unravel_index(wrong.argmax(), wrong.shape)
        return (
            f"{wrong.sum()} of {wrong.size} elements differ, "
            f"the first at {show(first)}: {actual[first]!s}, where ref gives {expected[first]!s}"
        )

    def _close(self, actual: Array, expected: Array) -> Array:
        rtol = self.rtol if self.rtol is not None else 1e-3 if expected.itemsize >= 4 else 2e-2
        actual, expected = actual.astype(FLOAT64), expected.astype(FLOAT64)
        if self.rms is not None and self.rtol is None and self.atol is None:
            return np.isclose(actual, expected, equal_nan=True) | np.isfinite(actual) & np.isfinite(expected)
        atol = self.atol if self.atol is not None else rtol * _typical_magnitude(expected)
        return np.asarray(np.isclose(actual, expected, rtol, atol, equal_nan=True))

    def _spread_error(self, actual: Array, expected: Array) -> str | None:
        pair = np.stack([actual, expected]).astype(FLOAT64).reshape(2, -1)
        pair = pair[:, np.isfinite(pair).all(0)]
        if self.rms is None or not pair.any():
            return None
        found, wanted = pair / abs(pair).max()
        error = np.sqrt(np.mean((found - wanted) ** 2))
        return f"the RMS error is {error:.2g} of the largest magnitude" if error > self.rms else None


def _typical_magnitude(array: Array) -> float:
    """A median, since masks put huge values among ordinary ones, and without the zeros of a ReLU."""
    magnitudes = abs(array[np.isfinite(array) & (array != 0)])
    return float(np.median(magnitudes)) if magnitudes.size else 1.0


def largest_error(actual: Array, expected: Array) -> float:
    """The largest difference between finite floats in the same place."""
    if not is_float(expected.dtype) or actual.shape != expected.shape:
        return 0.0
    with np.errstate(all="ignore"):
        errors = np.asarray(abs(actual.astype(FLOAT64) - expected.astype(FLOAT64)))
    return float(errors.max(initial=0, where=np.isfinite(errors)))
