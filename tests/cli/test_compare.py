import numpy as np
import pytest

from graphkiln.cli.compare import Tolerance, largest_error

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("actual", "expected", "agrees"),
    [
        ([1000.5, 2000, 0.1], [1000, 2000, 0], True),
        ([1.1e-9, 2e-9], [1e-9, 2e-9], False),
        ([1.1, 1, 2, -3e38], [1, 1, 2, -3e38], False),
        ([NAN, INF, 1], [NAN, INF, 1], True),
        ([NAN, 1], [1, 1], False),
        ([-INF], [INF], False),
        ([[1, 1]], [1, 1], False),
        ([], [], True),
    ],
)
def test_the_default_tolerance_follows_the_scale_of_the_tensor(actual, expected, agrees):
    assert (Tolerance().mismatch(np.float32(actual), np.float32(expected)) is None) == agrees


def test_narrow_floats_get_more_room_and_integers_none():
    assert Tolerance().mismatch(np.float16([1.01]), np.float16([1])) is None
    message = Tolerance(1, 1).mismatch(np.array([[5, 2**60 + 1]]), np.array([[5, 2**60]]))
    assert message == f"1 of 2 elements differ, the first at [0, 1]: {2**60 + 1}, where ref gives {2**60}"


def test_the_largest_error_passes_over_what_is_not_finite():
    assert largest_error(np.float32([INF, NAN, 1.5, 2]), np.float32([INF, NAN, 1, 2])) == 0.5


@pytest.mark.parametrize(
    ("actual", "expected", "agrees"),
    [
        ([100, 1, 0, 0], [100, 0, 0, 0], True),
        ([100, 1, 1, 1], [100, 0, 0, 0], False),
        ([INF, NAN, 0], [INF, NAN, 0], True),
        ([NAN, 1], [1, 1], False),
        ([], [], True),
    ],
)
def test_the_rms_error_is_relative_to_the_largest_magnitude(actual, expected, agrees):
    assert (Tolerance(rms=0.006).mismatch(np.float32(actual), np.float32(expected)) is None) == agrees
