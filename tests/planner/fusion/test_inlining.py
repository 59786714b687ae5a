"""Which kernels a graph becomes."""

import numpy as np
import pytest
from support import normal, parse
from support.native import Checked
from support.plans import kinds, launches, planned

from graphkiln.planner.ir.printer import print_plan

CONSTANTS = {"w": normal(16, 16), "v": normal(16, 16, seed=1), "c": normal(16), "first": [0], "last": [1]}


def rows(nodes, outputs="y"):
    return parse(f"(float[m, 16] x, float[m, 16] z, int64[m] at) => ({outputs}) {{ {nodes} }}", **CONSTANTS)


@pytest.mark.parametrize(
    ("nodes", "kernels"),
    [
        ("a = Add(x, c) e = Exp(a) s = Sub(e, z) y = Mul(s, e)", ["pointwise"]),
        ("t = Transpose(x) r = Flatten<axis = 0>(t) y = Tanh(r)", ["pointwise"]),
        ("g = Gather(w, at) s = Add(g, x) y = LayerNormalization(s, c, c)", ["reduce"]),
        ("d = Sub(x, z) a = Abs(d) s = ReduceSum(a, last) y = Sqrt(s)", ["reduce"]),
        ("s = Add(x, z) y = Softmax(s)", ["reduce"]),
        ("p = MatMul(x, w) a = Add(c, p) g = Gelu(a) y = Add(g, z)", ["matmul"]),
        ("p = MatMul(x, w) s = Sigmoid(p) g = Mul(p, s) y = Cast<to = 10>(g)", ["matmul"]),
        ("p = MatMul(x, w) y = Transpose(p)", ["matmul", "pointwise"]),
        ("p = MatMul(x, w) q = MatMul(z, v) y = Add(p, q)", ["matmul", "matmul"]),
        ("p = Gemm(x, w, c) s = Add(p, z) y = LayerNormalization(s, c)", ["matmul", "reduce"]),
        ("a = Exp(x) b = Neg(z) y = Concat<axis = 1>(a, b)", ["pointwise", "pointwise"]),
    ],
)
def test_what_fuses(nodes, kernels):
    assert kinds(planned(rows(nodes))) == kernels


@pytest.mark.parametrize(
    ("nodes", "outputs", "kernels"),
    [
        ("e = Exp(x) y = Add(e, z) u = Mul(e, z)", "y, u", ["pointwise"] * 3),
        ("e = Exp(x) y = MatMul(e, w)", "y", ["pointwise", "matmul"]),
        ("p = MatMul(x, w) y = Relu(p)", "y, p", ["matmul", "pointwise"]),
        ("p = MatMul(x, w) s = ReduceMax(z, last) y = Mul(p, s)", "y", ["reduce", "matmul"]),
        ("s = ReduceMax(x, last) t = Transpose(s) y = Sub(s, t)", "y", ["reduce", "pointwise"]),
        ("f = Cast<to = 1>(at) e = Tanh(f) u = Unsqueeze(e, last) y = Add(x, u)", "y", ["pointwise"] * 2),
    ],
    ids=[
        "two readers",
        "read by a product",
        "product wanted",
        "fold in an epilogue",
        "both ways",
        "repeated",
    ],
)
def test_work_is_stored_rather_than_repeated(nodes, outputs, kernels):
    assert kinds(planned(rows(nodes, outputs))) == kernels
    Checked(rows(nodes, outputs)).sweep(m=[16])


def test_a_product_that_meets_its_own_transpose_is_stored_first():
    Checked(
        parse("(float[16, 16] x) => (y) { p = MatMul(x, w) t = Transpose(p) y = Sub(p, t) }", **CONSTANTS)
    ).at()


def test_constant_weights_are_packed_once_and_fed_ones_in_each_run():
    plan = planned(rows("p = MatMul(x, w) y = MatMul(p, w)"))
    assert len({buffer for step in plan.steps for buffer in step.buffers if buffer.kind == "packed"}) == 1
    assert kinds(planned(rows("t = Transpose(z) y = MatMul(x, t)"))) == ["pointwise", "matmul"]


def test_an_image_changes_its_layout_once_each_way_however_many_convolutions_follow():
    graph = """(float[n, 16, h, w] x) => (y) {
        a = Conv(x, k, c) r = Relu(a)
        p = MaxPool<kernel_shape = [2, 2]>(r)
        b = Conv(p, k) n = BatchNormalization(b, c, c, c, one) s = Add(n, p) y = Relu(s)
    }"""
    plan = planned(parse(graph, k=normal(16, 16, 1, 1), c=normal(16), one=np.ones(16, np.float32)))
    assert kinds(plan) == ["pointwise", "conv", "reduce", "conv", "pointwise"]
    assert {origin.op_type for origin in launches(plan)[-2].origins} >= {
        "Conv",
        "BatchNormalization",
        "Add",
        "Relu",
    }


def test_the_parts_of_a_concatenation_are_made_inside_it():
    graph = """(float[n, 8, h, w] x) => (y) {
        a = Conv(x, first)  b = Conv(x, second)  both = Concat<axis = 1>(a, b)  y = Conv(both, last) }"""
    weights = {"first": normal(16, 8, 1, 1), "second": normal(24, 8, 1, 1), "last": normal(8, 40, 1, 1)}
    assert kinds(planned(parse(graph, **weights))) == ["pointwise", "conv", "conv", "conv", "pointwise"]


def test_equal_work_on_different_tensors_is_one_kernel():
    plan = planned(rows("p = MatMul(x, w) a = Relu(p) q = MatMul(a, v) y = Relu(q)"))
    assert len({launch.kernel for launch in launches(plan)}) == 1


@pytest.mark.parametrize(("link", "length"), [("Neg({})", 700), ("Gather(table, {})", 200)])
def test_a_long_chain_is_cut_before_it_exhausts_the_stack(link, length):
    nodes = " ".join(f"x{n + 1} = {link.format(f'x{n}')}" for n in range(length))
    model = parse(f"(int64[n] x0) => (x{length}) {{ {nodes} }}", table=[1, 2, 0])
    Checked(model).run({"x0": np.array([0, 1, 2])})


def test_a_plan_prints_its_loops_and_bodies():
    text = print_plan(planned(rows("p = MatMul(x, w) r = Relu(p) y = Softmax(r)")))
    for part in ("matmul for m < m", "# MatMul, Relu", "max(acc, 0)", "add over", "takes 64*m bytes"):
        assert part in text
