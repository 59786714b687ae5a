import math
from statistics import NormalDist

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from support import Const, assert_close, assert_native, node_model, normal, parse, run, run_node

import graphkiln as gk
from graphkiln.frontends.onnx.operators.random import philox
from graphkiln.ir.types import UINT64
from graphkiln.ops import Builder, constant_of

DRAWS = 50_000


def assert_frequencies(outcomes, probabilities):
    """Pearson's chi-square test, which a correct generator fails for one seed in a thousand."""
    counts = np.bincount(outcomes.ravel().astype(int), minlength=len(probabilities))
    expected = np.multiply(probabilities, outcomes.size)
    possible = expected > 0
    assert not counts[~possible].any()
    statistic = ((counts - expected)[possible] ** 2 / expected[possible]).sum()
    freedom = possible.sum() - 1
    spread = 2 / (9 * freedom)  # By Wilson and Hilferty, the cube root is close to normal.
    assert NormalDist(1 - spread, math.sqrt(spread)).cdf((statistic / freedom) ** (1 / 3)) < 0.999


def draw(target, op_type, *inputs, **attributes):
    proto, feeds = node_model(op_type, *inputs, opset=22, symbolic=True, **attributes)
    model = gk.compile(proto, target=target, seed=1)
    results = list(model.run(feeds).values())
    assert_native(model, target)
    return results if len(results) > 1 else results[0]


def philox_words(counter, key):
    b = Builder()
    words = philox(b, *([b.constant(word, UINT64) for word in part] for part in (counter, key)))
    return [constant_of(word) for word in words]


@pytest.mark.parametrize(
    "vector",
    [
        "00000000 00000000 00000000 00000000  00000000 00000000  6627e8d5 e169c58d bc57ac4c 9b00dbd8",
        "ffffffff ffffffff ffffffff ffffffff  ffffffff ffffffff  408f276d 41c83b0e a20bc7c6 6d5451fd",
        "243f6a88 85a308d3 13198a2e 03707344  a4093822 299f31d0  d16cfe09 94fdcceb 5001e420 24126ea1",
    ],
)
def test_philox_gives_the_known_answers_of_random123(vector):
    words = [int(word, 16) for word in vector.split()]
    assert philox_words(words[:4], words[4:6]) == words[6:]


def test_a_draw_is_philox_of_the_element_and_the_run_under_the_seed(target):
    proto, _ = node_model("RandomUniform", shape=[37], dtype=TensorProto.DOUBLE)
    model = gk.compile(proto, target=target, seed=0x299F31D0_A4093822)
    for run_number in range(2):
        low, high, _, _ = philox_words([np.arange(37), 0, run_number, 0], [0xA4093822, 0x299F31D0])
        np.testing.assert_array_equal(model.run({})["y0"], ((high << 32 | low) >> 12) / 2**52)


def three_runs(target, attributes, **options):
    model = gk.compile(
        node_model("RandomNormal", shape=[300, 333], **attributes)[0], target=target, **options
    )
    return np.stack([model.run({})["y0"] for _ in range(3)])


def test_a_seed_repeats_the_runs_on_any_number_of_threads(target):
    runs = three_runs(target, {}, seed=7, threads=1)
    assert np.mean(runs[0] == runs[1]) < 0.001
    np.testing.assert_array_equal(runs, three_runs(target, {}, seed=7, threads=3))
    assert np.mean(runs == three_runs(target, {}, seed=8)) < 0.001


def test_models_without_a_seed_differ(target):
    assert np.mean(three_runs(target, {}) == three_runs(target, {})) < 0.001


def test_the_seed_of_a_node_is_a_float_and_needs_no_other(target):
    runs = three_runs(target, {"seed": 1.25})
    assert np.mean(runs[0] == runs[1]) < 0.001
    np.testing.assert_array_equal(runs, three_runs(target, {"seed": 1.25}))
    assert np.mean(runs == three_runs(target, {"seed": 1.5})) < 0.001


def test_equal_nodes_are_independent(target):
    proto = parse("(float[N] x) => (a, b) { a = RandomUniformLike(x)  b = RandomUniformLike(x) }")
    first, second = run(proto, {"x": normal(DRAWS)}, target, seed=1)
    assert_frequencies(np.floor(first * 8) * 8 + np.floor(second * 8), [1 / 64] * 64)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_uniform_frequencies(target, dtype):
    result = draw(target, "RandomUniformLike", normal(DRAWS // 10, 10, dtype=dtype), low=-8.0, high=24.0)
    assert (result.dtype, result.shape) == (dtype, (DRAWS // 10, 10))
    assert_frequencies(np.floor(result) + 8, [1 / 32] * 32)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_uniform_never_rounds_up_to_its_upper_bound(target, dtype):
    result = draw(target, "RandomUniformLike", normal(DRAWS, dtype=dtype), low=1.0, high=2.0)
    assert (result.dtype, result.min(), result.max()) == (dtype, 1, np.nextafter(dtype(2), dtype(0)))


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT, TensorProto.DOUBLE])
def test_normal_frequencies(target, dtype):
    result = draw(target, "RandomNormalLike", np.zeros(DRAWS, np.int8), dtype=dtype, mean=3.0, scale=0.5)
    edges = np.arange(1.25, 5, 0.25)
    assert_frequencies(np.digitize(result, edges), np.diff([0, *map(NormalDist(3, 0.5).cdf, edges), 1]))


def test_bernoulli_frequencies(target):
    chances = np.float32([0, 0.1, 0.75, 1])
    result = draw(target, "Bernoulli", np.tile(chances[:, None], DRAWS), dtype=TensorProto.BOOL)
    assert (result.dtype, result[0].any(), result[3].all()) == (bool, False, True)
    assert_frequencies(result[1], [0.9, 0.1])
    assert_frequencies(result[2], [0.25, 0.75])


def test_dropout_drops_only_in_training(target):
    x = normal(DRAWS)
    proto, feeds = node_model("Dropout", x, np.float32(0.2), np.True_, outputs=2)
    model = gk.compile(proto, target=target, seed=1)
    output, mask = model.run(feeds).values()
    assert_frequencies(mask, [0.2, 0.8])
    assert_close(output, x * mask / 0.8)
    output, mask = model.run(feeds | {"x1": np.float32(5), "x2": np.False_}).values()
    assert mask.all() and np.array_equal(output, x)
    with pytest.raises(gk.InputError, match="Dropout 'node': 'ratio' must be at least 0 and below 1"):
        model.run(feeds | {"x1": np.float32(1)})
    assert_native(model, target)


@pytest.mark.parametrize(("opset", "mask_type"), [(7, np.float32), (10, bool), (13, bool)])
def test_dropout_passes_its_input_on_by_default(target, opset, mask_type):
    output, mask = run_node(target, "Dropout", normal(5), outputs=2, opset=opset)
    assert_close(output, normal(5))
    assert_close(mask, np.ones(5, mask_type))


def test_multinomial_frequencies_at_any_magnitude_and_shape(target):
    proto, _ = node_model("Multinomial", normal(1, 1), symbolic=True, sample_size=DRAWS // 5)
    model = gk.compile(proto, target=target, seed=1)
    for weights in [1, 3], [0, 2, 0, 1, 5, 0], [*range(33)]:
        with np.errstate(divide="ignore"):
            logits = (np.log(weights) + np.reshape([0, 1000, -1000], (3, 1))).astype(np.float32)
        result = model.run({"x0": logits})["y0"]
        assert (result.dtype, result.shape) == (np.int32, (3, DRAWS // 5))
        for row in result:
            assert_frequencies(row, np.divide(weights, sum(weights)))
    assert not model.run({"x0": normal(2, 1)})["y0"].any()
    assert model.run({"x0": normal(0, 4)})["y0"].shape == (0, DRAWS // 5)
    assert_native(model, target)


def test_multinomial_draws_once_for_each_row_by_default(target):
    logits = np.tile(np.float16([0, np.inf, 60000, np.inf]), (DRAWS, 1))
    result = draw(target, "Multinomial", logits, dtype=TensorProto.INT64)
    assert (result.dtype, result.shape) == (np.int64, (DRAWS, 1))
    assert_frequencies(result, [0, 0.5, 0, 0.5])


def test_multinomial_keeps_the_small_weights_that_follow_a_large_one(target):
    logits = np.float32([[0] + [-17] * 500_000])  # Each is too small to change a float32 sum of 1.
    tail = 500_000 * math.exp(-17)
    result = run(*node_model("Multinomial", logits, sample_size=DRAWS), target, seed=1)[0]
    assert_frequencies(result > 0, np.divide([1, tail], 1 + tail))


@pytest.mark.parametrize("row", [[-np.inf, -np.inf], [0, np.nan], []], ids=str)
def test_multinomial_refuses_a_row_with_nothing_to_draw(target, row):
    with pytest.raises(gk.InputError, match="Multinomial 'node'"):
        run_node(target, "Multinomial", np.float32([row]), symbolic=True)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "complaint"),
    [
        ("Multinomial", [normal(3)], {}, r"must be \[batch, classes\]"),
        ("Multinomial", [normal(1, 3)], {"dtype": TensorProto.FLOAT}, "must be int32 or int64"),
        ("Multinomial", [normal(1, 3)], {"sample_size": -1}, "'sample_size' cannot be -1"),
        ("RandomNormal", [], {"shape": [2, -1]}, "no tensor can have the shape"),
        ("RandomUniformLike", [np.int32([1])], {}, "set 'dtype' to a float type"),
        ("Dropout", [normal(3), Const(-0.5), Const(True)], {}, "'ratio' must be"),
    ],
)
def test_bad_nodes_are_refused(op_type, inputs, attributes, complaint):
    with pytest.raises(gk.ModelError, match=f"{op_type} 'node': .*{complaint}"):
        run_node("ref", op_type, *inputs, **attributes)
