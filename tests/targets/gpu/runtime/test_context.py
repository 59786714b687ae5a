"""The walk through a plan, held to the reference target."""

import gc
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, normal, parse

import graphkiln as gk
from graphkiln.targets.gpu.runtime.device import open_device

pytestmark = pytest.mark.usefixtures("gpu")

LAYERS = parse(
    "(float[N, 8] x) => (y, s) { p = MatMul(x, w)  s = Softmax(p)  q = MatMul(s, w)  y = Add(q, x) }",
    w=normal(8, 8),
)
LOOKUP = parse(
    """(int64[N] i, int64[N] j) => (y) {
        [first] a = Gather(table, i)  s = Softmax(a)  p = MatMul(s, table)  [second] y = Gather(p, j) }""",
    table=normal(4, 4),
)


def agrees(source, *calls):
    """Each call is made three times: launch by launch, while it is captured, and as a replay."""
    model, reference = gk.compile(source, target="gpu"), gk.compile(source, target="ref")
    for feeds in calls * 3:
        actual, expected = model.run(feeds), reference.run(feeds)
        for name in expected:
            assert_close(actual[name], expected[name])
    return model


def test_one_compilation_serves_every_shape():
    model = agrees(LAYERS, *({"x": normal(n, 8)} for n in (3, 0, 70, 1)))
    assert (model.stats.compilations, model.stats.host_steps) == (1, 0)
    assert model.stats.arena_bytes % 256 == 0


def test_results_belong_to_the_caller():
    model, x = gk.compile(LAYERS, target="gpu"), normal(3, 8)
    first = model.run({"x": x})["y"]
    kept, buffer = first.copy(), np.empty((3, 8), np.float32)
    assert model.run({"x": -x}, into={"y": buffer})["y"] is buffer
    assert_close(buffer, gk.compile(LAYERS, target="ref").run({"x": -x})["y"])
    np.testing.assert_array_equal(first, kept)


def test_outputs_that_no_kernel_computes():
    graph = "(float[N] x) => (same, again, fixed, shape) { same = Identity(x)  again = Identity(x)"
    agrees(parse(graph + " fixed = Identity(c)  shape = Shape(x) }", c=normal(2)), {"x": normal(3)})


def test_a_constant_that_is_read_backwards():
    graph = "(float[7] x) => (y) { back = Slice(c, last, before, zero, last)  y = Add(x, back) }"
    agrees(parse(graph, c=normal(7), last=[-1], before=[-99], zero=[0]), {"x": normal(7)})


def test_sizes_that_come_from_data():
    graph = "(float[N] x) => (y) { r = Relu(x)  at = NonZero(r)  g = Gather(x, at)  y = Exp(g) }"
    agrees(parse(graph), {"x": normal(5)}, {"x": -abs(normal(4))}, {"x": normal(300)})
    source = parse("(int64[1] n) => (y) { c = ConstantOfShape(n)  y = Exp(c) }")
    with pytest.raises(gk.InputError, match="ConstantOfShape"):
        agrees(source, {"n": np.array([3])}).run({"n": np.array([-1])})


def test_a_branch_on_data():
    graph = """(float[N] x) => (y) {
        total = ReduceSum<keepdims = 0>(x)  c = Greater(total, zero)
        y = If(c) <then_branch = a () => (p) { p = Exp(x) },
                   else_branch = b () => (q) { q = Concat<axis = 0>(x, x) }> }"""
    agrees(parse(graph, zero=np.float32(0)), {"x": abs(normal(3))}, {"x": -abs(normal(3))})


def test_a_loop_whose_results_outgrow_their_block():
    graph = """(int64 n, float[N] x) => (y, rows, negated) {
        y, rows = Loop(n, "", x) <body = b (int64 i, bool c, float[N] v) => (d, w, row) {
            d = Identity(c)  f = Cast<to = 1>(i)  w = Add(v, f)  row = Neg(w) }>
        negated = Neg(rows) }"""
    agrees(parse(graph), *({"n": np.array(n), "x": normal(40)} for n in (0, 5)))


def test_an_operator_without_a_kernel_runs_on_the_host():
    graph = "(float[N, 3, 3] x) => (y, text) { t = Tanh(x)  d = Det(t)  y = Exp(d)  i = Cast<to = 7>(y)"
    model = agrees(parse(graph + " text = Cast<to = 8>(i) }"), {"x": normal(2, 3, 3)}, {"x": normal(9, 3, 3)})
    assert model.stats.host_steps == 2 and model.stats.native_steps >= 2


@pytest.mark.parametrize(("i", "j", "culprit"), [(9, 0, "first"), (0, 9, "second"), (9, 9, "first")])
def test_a_bad_index_names_its_node_and_does_no_lasting_harm(i, j, culprit):
    good = {"i": np.array([1, 2]), "j": np.array([1, 0])}
    model = agrees(LOOKUP, good)
    before = model.run(good)["y"]
    with pytest.raises(gk.InputError, match=f"'{culprit}'.* 9 "):
        model.run({"i": np.array([i, 0]), "j": np.array([j, 0])})
    np.testing.assert_array_equal(model.run(good)["y"], before)


def test_running_out_of_memory():
    source = parse("(int64[1] n) => (y) { c = ConstantOfShape(n)  y = Exp(c) }")
    model = gk.compile(source, target="gpu")
    with pytest.raises(gk.InputError, match=r"GPU is out of memory.* 17,592,186,044,416 bytes"):
        model.run({"n": np.array([2**42])})
    assert model.run({"n": np.array([2])})["y"].tolist() == [1, 1]


def test_many_callers():
    model, feeds = gk.compile(LAYERS, target="gpu"), [{"x": normal(n, 8)} for n in (1, 2, 3, 2, 1, 2)]
    with ThreadPoolExecutor(3) as pool:
        for results, each in zip(list(pool.map(model.run, feeds)), feeds):
            np.testing.assert_array_equal(results["y"], model.run(each)["y"])


def test_a_model_gives_all_its_memory_back(monkeypatch):
    driver, held = open_device().driver, set()
    allocate, free = driver.allocate, driver.free
    monkeypatch.setattr(driver, "allocate", lambda count: held.add(address := allocate(count)) or address)
    monkeypatch.setattr(driver, "free", lambda address: held.discard(address) or free(address))
    model = agrees(LAYERS, *({"x": normal(n, 8)} for n in (1, 20, 40)))
    assert held
    del model
    gc.collect()
    assert not held


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_what_to_do():
    def child():
        with pytest.raises(gk.UnsupportedError, match="spawn"):
            model.run({"x": normal(1, 8)})

    model = agrees(LAYERS, {"x": normal(1, 8)})
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
