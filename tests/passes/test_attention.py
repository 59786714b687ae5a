import numpy as np
import pytest
from support import normal, parse
from support.rewrites import Rewritten

from graphkiln.ops import Attention, MatMul

SCORES = "s = MatMul(q, k)"
FINISH = "w = Softmax(t) y = MatMul(w, v)"
ZEROING_NAN = f"{SCORES} t = Add(s, mask) p = Softmax(t) n = IsNaN(p) w = Where(n, zero, p) y = MatMul(w, v)"


def fused(nodes, outputs="y", shape="b, 4, 4, 4", element="float", **keywords):
    inputs = ", ".join(f"{element}[{shape}] {name}" for name in "qkv")
    graph = f"({inputs}, {element}[4, 4] mask, {element}[4] by_key) => ({outputs}) {{ {nodes} }}"
    constants = {
        "zero": np.array(0, "f2" if element == "float16" else "f4"),
        "third": np.float32(1 / 3),
        "flat": [-1, 4, 4],
        "heads": [-1, 4, 4, 4],
    }
    return Rewritten(parse(graph, **constants), **keywords)


@pytest.mark.parametrize(
    "nodes",
    [
        f"t = MatMul(q, k) {FINISH}",
        f"{SCORES} d = Div(s, third) t = Add(by_key, d) {FINISH}",
        f"a = Mul(q, third) c = Mul(third, k) s = MatMul(a, c) m = Add(s, mask) t = Add(m, by_key) {FINISH}",
        f"a = Reshape(q, flat) c = Reshape(k, flat) s = MatMul(a, c) t = Reshape(s, heads) {FINISH}",
        ZEROING_NAN,
    ],
    ids=["bare", "scaled scores", "scaled operands and two masks", "heads in the batch", "zeroing NaN"],
)
def test_each_spelling_becomes_attention(nodes):
    found = fused(nodes)
    assert (len(found.values(Attention)), found.values(MatMul)) == (1, [])


def test_a_float16_model_that_zeroes_nan_becomes_attention():
    found = fused(ZEROING_NAN, element="float16", rtol=1e-2, atol=1e-2)
    assert [value.op.zero_rows for value in found.values(Attention)] == ["undefined"]


def test_a_scale_from_before_the_heads_were_split_joins_the_attention():
    found = fused(f"a = Mul(q, third) c = Transpose<perm = [0, 2, 1, 3]>(a) t = MatMul(c, k) {FINISH}")
    assert [value.op.scale for value in found.values(Attention)] == [pytest.approx(1 / 3)]


@pytest.mark.parametrize("shape", ["4, 4", "4, 4, 4", "b, 4, 4, 4, 4"])
def test_any_number_of_batch_axes(shape):
    assert fused(f"{SCORES} t = Add(s, mask) {FINISH}", shape=shape).values(Attention)


@pytest.mark.parametrize(
    ("nodes", "row"), [(ZEROING_NAN, 0), (f"{SCORES} t = Add(s, mask) {FINISH}", np.nan)]
)
def test_a_fully_masked_row_keeps_its_meaning(nodes, row):
    mask = normal(4, 4)
    mask[2] = -np.inf
    np.testing.assert_array_equal(fused(nodes, given={"mask": mask}).results[0][:, :, 2], row)


def test_no_keys_give_an_empty_sum():
    graph = f"(float[3, 4] q, float[4, n] k, float[n, 4] v) => (y) {{ t = MatMul(q, k) {FINISH} }}"
    found = Rewritten(parse(graph), size=0)
    assert found.values(Attention)
    assert not found.results[0].any()


@pytest.mark.parametrize(
    ("nodes", "keywords"),
    [
        ("t = MatMul(q, k) w = Softmax<axis = 2>(t) y = MatMul(w, v)", {}),
        ("t = MatMul(q, k) w = Softmax(t) y = MatMul(v, w)", {}),
        (f"{SCORES} t = Mul(s, mask) {FINISH}", {}),
        (f"{SCORES} m = Add(s, mask) t = Mul(m, third) {FINISH}", {}),
        (f"t = MatMul(q, k) {FINISH}", {"outputs": "y, w"}),
        (f"t = MatMul(q, k) {FINISH}", {"outputs": "y, t"}),
        (f"t = MatMul(q, k) {FINISH}", {"element": "double"}),
        (ZEROING_NAN.replace("zero", "third"), {}),
    ],
    ids=[
        "other axis",
        "swapped",
        "multiplied",
        "scaled mask",
        "weights wanted",
        "scores wanted",
        "double",
        "not zero",
    ],
)
def test_a_near_miss_is_left_alone(nodes, keywords):
    assert not fused(nodes, **keywords).values(Attention)
