import numpy as np
import pytest
from support import normal, parse, run
from support.quantized import images, loss, operand_types, relative_error, residual_network, stored_types

import graphkiln as gk
from graphkiln.quantizer import equalize

UNSEEN = {"x": normal(3, 3, 10, 6, seed=99)}


@pytest.fixture(scope="module")
def network():
    return gk.quantize(residual_network(), "int8", images(4))


def test_a_network_stays_accurate_on_other_data_of_other_sizes(network):
    assert loss(network, residual_network(), UNSEEN) < 0.02
    assert relative_error(*run(network, UNSEEN), *run(residual_network(), UNSEEN, "ref")) < 0.02


def test_every_layer_multiplies_bytes_and_only_the_output_is_stored_in_float(network):
    assert operand_types(network) == 4 * ["uint8"]
    *between, last = stored_types(network)
    assert (set(between), last) == ({"uint8"}, "float32")


def test_the_interface_and_the_names_of_nodes_stay(network):
    original = residual_network().graph
    assert (network.graph.input, network.graph.output) == (original.input, original.output)
    assert {node.name for node in network.graph.node} == {node.name for node in original.node}


@pytest.mark.parametrize(
    ("excluded", "types"),
    [
        (["stem"], ["float32", "uint8", "uint8", "uint8"]),
        (["inner", "head"], ["uint8", "float32", "uint8", "float32"]),
        (["sum"], 4 * ["uint8"]),
        (["rectifier"], 4 * ["uint8"]),
    ],
)
def test_named_nodes_stay_in_float(excluded, types):
    original = residual_network()
    model = gk.quantize(original, "int8", images(4), exclude=excluded)
    assert all(node in model.graph.node for node in original.graph.node if node.name in excluded)
    assert operand_types(model) == types
    assert loss(model, original, UNSEEN) < 0.05


def test_a_tensor_that_is_an_output_keeps_its_scale():
    original = residual_network()
    original.graph.output.extend(parse("() => (float[N, 16, ?, ?] c) {}").graph.output)
    assert loss(gk.quantize(original, "int8", images(4)), original, UNSEEN) < 0.05


def test_a_few_loud_features_do_not_drown_the_others(monkeypatch):
    loudness = np.where(np.arange(64) % 16, 1, 30).astype(np.float32)
    graph = (
        "(float[N, T, 64] x) => (float[N, T, 8] q, float[N, T, 8] k) { q = MatMul(x, a) k = MatMul(x, b) }"
    )
    original = parse(graph, a=normal(64, 8) / loudness[:, None], b=normal(64, 8, seed=1) / loudness[:, None])
    *samples, unseen = ({"x": normal(1, 20 + length, 64) * loudness} for length in range(9))
    model = gk.quantize(original, "int8", samples)
    assert [node.op_type for node in model.graph.node].count("QuantizeLinear") == 1
    monkeypatch.setattr(equalize, "QUIETEST", 1)
    assert 4 * loss(model, original, unseen) < loss(gk.quantize(original, "int8", samples), original, unseen)


def test_groups_joins_and_a_tensor_that_two_kinds_of_layer_read():
    graph = """(float[N, 8, T] x) => (float[N, 6, T] y, float[N, 8, 4] z) {
        a = Conv<group = 2, pads = [1, 1]>(x, grouped, bias)
        b = Relu(a)
        c = Conv<group = 12, pads = [1, 1]>(b, depthwise)
        d = Clip(c, low, high)
        e = Concat<axis = 1>(d, d)
        y = Conv(e, last)
        z = MatMul(x, rows)
    }"""
    weights = {"grouped": normal(12, 4, 3), "depthwise": normal(12, 1, 3), "last": normal(6, 24, 1)}
    original = parse(
        graph, bias=normal(12), rows=normal(9, 4), low=np.float32(0), high=np.float32(6), **weights
    )
    *samples, unseen = ({"x": 1 + normal(4, 8, 9, seed=seed)} for seed in range(4))
    assert loss(gk.quantize(original, "int8", samples), original, unseen) < 0.04


def test_a_dead_channel_keeps_its_bias():
    weights, bias = normal(16, 4), np.float32([5, 5, 5, 5])
    weights[:, 1], weights[:, 2] = 0, 1e-12
    original = parse("(float[N, 16] x) => (float[N, 4] y) { y = Gemm(x, w, c) }", w=weights, c=bias)
    (y,) = run(gk.quantize(original, "int8", [{"x": normal(9, 16)}]), {"x": normal(3, 16)}, "ref")
    np.testing.assert_allclose(y[:, 1:3], 5, rtol=1e-5)


def test_data_that_is_all_zeros_gives_a_model_that_runs():
    original = parse(
        "(float[N, 16] x) => (float[N, 4] y) { y = Gemm(x, w, c) }", w=normal(16, 4), c=normal(4)
    )
    zeros = {"x": np.zeros((1, 16), np.float32)}
    assert loss(gk.quantize(original, "int8", [zeros]), original, zeros) < 0.02
