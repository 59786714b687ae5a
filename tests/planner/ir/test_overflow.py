"""Chains of views whose composed index would not fit in 64 bits."""

import re

import numpy as np
import pytest
from support import assert_close, normal, parse
from support.gpu import gpu_plan, unbuilt
from support.plans import kinds, launches, planned

import graphkiln as gk
from graphkiln.ir.size import Symbol, evaluate, index_symbol
from graphkiln.ir.types import FLOAT32
from graphkiln.planner.fusion import inlining
from graphkiln.planner.ir.expressions import Load, Store
from graphkiln.planner.ir.kernels import LoopNest
from graphkiln.planner.ir.overflow import INDEX_LIMIT, MAX_ELEMENTS, launch_bounds
from graphkiln.planner.lower import builder

READERS = {
    "Identity(v)": lambda v: v,
    "MatMul(weights, v)": lambda v: np.float32([[1, 2]]) @ v,
    "Gather<axis = 1>(v, some)": lambda v: v[:, [5, -1, 0]],
    "CumSum(v, zero)": lambda v: v.cumsum(0),
}


def shuffles(count, reader="Identity(v)", length="T"):
    steps = "".join(
        f"r{n} = Reshape(v{n}, thirds) t{n} = Transpose<perm = [0, 2, 1]>(r{n}) "
        f"v{n + 1} = Reshape(t{n}, flat) "
        for n in range(count)
    )
    graph = f"(float[2, {length}] v0) => (y) {{ {steps} v = Identity(v{count}) y = {reader} }}"
    constants = {"thirds": [0, 3, -1], "flat": [0, -1], "some": [5, -1, 0], "zero": 0}
    return parse(graph, weights=np.float32([[1, 2]]), **constants)


def shuffled(x, count):
    for _ in range(count):
        x = x.reshape(2, 3, -1).transpose(0, 2, 1).reshape(2, -1)
    return x


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("count", [3, 6, 25])
def test_a_chain_of_shuffles(count, reader):
    model = gk.compile(shuffles(count, reader))
    for length in 6, 1998, 300_003:
        x = normal(2, length)
        assert_close(model.run({"v0": x})["y"], READERS[reader](shuffled(x, count)))
    assert model.stats.compilations == 1


def test_a_chain_of_shuffles_of_a_fixed_length():
    x = normal(2, 300_003)
    assert_close(gk.compile(shuffles(9, length=300_003)).run({"v0": x})["y"], shuffled(x, 9))


@pytest.mark.parametrize(("length", "declared"), [(4998, "T"), (150_003, 150_003)])
def test_a_chain_of_shuffles_on_a_gpu(gpu, length, declared):
    x = normal(2, length)
    model = gk.compile(shuffles(7, length=declared), target="gpu")
    assert_close(model.run({"v0": x})["y"], shuffled(x, 7))


@pytest.mark.parametrize("length", ["T", 300_003])
def test_a_launch_that_would_overflow_is_refused_even_if_the_planner_lets_it_through(monkeypatch, length):
    for module in inlining, builder:
        monkeypatch.setattr(module, "is_composable", lambda value, index: True)
    with pytest.raises(gk.InputError, match="too large for 64 bits"):
        gk.compile(shuffles(6, length=length)).run({"v0": normal(2, 300_003)})


@pytest.mark.parametrize("length", [3_000_003, 30_000_003, 3_000_000_003])
def test_a_gpu_is_given_no_constant_beyond_64_bits(length):
    kernels = gpu_plan(shuffles(5, length=length)).kernels
    sources = [version.code.source for kernel in kernels for version in unbuilt(kernel)]
    assert max(int(number) for number in re.findall(r"\d+", "".join(sources))) <= 2**63


def test_one_shuffle_is_not_stored():
    assert kinds(planned(shuffles(1, "Relu(v)"))) == ["pointwise"]


@pytest.mark.parametrize("reader", READERS)
def test_no_launch_is_refused_for_a_tensor_that_fits_in_memory(reader):
    for launch in launches(planned(shuffles(7, reader))):
        for bound in launch_bounds(launch.kernel):
            assert evaluate(bound, lambda _: MAX_ELEMENTS // 2) < INDEX_LIMIT


def test_a_dividend_is_bounded_before_the_launch_and_a_plain_offset_is_not():
    n = Symbol("n")
    i = index_symbol("i", n)

    def worst(offset):
        copy = Store(FLOAT32, 1, i, Load(FLOAT32, 0, offset, (), ()), (), ())
        found = launch_bounds(LoopNest(copy, (i,), (), True))
        return max((evaluate(bound, lambda _: 2**22) for bound in found), default=0)

    assert worst((i * n * n) // 7 - i) >= INDEX_LIMIT
    assert worst(i * n * n) == 0
