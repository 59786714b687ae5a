"""Launches that become one."""

import numpy as np
import pytest
from support import normal, parse
from support.gpu import OnGpu, gpu_plan
from support.plans import launches

import graphkiln as gk
from graphkiln.planner.ir.printer import print_plan
from graphkiln.targets.gpu.merging import merge_launches
from graphkiln.targets.gpu.target import Tile

pytestmark = pytest.mark.usefixtures("gpu")

GEMMS = "g = MatMul(x, gate)  u = MatMul(x, up)"


def merged(model):
    merge_launches(plan := gpu_plan(model))
    return plan


def kernel_types(model):
    return [type(launch.kernel).__name__ for launch in launches(merged(model))]


def gated(nodes, outputs="y"):
    inputs = "float[n, n] x, float[n, n] other, float[n, n] gate, float[n, n] up"
    return parse(f"({inputs}) => ({outputs}) {{ {nodes} }}")


@pytest.mark.parametrize(
    ("tile", "parts"), [(Tile(16, 32, 16, 4, 2), 1), (Tile(16, 32, 16, 4, 2), 2), (Tile(1, 16, 16, 4, 1), 1)]
)
def test_a_gated_linear_unit_is_one_kernel(tile, parts, only_schedules):
    only_schedules(tile, parts)
    model = gated(f"{GEMMS}  s = Sub(u, g)  y = Mul(s, g)")
    assert kernel_types(model) == ["GemmPair"] and "twin = sum of" in print_plan(merged(model))
    OnGpu(model, atol=1e-3).sweep(n=[0, 19])


def test_a_pair_of_quantised_gemms():
    def weights(name, seed):
        codes = np.random.default_rng(seed).integers(256, size=(5, 2, 16), dtype=np.uint8)
        return {name: codes, f"{name}_scales": normal(5, 2, seed=seed)}

    gemm = "com.microsoft.MatMulNBits<K = 64, N = 5, bits = 4, block_size = 32>"
    graph = f"""(float[m, 64] x) => (y) {{
        g = {gemm}(x, gate, gate_scales)  u = {gemm}(x, up, up_scales)  y = Div(g, u) }}"""
    model = parse(graph, **weights("gate", 1), **weights("up", 2))
    assert kernel_types(model) == ["GemmPair"]
    OnGpu(model, rtol=1e-3).sweep(m=[1, 17])


@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [
        (f"{GEMMS}  y = Sub(u, g)", "y, g"),
        (f"{GEMMS}  t = Transpose(g)  y = Sub(u, t)", "y"),
        (f"{GEMMS}  s = Sub(u, g)  y = MatMul(s, g)", "y"),
        ("g = MatMul(other, gate)  u = MatMul(x, up)  y = Sub(u, g)", "y"),
        ("g = MatMul(x, gate)  u = MatMul(x, g)  y = Sub(u, g)", "y"),
    ],
    ids=["wanted", "transposed", "read later", "another lhs", "an operand"],
)
def test_gemms_that_must_stay_apart(nodes, outputs):
    assert "GemmPair" not in kernel_types(gated(nodes, outputs))
    OnGpu(gated(nodes, outputs), atol=1e-3).sweep(n=[5])


def test_kernels_that_do_not_depend_on_each_other_share_a_launch():
    graph = """(float[m, 9] x, float[n] v) => (y, z, w) {
        s = Softmax(x)  y = MatMul(s, weights)  z = Exp(v)  w = ReduceSum(z) }"""
    model = parse(graph, weights=normal(9, 4))
    assert kernel_types(model)[:2] == ["SideBySide", "Gemm"] and "side by side" in print_plan(merged(model))
    OnGpu(model, atol=1e-4).sweep(m=[0, 131], n=[0, 1, 1100])


@pytest.mark.parametrize(("i", "j", "culprit"), [(9, 0, "first"), (0, 9, "second")])
def test_a_bad_index_names_its_own_member(i, j, culprit):
    graph = (
        "(int64[N] i, int64[M] j) => (a, b) { [first] a = Gather(table, i)  [second] b = Gather(table, j) }"
    )
    source = parse(graph, table=normal(4, 4))
    assert kernel_types(source) == ["SideBySide"]
    with pytest.raises(gk.InputError, match=f"'{culprit}'.* 9 "):
        gk.compile(source, target="gpu").run({"i": np.array([0, i]), "j": np.array([j])})
