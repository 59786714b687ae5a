import threading

import numpy as np
import pytest
from support import parse

import graphkiln as gk
from graphkiln.runtime.model import dispatcher_of
from graphkiln.targets.cpu.runtime import spare_contexts
from graphkiln.targets.cpu.runtime.spare_contexts import PATIENCE_SECONDS, SMALL_BYTES

ARENA = "(float[n] x) => (y) { a = CumSum(x, zero) y = ReduceMax(a) }"
GROWING = "(float[n] x) => (y) { at = NonZero(x) a = CumSum(at, zero) y = ReduceMax(a) }"
LARGE, SMALL = {"x": np.ones(SMALL_BYTES // 2, np.float32)}, {"x": np.ones(9, np.float32)}


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.delenv("GRAPHKILN_GUARD", raising=False)
    monkeypatch.setattr(spare_contexts, "monotonic", lambda: now[0])
    monkeypatch.setattr(spare_contexts, "_sweeper", spare_contexts._Sweeper())
    return now


def contexts(model):
    return dispatcher_of(model).variants.latest.executable._spares.idle


def held(model):
    return sum(context.held_bytes for context in contexts(model))


def call_for(seconds, clock, model, feeds):
    for _ in range(int(seconds)):
        clock[0] += 1
        model.run(feeds)


@pytest.mark.parametrize("graph", [ARENA, GROWING])
def test_small_calls_give_back_what_a_burst_took(graph, clock):
    model = gk.compile(parse(graph, zero=0))
    expected = model.run(SMALL)["y"]
    callers = [threading.Thread(target=model.run, args=[LARGE]) for _ in range(3)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    call_for(PATIENCE_SECONDS - 1, clock, model, SMALL)
    assert held(model) > SMALL_BYTES
    call_for(3, clock, model, SMALL)
    assert held(model) < SMALL_BYTES
    assert model.run(SMALL)["y"] == expected


def test_the_calls_of_another_model_do_too(clock):
    resting, busy = (gk.compile(parse(ARENA, zero=0)) for _ in range(2))
    resting.run(LARGE)
    call_for(PATIENCE_SECONDS + 2, clock, busy, SMALL)
    assert held(resting) == 0


def test_large_calls_now_and_then_keep_their_memory(clock):
    model = gk.compile(parse(ARENA, zero=0))
    model.run(LARGE)
    (context,) = contexts(model)
    for _ in range(4):
        call_for(PATIENCE_SECONDS - 1, clock, model, SMALL)
        model.run(LARGE)
    assert contexts(model) == [context]
