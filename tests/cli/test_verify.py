import numpy as np
import pytest
from support import normal

from graphkiln.ops.elementwise import FUNCTIONS

# The nodes are out of order, and the fault passes through a value that a later node also reads.
CHAIN = """(float[N, 4] x) => (y, other) {
    y = Add(d, b)  d = Exp(c)  other = Neg(a)
    a = Abs(x)  b = MatMul(a, w)  [culprit] c = Tanh(b) }"""


@pytest.fixture
def chain(save):
    save(CHAIN, w=normal(4, 4))


@pytest.fixture
def faulty_tanh(monkeypatch):
    """Makes the two targets disagree by 1% on one operator."""
    monkeypatch.setitem(FUNCTIONS, "tanh", (FUNCTIONS["tanh"][0], lambda x: 1.01 * np.tanh(x)))


def test_targets_that_agree(graphkiln, chain):
    status, out, _ = graphkiln("verify model.onnx --batch 3")
    assert status == 0
    assert [line.split()[::2] for line in out.splitlines()[1:]] == [["y", "agrees"], ["other", "agrees"]]


def test_the_first_node_that_differs_is_named(graphkiln, chain, faulty_tanh):
    status, out, _ = graphkiln("verify model.onnx --batch 3")
    _, y, other, verdict, detail = out.splitlines()
    assert status == 1 and "elements differ" in y and other.endswith("agrees")
    assert verdict == "The first node that differs is Tanh 'culprit' (4 of 6)."
    assert detail.startswith("  c: ") and "of 12 elements differ, the first at" in detail


def test_the_pieces_of_the_model_stay_out_of_the_cache(graphkiln, chain, faulty_tanh, monkeypatch, tmp_path):
    monkeypatch.setenv("GRAPHKILN_CACHE", str(tmp_path / "cache"))
    assert graphkiln("verify model.onnx").status == 1
    assert len(list(tmp_path.glob("cache/**/*-variant-*"))) == 1


@pytest.mark.parametrize("flags", ["--rtol 0.05", "--rtol 0 --atol 0.1"])
def test_the_tolerance_can_be_widened(graphkiln, chain, faulty_tanh, flags):
    assert graphkiln(f"verify model.onnx {flags}").status == 0


def test_both_targets_draw_the_same_random_numbers(graphkiln, save):
    save("(float[9] x) => (y) { y = RandomUniformLike(x) }")
    assert graphkiln("verify model.onnx").status == 0
