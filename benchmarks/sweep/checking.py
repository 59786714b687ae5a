"""Compiles a case, and compares its outputs with those that were kept."""

import os
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest import mock

import onnx

import graphkiln as gk
from benchmarks import engines
from benchmarks.sweep.agreement import verdict_on
from benchmarks.sweep.cases import Case, Record


def check(case: Case) -> Record:
    calls = case.arrays("feeds")
    with _empty_cache():
        try:
            start = time.perf_counter()
            model = gk.compile(case.model, threads=1)
            outputs = [model.run(feeds) for feeds in calls]
            seconds = time.perf_counter() - start
        except gk.Error as error:
            return {"verdict": "refused", "cause": " ".join(str(error).split())}
    exact = case.arrays("float") if case.record("export").get("quantised") else None
    return verdict_on(outputs, case.arrays("expected"), exact) | {
        "compile_seconds": seconds,
        "variants": model.stats.compilations,
        "host_steps": model.stats.host_steps,
        "latency": _latency(lambda: model.run(calls[-1])),
        "onnxruntime_latency": _latency(engines.onnxruntime(case.model, calls[-1], threads=1)),
    }


def warm_up() -> None:
    """Loads the compiler, so that no case's time includes that."""
    header = '<ir_version: 10, opset_import: ["": 20]>'
    with _empty_cache():
        gk.compile(
            onnx.parser.parse_model(header + "g (float[n] x) => (float[n] y) { y = Relu(x) }"), threads=1
        )


@contextmanager
def _empty_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, GRAPHKILN_CACHE=cache):
        yield


def _latency(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=1, repeat=3))
