import numpy as np
import pytest
from support import parse
from support.rewrites import Rewritten

from graphkiln.ops import Map, Normalize, Softmax

NUMBERS = {
    "one": 1,
    "two": 2,
    "three": 3,
    "half": 0.5,
    "tiny": 1e-3,
    "root": 2**0.5,
    "inverse_root": 0.5**0.5,
}

SOFTMAX = "m = ReduceMax(x, last) s = Sub(x, m) e = Exp(s) t = ReduceSum(e, last) y = Div(e, t)"
LAYER_NORM = """m = ReduceMean(x, last) c = Sub(x, m) s = Pow(c, two) v = ReduceMean(s, last)
    e = Add(v, tiny) d = Sqrt(e) y = Div(c, d)"""
RMS_NORM = (
    "s = Mul(x, x) v = ReduceMean(s, last) e = Add(tiny, v) d = Sqrt(e) r = Reciprocal(d) y = Mul(r, x)"
)
GELU = "a = Div(x, root) e = Erf(a) s = Add(e, one) p = Mul(x, s) y = Mul(p, half)"


def recognised(nodes, shape="n, n"):
    numbers = {name: np.float32(number) for name, number in NUMBERS.items()}
    graph = f"(float[{shape}] x, float[{shape}] z) => (y) {{ {nodes} }}"
    return Rewritten(parse(graph, first=[0], last=[1], **numbers))


def changed(nodes, old, new):
    assert old in nodes
    return nodes.replace(old, new)


@pytest.mark.parametrize("shape", ["4, 4", "n, n"])
@pytest.mark.parametrize(
    ("nodes", "op"),
    [
        (SOFTMAX, Softmax((1,))),
        (changed(SOFTMAX, "last", "first"), Softmax((0,))),
        (LAYER_NORM, Normalize((1,), float(np.float32(1e-3)))),
        (RMS_NORM, Normalize((1,), float(np.float32(1e-3)), centered=False)),
        (GELU, Map("gelu")),
        ("a = Mul(inverse_root, x) e = Erf(a) s = Add(one, e) h = Mul(half, x) y = Mul(h, s)", Map("gelu")),
        (changed(GELU, "p = Mul(x, s) y = Mul(p, half)", "h = Div(s, two) y = Mul(x, h)"), Map("gelu")),
    ],
)
def test_the_primitives_become_one_op(nodes, op, shape):
    assert [instruction.op for instruction in recognised(nodes, shape).module.instructions] == [op]


@pytest.mark.parametrize(
    ("rewrite", "nodes"),
    [
        ("softmax", changed(SOFTMAX, "ReduceSum(e, last)", "ReduceSum(e, first)")),
        ("softmax", changed(SOFTMAX, "ReduceMax(x", "ReduceMax(z")),
        ("softmax", changed(SOFTMAX, "ReduceMax", "ReduceMin")),
        ("softmax", changed(SOFTMAX, "ReduceSum(e", "ReduceSum(z")),
        ("softmax", changed(SOFTMAX, "ReduceSum(", "ReduceSum<keepdims = 0>(")),
        ("normalize", changed(LAYER_NORM, "ReduceMean(s", "ReduceSum(s")),
        ("normalize", changed(LAYER_NORM, "ReduceMean(s", "ReduceMean<keepdims = 0>(s")),
        ("normalize", changed(LAYER_NORM, "Div(c, d)", "Div(x, d)")),
        ("normalize", changed(RMS_NORM, "Reciprocal(d)", "Div(two, d)")),
        ("gelu", changed(GELU, "Div(x, root)", "Div(x, two)")),
        ("gelu", changed(GELU, "Div(x, root)", "Div(z, root)")),
        ("gelu", changed(GELU, "Add(e, one)", "Add(e, two)")),
        ("gelu", changed(GELU, "Mul(p, half)", "Mul(p, three)")),
    ],
)
def test_a_near_miss_is_left_alone(rewrite, nodes):
    assert rewrite not in recognised(nodes).fired


def test_gelu_is_found_with_the_constants_of_a_float16_model():
    numbers = {name: np.float16(number) for name, number in NUMBERS.items()}
    assert "gelu" in Rewritten(parse(f"(float16[n] x) => (y) {{ {GELU} }}", **numbers)).fired


def test_a_mean_along_another_axis_is_not_taken_for_the_centring():
    (value,) = recognised(changed(LAYER_NORM, "ReduceMean(x, last)", "ReduceMean(x, first)")).values(
        Normalize
    )
    assert not value.op.centered
