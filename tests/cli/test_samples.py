import numpy as np
import pytest
from support import normal, parse

import graphkiln as gk
from graphkiln.cli.samples import make_up
from graphkiln.cli.sizes import satisfy
from graphkiln.ir.condition import equal, less_equal
from graphkiln.ir.size import Symbol
from graphkiln.runtime.program import open_source


def accepted_feeds(graph, **constants):
    proto = parse(graph, **constants)
    model = gk.compile(proto, target="ref")
    feeds = make_up(open_source(proto), model.inputs)
    assert all(np.isfinite(output).all() for output in model.run(feeds).values())
    assert model.stats.compilations == 1
    return feeds


def test_indices_are_spread_over_the_shortest_table_that_they_index():
    graph = """(int32[B, S] ids, int64[B, S] mask) => (a, b, c)
        { a = Gather(long, ids) b = Gather(short, ids) c = Div(mask, mask) }"""
    feeds = accepted_feeds(graph, long=normal(100, 2), short=normal(5, 2))
    assert set(feeds["ids"].flat) == {0, 1, 2, 3, 4}
    assert feeds["mask"].tolist() == [[1] * 32]


def test_floats_suit_logarithms_and_arcs():
    feeds = accepted_feeds("(float[N, 99] x) => (a, b) { a = Log(x) b = Acos(x) }")
    assert len(set(feeds["x"].flat)) == 99


def test_open_sizes_become_what_the_operators_need():
    graph = """(float[N, C, H, W] image, float[N, K] vector) => (a, b)
        { a = Conv(image, kernel) b = MatMul(vector, matrix) }"""
    feeds = accepted_feeds(graph, kernel=normal(1, 3, 40, 2), matrix=normal(77, 2))
    assert feeds["image"].shape == (1, 3, 40, 32)
    assert feeds["vector"].shape == (1, 77)


def test_a_model_that_compiles_only_at_its_first_call_gets_the_usual_sizes():
    assert accepted_feeds("(float[N, M] x) => (y) { y = Squeeze(x) }")["x"].shape == (1, 32)


def test_such_a_model_is_shown_other_sizes_if_it_refuses_those():
    graph = "(float[N, M, K] x) => (y) { s = Squeeze(x) y = MatMul(s, matrix) }"
    assert accepted_feeds(graph, matrix=normal(256, 2))["x"].shape == (1, 1, 256)


def test_an_open_rank_needs_the_user(graphkiln, save):
    save("(float[] x) => (y) { y = Neg(x) }")
    assert "--input-dim" in graphkiln("run model.onnx").err
    assert "float32[2, 5]" in graphkiln("run model.onnx --input-dim @x 2 5").out


A, B = Symbol("a"), Symbol("b")


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ([less_equal(100, A), equal(A, B), equal(B % 7, 0)], {"a": 105, "b": 105}),
        ([equal(A, B), equal(B, 64)], {"a": 64, "b": 64}),
        ([less_equal(A, 20), equal(A % 9, 0)], {"a": 18, "b": 32}),
        ([equal(A * 2, 3), less_equal(B, 4)], {"a": 32, "b": 4}),
    ],
)
def test_the_search_finds_sizes_near_the_start(conditions, expected):
    assert satisfy(conditions, {"a": 32, "b": 32}) == expected
