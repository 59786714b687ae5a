import numpy as np
import pytest
from support import normal, parse
from support.rewrites import Rewritten

from graphkiln.ops import Map

CONSTANTS = {
    "w": normal(4, 4, 3, 3),
    "grouped": normal(4, 2, 3, 3),
    "bias": normal(4),
    "gain": normal(4, seed=1),
    "variance": np.exp(normal(4, seed=2)),
    "by_channel": normal(4, 1, 1),
    "infinite": np.float32([1, np.inf, 1, 1]).reshape(4, 1, 1),
}


def folded(nodes, outputs="y"):
    graph = f"(float[4, 4, 6, 6] x, float[4, 4, 3, 3] fed) => ({outputs}) {{ {nodes} }}"
    return Rewritten(parse(graph, **CONSTANTS), atol=1e-4)


@pytest.mark.parametrize("conv", ["Conv(x, w)", "Conv(x, w, bias)", "Conv<group = 2>(x, grouped, bias)"])
def test_batch_normalisation_leaves_only_a_bias(conv):
    found = folded(f"c = {conv} y = BatchNormalization(c, gain, bias, gain, variance)")
    assert [value.op.function for value in found.values(Map)] == ["add"]


def test_a_scale_and_a_shift_fold_in_any_order():
    found = folded("c = Conv(x, w, bias) s = Add(by_channel, c) y = Mul(by_channel, s)")
    assert (found.fired, len(found.values(Map))) == (["fold_shift", "fold_scale"], 1)


@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [
        ("c = Conv(x, w) y = Mul(c, gain)", "y"),
        ("c = Conv(x, w, bias) y = Add(c, gain)", "y"),
        ("c = Conv(x, w) y = Mul(c, infinite)", "y"),
        ("c = Conv(x, fed) y = Mul(c, by_channel)", "y"),
        ("c = Conv(x, w) y = Mul(c, by_channel)", "y, c"),
        ("c = Conv(x, w, bias) y = Add(c, by_channel)", "y, c"),
        ("c = Conv(x, w) r = Relu(c) y = Mul(r, by_channel)", "y"),
    ],
    ids=["scale by column", "shift by column", "infinite", "fed", "shared", "shared sum", "not linear"],
)
def test_what_cannot_go_into_the_weights_stays(nodes, outputs):
    assert not {"fold_scale", "fold_shift"} & set(folded(nodes, outputs).fired)
