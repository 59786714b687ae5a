"""A call runs the variant that served the last one, and asks the value guards only if that stops."""

import numpy as np
import pytest
from support import parse

import graphkiln as gk
from graphkiln.runtime.artifact import Variant

SQUEEZED = "(float[n] x) => (y) { found = NonZero(x) y = Squeeze(found) }"


@pytest.fixture
def asked(monkeypatch):
    calls, accepts = [], Variant.accepts_contents
    monkeypatch.setattr(Variant, "accepts_contents", lambda *args: calls.append(1) or accepts(*args))
    return calls


@pytest.mark.parametrize("target", ["cpu", "ref"])
def test_what_comes_before_a_squeeze_runs_once_until_the_rank_changes(target, asked):
    model = gk.compile(parse(SQUEEZED), target=target)
    for x, asks in (
        ([1, 0, 1], None),
        ([1, 1, 1], False),
        ([0, 1, 0], True),
        ([1, 0, 0], False),
        ([0] * 3, True),
    ):
        asked.clear()
        y = model.run({"x": np.float32(x)})["y"]
        np.testing.assert_array_equal(y, np.squeeze(np.nonzero(x)), strict=True)
        assert asks in (None, bool(asked))
    assert model.stats.compilations == 2


def test_fed_axes_are_checked_within_the_run():
    model, x = (
        gk.compile(parse("(float[2, 3] x, int64[2] a) => (y) { y = Unsqueeze(x, a) }")),
        np.ones((2, 3), "f"),
    )
    for axes in [0, 1], [0, 1], [0, 3], [2, 3], [0, 1]:
        assert model.run({"x": x, "a": np.int64(axes)})["y"].shape == np.expand_dims(x, axes).shape
    assert model.stats.compilations == 3


def test_an_error_of_the_feeds_is_still_raised():
    graph = "(float[3] x, int64 i) => (y) { found = NonZero(x) s = Squeeze(found) y = Gather(s, i) }"
    model, x = gk.compile(parse(graph)), np.float32([1, 0, 1])
    assert model.run({"x": x, "i": np.array(1)})["y"] == 2
    with pytest.raises(gk.InputError, match="the index 2 is out of range"):
        model.run({"x": x, "i": np.array(2)})


def test_a_rare_branch_of_another_rank_does_not_settle_the_branch_around_it():
    graph = """(bool outer, bool rare, float[2] x) => (y) {
        y = If(outer) <
            then_branch = taken () => (t) {
                inner = If(rare) <
                    then_branch = tall () => (u) { z = Constant<value_ints = [0]>() u = Unsqueeze(x, z) },
                    else_branch = flat () => (v) { v = Neg(x) }>
                t = ReduceSum<keepdims = 0>(inner)
            },
            else_branch = passed () => (e) { e = ReduceMax<keepdims = 0>(x) }>
    }"""
    model, x = gk.compile(parse(graph)), np.float32([1, 2])
    for outer, rare, expected, count in (
        (0, 1, 2, 1),
        (1, 0, -3, 1),
        (0, 0, 2, 1),
        (1, 1, 3, 2),
        (1, 0, -3, 2),
    ):
        y = model.run({"outer": np.array(outer, bool), "rare": np.array(rare, bool), "x": x})["y"]
        assert (y, model.stats.compilations) == (expected, count)
