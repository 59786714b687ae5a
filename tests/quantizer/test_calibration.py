import numpy as np
import pytest
from support import normal, parse

import graphkiln as gk
from graphkiln.quantizer.calibration import Statistics

DENSE = parse("(float[N, 16] x, float[N, 4] r) => (y) { p = MatMul(x, w) y = Add(p, r) }", w=normal(16, 4))
GOOD = {"x": normal(2, 16), "r": normal(2, 4)}


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (None, "needs calibration data"),
        (GOOD, "a list, or another iterable"),
        ("feeds.npz", "a list, or another iterable"),
        (iter([]), "no samples"),
        ([GOOD["x"]], "sample 1: feeds must be a dict"),
        ([GOOD, {"x": GOOD["x"]}], "sample 2: the input 'r' is not fed"),
        ([GOOD | {"x": normal(2, 15)}], "sample 1.*'x'"),
        ([GOOD | {"x": normal(16)}], "sample 1.*'x'"),
        ([GOOD | {"r": normal(3, 4)}], "sample 1"),
        ([GOOD | {"x": np.ones((2, 16), np.uint8)}], "sample 1.*uint8"),
        ([GOOD, GOOD | {"x": GOOD["x"] * np.inf}], "sample 2 puts NaN or infinity in 'x'"),
        ([{"x": normal(0, 16), "r": normal(0, 4)}], "leaves 'x' empty"),
    ],
)
def test_bad_data_is_refused(calibration, message):
    with pytest.raises(gk.InputError, match=message):
        gk.quantize(DENSE, "int8", calibration)


def test_a_generator_may_fill_the_same_array_again():
    rows = normal(6, 16)

    def refilled():
        feeds = {"x": np.empty((2, 16)), "r": GOOD["r"].tolist()}
        for feeds["x"][:] in rows.reshape(3, 2, 16):
            yield feeds

    assert gk.quantize(DENSE, "int8", refilled()) == gk.quantize(
        DENSE, "int8", [{"x": rows, "r": normal(6, 4)}]
    )


def test_headroom_is_the_lead_of_the_record():
    statistics = Statistics(axis=1)
    statistics.record(np.float32([[1, -4], [3, 2]]))
    statistics.record(np.float32([[5, -4]]))
    assert statistics.reaches().tolist() == [[0, 4], [7, 4]]
    assert (statistics.means().tolist(), statistics.agreement()) == ([3, -2], 7 / 9)
