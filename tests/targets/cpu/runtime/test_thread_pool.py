"""Threads, and callers who share them. tests/test_serving.py has what takes a process of its own."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from support import normal, parse
from support.serving import EVERY_KERNEL, bits

import graphkiln as gk
from graphkiln.targets.cpu import compile as compiler
from graphkiln.targets.cpu.runtime import vm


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
    with ThreadPoolExecutor(8) as callers:
        assert list(callers.map(lambda sizes: bits(model, *sizes), calls * 15)) == alone * 15


@pytest.mark.parametrize("threads", [1, 3])
def test_a_launch_in_time_slices_gives_the_same_bits(model, threads, monkeypatch):
    monkeypatch.setattr(vm, "SLICE_WORK", 7001)
    monkeypatch.setattr(vm, "SLICE_NANOSECONDS", 0)
    monkeypatch.setattr(compiler, "_vm_code", cache(compiler._vm_code.__wrapped__))
    assert bits(gk.compile(EVERY_KERNEL, threads=threads), 37, 131) == bits(model, 37, 131)


def test_models_share_their_threads_even_if_they_are_made_at_once(model):
    def serve(size):
        gk.compile(parse(f"(float[{size}] x) => (y) {{ y = Neg(x) }}"), threads=2).run({"x": normal(size)})

    bits(model, 5, 131)
    before = native_threads()
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(serve, [100_000] * 12))
    assert len(native_threads() - before) == 0


def native_threads():
    """Those that stay. One of Python's takes a moment to go after it has been joined."""
    time.sleep(0.2)
    return set(os.listdir("/proc/self/task"))
