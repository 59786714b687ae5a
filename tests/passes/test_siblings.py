import pytest
from support import normal, parse
from support.rewrites import Rewritten

from graphkiln.ops import Map, MatMul

CONSTANTS = {"u": normal(4, 4), "v": normal(4, 4, seed=1), "w": normal(4, 7), "c": normal(4), "d": normal(7)}


def merged(nodes, outputs="q, k", **keywords):
    graph = f"(float[b, m, 4] x, float[b, m, 4] z, float[4, 4] fed) => ({outputs}) {{ {nodes} }}"
    return Rewritten(parse(graph, **CONSTANTS), **keywords)


def widths(found):
    return [value.shape[-1] for value in found.values(MatMul)]


def test_siblings_and_their_biases_become_one_product_and_one_sum():
    nodes = "a = MatMul(x, u) q = Add(a, c) k = MatMul(x, v) e = MatMul(x, w) r = Add(d, e)"
    found = merged(nodes, "r, q, k")
    assert widths(found) == [15]
    assert len(found.values(Map)) == 1


def test_a_product_that_is_wanted_without_its_bias_does_not_get_it():
    assert widths(merged("a = MatMul(x, u) q = Add(a, c) k = MatMul(x, v)", "a, q, k")) == [8]


def test_each_left_side_has_its_own_family():
    nodes = "q = MatMul(x, u) a = MatMul(q, v) k = MatMul(x, w) e = MatMul(q, w)"
    assert widths(merged(nodes, "a, k, e")) == [11, 11]


@pytest.mark.parametrize("other", ["k = MatMul(z, v)", "k = MatMul(x, fed)"])
def test_another_left_side_or_fed_weights_make_no_sibling(other):
    assert widths(merged(f"q = MatMul(x, u) {other}")) == [4, 4]
