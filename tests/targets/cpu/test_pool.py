"""Threads, callers and processes."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import normal, parse
from support.native import made_up_feeds

import graphkiln as gk

EVERY_KERNEL = parse(
    """(float[n, 8, w] x) => (total, columns, attended, running, largest, order, counted) {
        mapped = Conv<pads = [1, 1]>(x, filters)
        rows = Transpose<perm = [0, 2, 1]>(mapped)
        projected = MatMul(rows, weights)
        normalized = LayerNormalization(projected, gain)
        scores = MatMul(normalized, mapped)
        shares = Softmax(scores)
        attended = MatMul(shares, rows)
        total = ReduceSum(attended)
        columns = ReduceSum(attended, leading)
        running = CumSum(attended, one)
        largest, order = TopK(attended, few)
        counted = ScatterElements<axis = 2, reduction = "add">(running, order, largest)
    }""",
    filters=normal(24, 8, 3) / 5,
    weights=normal(24, 24),
    gain=normal(24),
    leading=[0, 1],
    one=1,
    few=[3],
)


def bits(model, n, w):
    return [array.tobytes() for array in model.run(made_up_feeds(model, n=n, w=w)).values()]


@pytest.fixture(scope="module")
def model():
    return gk.compile(EVERY_KERNEL, threads=2)


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_any_number_of_threads_gives_the_same_bits(model, threads):
    other = gk.compile(EVERY_KERNEL, threads=threads)
    for sizes in [(1, 1), (1, 701), (37, 131)]:
        assert bits(other, *sizes) == bits(model, *sizes)


def test_callers_at_once_get_what_each_would_alone(model):
    calls = [(1, 3), (5, 131), (2, 300), (9, 40)]
    alone = [bits(model, *sizes) for sizes in calls]
    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(lambda sizes: bits(model, *sizes), calls * 15)) == alone * 15


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_and_compiles_without_the_threads_of_its_parent(model):
    expected = bits(model, 5, 131)

    def child():
        assert bits(model, 5, 131) == expected
        fresh = gk.compile(parse("(float[n] x) => (y) { y = Neg(x) }"), threads=3)
        assert (fresh.run({"x": np.ones(1 << 20, np.float32)})["y"] == -1).all()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(300)
    assert process.exitcode == 0
    assert bits(model, 5, 131) == expected
