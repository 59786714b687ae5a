import itertools

import numpy as np
import pytest
from support import normal, parse

import graphkiln as gk
from graphkiln.planner.memory import lifetimes
from graphkiln.runtime.model import dispatcher_of
from graphkiln.targets.cpu.tools import trace


def traced(graph, feeds, threads=1, **constants):
    """The model, and a function that watches a run of it."""
    model = gk.compile(parse(graph, **constants), threads=threads)
    model.run(feeds)
    variant, arrays, sizes = dispatcher_of(model).bind(feeds)
    return model, lambda: trace.trace_call(variant.executable, arrays, sizes)


def test_the_threads_share_the_units_and_each_does_one_thing_at_a_time():
    graph, feeds = "(float[N, 512] x) => (y) { y = MatMul(x, w) }", {"x": normal(2048, 512)}
    alone = traced(graph, feeds, w=normal(512, 512))[1]().spans
    _, trace_call = traced(graph, feeds, threads=2, w=normal(512, 512))
    # On a busy machine, the caller may be done before the worker has had a turn.
    attempts = (trace_call().spans for _ in range(200))
    spans = next(spans for spans in attempts if {span.thread for span in spans} == {0, 1})
    assert sum(span.units for span in spans) == sum(span.units for span in alone)
    for thread in 0, 1:
        moments = [moment for span in spans if span.thread == thread for moment in span[:2]]
        assert moments == sorted(moments) and moments[0] > 0


LOOP = """(float[2, 2] x, int64 n) => (y) { y = Loop(n, yes, x) <body = g (int64 i, bool c, float[2, 2] v)
    => (c, w) { d = Det(v) [sine] s = Sin(v) w = Add(s, d) }> }"""


@pytest.mark.parametrize("room", [1000, 4])
def test_every_trip_of_a_loop_is_counted_even_when_the_log_is_full(monkeypatch, room):
    monkeypatch.setattr(trace, "MAX_SPANS", room)
    found = traced(LOOP, {"x": normal(2, 2), "n": np.array(7)}, yes=np.True_)[1]()
    names = [[origin.name for origin in getattr(step, "instruction", step).origins] for step in found.steps]
    assert [trips for trips, each in zip(found.trips, names) if "sine" in each or each == ["d"]] == [7, 7]
    assert (len(found.spans), found.is_complete) == (min(sum(found.trips), room), room == 1000)
    assert all(before.end <= after.start for before, after in itertools.pairwise(found.spans))


def test_buffers_that_are_alive_together_lie_apart():
    graph = """(float[N, 16] x) => (y) { a = MatMul(x, w) b = MatMul(a, w) c = MatMul(b, w) d = Add(c, a)
        e = NonZero(d) y = ReduceSum(e) }"""
    model, trace_call = traced(graph, {"x": normal(10, 16)}, w=normal(16, 16))
    places, spans = trace_call().arena_ranges, lifetimes(dispatcher_of(model).variants.latest.executable.plan)
    assert {buffer.kind for buffer in places} == {"arena", "growable"} and len(
        next(iter(places.values()))
    ) == 640
    for (one, here), (other, there) in itertools.combinations(places.items(), 2):
        if spans[one][0] <= spans[other][1] and spans[other][0] <= spans[one][1]:
            assert here.stop <= there.start or there.stop <= here.start
