import itertools

import numpy as np
import pytest
from support import normal, parse
from support.native import Checked
from support.plans import kinds, launches, planned

from graphkiln.ir.size import Symbol, evaluate
from graphkiln.ir.types import UINT8
from graphkiln.planner.ir.plan import Buffer, Jump, Label, Launch, Plan
from graphkiln.planner.memory import plan_memory
from graphkiln.runtime.model import Model
from graphkiln.runtime.options import Options
from graphkiln.storage.files import ModelFiles

SYMBOLS = Symbol("m"), Symbol("n")


def touching(*buffers):
    return Launch(None, buffers, (), ())


def extents(plan, sizes):
    """Where each buffer of the arena starts and ends, by the rule that `Plan.arena` states."""
    found = {}
    for buffer, beneath in plan.arena.items():
        start = max((found[other][1] for other in beneath), default=0)
        found[buffer] = start, start + evaluate(buffer.bytes, dict(zip(SYMBOLS, sizes)).get)
    return found


def are_apart(plan, first, second, sizes=(1, 1)):
    if first.kind == "growable":
        return plan.blocks[first] != plan.blocks[second]
    (start, end), (other_start, other_end) = map(extents(plan, sizes).get, (first, second))
    return max(start, other_start) >= min(end, other_end)


@pytest.mark.parametrize("kind", ["arena", "growable"])
@pytest.mark.parametrize("seed", range(8))
def test_buffers_that_are_alive_together_never_overlap_at_any_sizes(kind, seed):
    rng, (m, n) = np.random.default_rng(seed), SYMBOLS
    counts = [1, 100, m, n, 7 * m, m * n, n * n, m // 8]
    lives = {
        Buffer(kind, UINT8, counts[rng.integers(len(counts))]): (first, first + rng.integers(1, 9))
        for first in rng.integers(0, 20, 24)
    }
    plan = Plan([], [], [touching(*(b for b, life in lives.items() if time in life)) for time in range(30)])
    plan_memory(plan)
    for (one, (first, last)), (other, (other_first, other_last)) in itertools.combinations(lives.items(), 2):
        if first <= other_last and other_first <= last:
            for sizes in [(1, 1), (60, 60), (1, 5000), (5000, 1)]:
                assert are_apart(plan, one, other, sizes)


@pytest.mark.parametrize("kind", ["arena", "growable"])
def test_what_a_loop_reads_and_what_is_returned_stay_alive(kind):
    outer, inner, later = (Buffer(kind, UINT8, 64) for _ in range(3))
    start = Label()
    looping = Plan(
        [], [], [touching(outer), start, touching(outer), touching(inner), Jump(start), touching(later)]
    )
    plan_memory(looping)
    assert are_apart(looping, outer, inner)
    assert not are_apart(looping, outer, later)

    returning = Plan([], [(outer, None)], [touching(outer), touching(later)])
    plan_memory(returning)
    assert are_apart(returning, outer, later)


def test_a_chain_of_any_length_needs_room_for_two_tensors():
    nodes = " ".join(f"x{n + 1} = MatMul(x{n}, w)" for n in range(12))
    model = Checked(parse(f"(float[m, 16] x0) => (x12) {{ {nodes} }}", w=normal(16, 16) / 4))
    for rows in (1, 60, 1000):
        model.at(m=rows)
        assert model.native.stats.arena_bytes == 2 * rows * 16 * 4


def test_results_hold_where_sizes_are_far_from_the_typical():
    """Tensors of m, n and m * n elements take each other's places."""
    graph = """(int64[m, 1] x, int64[1, n] z) => (y) {
        a = CumSum(x, down) b = CumSum(z, across) c = Add(a, b) d = CumSum(c, across)
        e = CumSum(a, down) f = CumSum(b, across) g = Mul(e, f) h = CumSum(g, down) y = Sub(d, h)
    }"""
    model = Checked(parse(graph, down=0, across=1))
    model.sweep(m=[0, 1, 3000], n=[1, 70])
    model.sweep(m=[1], n=[3000])


SCATTER = (
    "(float[n] cache, int64[k] at, float[k] new) => ({}) {{ grown = ScatterElements(cache, at, new) {} }}"
)


def test_a_donated_input_is_updated_in_place():
    plan = planned(parse(SCATTER.format("grown", "")), donations={0: 0})
    assert kinds(plan) == ["scatter"]
    assert plan.outputs[0][0] is plan.inputs[0]


@pytest.mark.parametrize(
    ("graph", "donations"),
    [
        (SCATTER.format("grown", ""), None),
        (SCATTER.format("grown, old", "old = Neg(cache)"), {0: 0}),
        (SCATTER.format("grown, cache", ""), {0: 0}),
        (SCATTER.format("grown", "").replace("at, new", "at, cache").replace("[n]", "[k]"), {0: 0}),
        (SCATTER.format("grown", ""), {0: 2}),
    ],
    ids=["not donated", "read again", "returned", "its own updates", "another input"],
)
def test_an_input_that_is_still_needed_is_not(graph, donations):
    plan = planned(parse(graph), donations)
    assert plan.outputs[0][0] not in plan.inputs


def test_a_run_returns_the_donated_array_itself():
    model = Model(ModelFiles.open(parse(SCATTER.format("grown", ""))), Options(donations={"grown": "cache"}))
    cache = np.zeros(4, np.float32)
    assert model.run({"cache": cache, "at": [2], "new": [7]})["grown"] is cache
    assert cache.tolist() == [0, 0, 7, 0]


def test_the_traffic_of_a_product_includes_its_weights():
    (launch,) = launches(planned(parse("(float[1, 512] x) => (y) { y = MatMul(x, w) }", w=normal(512, 512))))
    assert launch.traffic == 4 * (512 + 512 * 512 + 512)
