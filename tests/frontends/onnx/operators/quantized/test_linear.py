import numpy as np
import pytest
from support import Const, assert_close, node_model, normal, onnxruntime_outputs, run_node

import graphkiln as gk


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
def test_values_beyond_every_integer_saturate(target, dtype):
    x, limits = np.float32([-np.inf, -1e30, 2.5, 3.5, 1e30, np.inf]), np.iinfo(dtype)
    codes = run_node(target, "QuantizeLinear", x, Const(1, np.float32), Const(3, dtype))
    assert_close(codes, dtype([limits.min, limits.min, 5, 7, limits.max, limits.max]))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
def test_nan_becomes_the_lowest_code(target, dtype):
    codes = run_node(
        target, "QuantizeLinear", np.float32([np.nan, 2] * 20), Const(1, np.float32), Const(3, dtype)
    )
    assert_close(codes, dtype([np.iinfo(dtype).min, 5] * 20))


def test_blocks_along_an_axis_of_any_length(target):
    model, _ = node_model("DequantizeLinear", np.int8([[0]]), normal(1, 1), block_size=4, symbolic=True)
    compiled = gk.compile(model, target=target)
    for length in (3, 8, 21):
        feeds = {"x0": (40 * normal(2, length)).astype(np.int8), "x1": normal(2, -(-length // 4))}
        assert_close(compiled.run(feeds)["y0"], *onnxruntime_outputs(model, feeds))
    assert compiled.stats.compilations == 1


def test_dynamic_quantisation_of_any_range(target):
    model, _ = node_model("DynamicQuantizeLinear", normal(1), outputs=3, symbolic=True)
    compiled = gk.compile(model, target=target)
    for x in (normal(50), abs(normal(7)), -abs(normal(7)), np.zeros(3, np.float32)):
        for actual, expected in zip(compiled.run({"x0": x}).values(), onnxruntime_outputs(model, {"x0": x})):
            assert_close(actual, expected)


@pytest.mark.parametrize(
    ("scale", "attributes"),
    [(normal(4), {}), (normal(3), {"axis": 2}), (normal(2, 3), {}), (normal(2, 3), {"block_size": 2})],
)
def test_scales_that_do_not_fit_are_refused(scale, attributes):
    with pytest.raises(gk.ModelError, match="QuantizeLinear 'node'"):
        run_node("ref", "QuantizeLinear", normal(2, 3), scale, **attributes)
