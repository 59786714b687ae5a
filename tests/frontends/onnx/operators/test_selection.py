import numpy as np
import pytest
from support import assert_close, assert_native, normal, parse, run_node

import graphkiln as gk


def test_non_zero_compiles_once_and_is_native(target):
    model = gk.compile(parse("(float[A, B, C] x) => (y) { y = NonZero(x) }"), target=target)
    sparse = np.maximum(normal(3, 4, 37), 0)
    for x in (sparse, sparse * 0, sparse + 1, normal(2, 0, 3), np.float32([[[np.nan, -0.0]]])):
        assert_close(model.run({"x": x})["y"], np.array(np.nonzero(x)))
    assert_native(model, target)


@pytest.mark.parametrize("truth", [False, True])
def test_non_zero_of_a_scalar_has_no_coordinates(target, truth):
    assert run_node(target, "NonZero", truth).shape == (0, truth)


def test_an_empty_string_is_zero(target):
    assert run_node(target, "NonZero", np.array(["", "a"], object)).tolist() == [[1]]


def test_a_boolean_mask_selects_and_updates(target):
    graph = """(float[N, M] x) => (picked, y) {
        mask = Greater(x, zero)  found = NonZero(mask)  at = Transpose(found)
        picked = GatherND(x, at)  negated = Neg(picked)  y = ScatterND(x, at, negated) }"""
    model = gk.compile(parse(graph, zero=np.float32(0)), target=target)
    for x in (normal(5, 7), -abs(normal(2, 2)), normal(30, 30)):
        picked, y = model.run({"x": x}).values()
        assert_close(picked, x[x > 0])
        assert_close(y, -abs(x))
    assert_native(model, target)


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_compress(target, axis):
    attribute = "" if axis is None else f"<axis = {axis}>"
    graph = f"(float[N, M] x, bool[K] keep) => (y) {{ y = Compress{attribute}(x, keep) }}"
    model = gk.compile(parse(graph), target=target)
    x = normal(3, 4)
    for keep in ([True, False, True], [False], [], [False, True] + [False] * 20):
        assert_close(model.run({"x": x, "keep": keep})["y"], np.compress(keep, x, axis))
    assert_native(model, target)
    with pytest.raises(gk.InputError, match="Compress 'y': the index 12 is out of range"):
        model.run({"x": x, "keep": [False] * 12 + [True]})
