import numpy as np
import pytest
from support import parse
from support.native import Checked
from support.plans import launches, planned

from graphkiln.targets.cpu.kernels.transpose import crossing_loads

GRAPHS = {
    "plain": "(float[m, n] x) => (y) { y = Transpose(x) }",
    "batched": "(float[2, m, 3, n] x) => (y) { y = Transpose<perm = [2, 3, 0, 1]>(x) }",
    "with other operands": """(float[m, n] x, float[m, n] z, float[n, m] r, float[m] c) => (y) {
        a = Mul(x, z) t = Transpose(a) s = Add(t, r) u = Sub(s, c) y = Cast<to = 11>(u)
    }""",
    "padded": "(float[m, n] x) => (y) { p = Pad(x, pads, fill) y = Transpose(p) }",
}


@pytest.mark.parametrize("name", GRAPHS)
def test_tiles_of_any_size(isa, name):
    model = parse(GRAPHS[name], pads=np.array([1, 9, 3, 2]), fill=np.float32(7))
    assert crossing_loads(launches(planned(model))[-1].kernel)
    Checked(model).sweep(m=[0, 1, 7, 16, 37], n=[0, 1, 8, 17, 50])


def test_every_bit_of_a_nan_is_kept(isa):
    x = np.random.default_rng(0).integers(0x7F800001, 0x7FFFFFFF, (19, 21), np.uint32).view(np.float32)
    y = Checked(parse(GRAPHS["plain"])).native.run({"x": x})["y"]
    np.testing.assert_array_equal(y.view(np.uint32), x.T.view(np.uint32))


def test_a_short_axis_is_not_worth_a_tile():
    model = parse("(float[3, n] x) => (y) { y = Transpose(x) }")
    assert not crossing_loads(launches(planned(model))[-1].kernel)


def test_a_tile_whose_later_lanes_all_lie_in_the_padding(isa):
    graph = "(float[w, 4, 8] x) => (y) { t = Transpose<perm = [1, 2, 0]>(x) y = Pad(t, pads) }"
    Checked(parse(graph, pads=np.array([0, -1, 1, 0, 2, 0]))).sweep(w=[7, 20])


def test_a_wide_vector_whose_later_lanes_all_lie_in_the_padding(isa):
    graph = "(float[h, 7] x) => (y) { p = Pad(x, pads) y = Exp(p) }"
    Checked(parse(graph, pads=np.array([1, 0, 1, 25]))).sweep(h=[1, 3])
