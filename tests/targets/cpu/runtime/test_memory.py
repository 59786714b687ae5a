"""A call that the system would grant, and then kill the process for."""

import numpy as np
import pytest
from support import parse

import graphkiln as gk
from graphkiln.system import memory

SQUARE = "t = Transpose(x) p = MatMul(x, t)"
GREEDY = {
    "an output": f"=> (p) {{ {SQUARE} }}",
    "the arena": f"=> (y) {{ {SQUARE} r = CumSum(p, zero) y = ReduceMax(r) }}",
    "a size from data": """=> (y) {
        top = ReduceMax(x, both) i = Cast<to = 7>(top) s = Shape(x) grown = Add(s, i)
        flat = Reshape(grown, all) n = Gather(flat, rows) e = Expand(top, n) y = Neg(e)
    }""",
}


@pytest.mark.parametrize("graph", GREEDY.values(), ids=GREEDY)
def test_it_is_refused_and_the_next_is_served(monkeypatch, graph):
    model = gk.compile(parse(f"(float[n, 1] x) {graph}", zero=0, both=[0, 1], all=[-1], rows=[0, 0]))
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**8)
    with pytest.raises(gk.InputError, match=r"takes [\d,]{11} bytes, which is more memory"):
        model.run({"x": np.ones((6000, 1), np.float32)})
    assert all(array.size for array in model.run({"x": np.ones((6, 1), np.float32)}).values())


def test_outputs_that_fit_one_by_one_do_not_fit_together(monkeypatch):
    model = gk.compile(parse(f"(float[n, 1] x) => (p, q) {{ {SQUARE} q = Add(x, t) }}"))
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**8)
    with pytest.raises(gk.InputError, match="takes 128,000,000 bytes"):
        model.run({"x": np.ones((4000, 1), np.float32)})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_feed_that_is_too_large_to_copy(target, dtype):
    model = gk.compile(parse("(float[n] x) => (y) { y = ReduceMax(x) }"), target=target)
    with pytest.raises(gk.InputError, match="more memory than there is"):
        model.run({"x": np.broadcast_to(dtype(1), 2**50)})
