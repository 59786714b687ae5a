"""Measures what matters in a server: crowded cores, idling, growth of memory, and the wait after Ctrl-C."""

import argparse
import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np

import graphkiln as gk
from benchmarks import engines
from benchmarks.graphs import graph
from benchmarks.timing import PAUSE, check, describe_machine, milliseconds, parser, print_table
from benchmarks.workloads import WORKLOADS, text
from benchmarks.zoo import model_path


@contextmanager
def neighbours(count: int) -> Iterator[None]:
    """Processes that keep a core busy each."""
    busy = [subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in busy:
            process.kill()
            process.wait()


def mean_seconds(call: engines.Call) -> float:
    """A median would hide the calls in which a thread lost its core, and those are the point."""
    time.sleep(PAUSE)
    call()
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 0.4:
        call()
        count += 1
    return elapsed / count


def crowding(options: argparse.Namespace) -> None:
    cores = options.threads
    conditions = {
        "undisturbed": (cores, 0),
        "4 threads a core": (4 * cores, 0),
        "one busy neighbour": (cores, 1),
        "a neighbour on every core": (cores, cores),
    }

    def rows(name: str) -> Iterator[list[str]]:
        model, feeds, tolerance = WORKLOADS[name]
        calls = {
            threads: [e(model_path(model), feeds, threads) for e in (engines.graphkiln, engines.onnxruntime)]
            for threads in (cores, 4 * cores)
        }
        for ours, theirs in calls.values():
            check(name, ours(), theirs(), tolerance)
        samples = {label: [] for label in conditions}
        for _ in range(options.rounds):
            for label, (threads, count) in conditions.items():
                with neighbours(count):
                    samples[label].append([mean_seconds(call) for call in calls[threads]])
        for label in conditions:
            seconds = np.median(samples[label], axis=0)
            slowdowns = seconds / np.median(samples["undisturbed"], axis=0)
            yield [f"{name}, {label}", *map(milliseconds, seconds), *(f"{x:.2f}" for x in slowdowns)]

    print_table(
        ["condition", "graphkiln, ms", "ONNX Runtime, ms", "our slowdown", "its slowdown"],
        (row for name in options.workloads for row in rows(name)),
    )


def idling(options: argparse.Namespace) -> None:
    def row(engine: Callable[..., engines.Call]) -> list[str]:
        model, feeds, _ = WORKLOADS["minilm-1x16"]
        call = engine(model_path(model), feeds, options.threads)
        call()
        time.sleep(0.05)
        before = time.process_time()
        time.sleep(1)
        return [engine.__name__, f"{time.process_time() - before:.3%}"]

    print_table(["idle from 50 ms", "share of a core"], map(row, [engines.graphkiln, engines.onnxruntime]))


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def shapes(options: argparse.Namespace) -> None:
    model, draws = gk.compile(model_path("minilm"), threads=options.threads), np.random.default_rng(0)

    def rows() -> Iterator[list[str]]:
        model.run(text("minilm", 4, 64).feeds)
        yield ["the largest", f"{resident_megabytes():.1f}"]
        for calls in range(1, 10_001):
            model.run(text("minilm", draws.integers(1, 5), draws.integers(1, 65)).feeds)
            if calls in (100, 1000, 10_000):
                yield [f"{calls:,} more", f"{resident_megabytes():.1f}"]

    print_table(["calls of MiniLM, up to 4 × 64", "resident, MB"], rows())


def compiles(options: argparse.Namespace) -> None:
    def rows() -> Iterator[list[str]]:
        for count in range(1, 201):
            weights = np.ones((300 + count % 50, 1000 - count), np.float32)
            nodes = "p = MatMul(x, w) y = Softmax(p)"
            source = graph(f"(float[n, {len(weights)}] x) => (y) {{ {nodes} }}", w=weights)
            gk.compile(source, threads=options.threads).run({"x": weights.T})
            if count in (1, 50, 100, 150, 200):
                gc.collect()
                yield [str(count), f"{resident_megabytes():.1f}"]

    print_table(["different models compiled, run and dropped", "resident, MB"], rows())


def stalls(options: argparse.Namespace) -> None:
    """One row of token types broadcasts over the batch, which takes another variant."""
    model = gk.compile(model_path("minilm"), threads=options.threads)
    model.run(text("minilm", 1, 8).feeds)
    odd = text("minilm", 2, 8).feeds
    odd["token_type_ids"] = odd["token_type_ids"][:1]
    compiling, times = threading.Thread(target=model.run, args=[odd]), []
    compiling.start()
    while compiling.is_alive():
        feeds = text("minilm", 1, 1 + len(times) % 16).feeds
        start = time.perf_counter()
        model.run(feeds)
        times.append(time.perf_counter() - start)
    assert model.stats.compilations == 2
    row = [str(len(times)), *map(milliseconds, np.percentile(times, [50, 99, 100]))]
    print_table(["calls while a variant of MiniLM compiles", "median, ms", "p99, ms", "longest, ms"], [row])


def burst(options: argparse.Namespace) -> None:
    model, small = gk.compile(model_path("minilm"), threads=options.threads), text("minilm", 1, 16).feeds

    def rows() -> Iterator[list[str]]:
        model.run(small)
        yield ["a small call", f"{resident_megabytes():.0f}"]
        with ThreadPoolExecutor(4) as callers:
            list(callers.map(lambda _: len(model.run(text("minilm", 48, 512).feeds)), range(4)))
        yield ["four calls of 48 × 512 at once", f"{resident_megabytes():.0f}"]
        end = time.monotonic() + 10
        while time.monotonic() < end:
            model.run(small)
        yield ["10 s of small calls", f"{resident_megabytes():.0f}"]

    print_table(["MiniLM, after", "resident, MB"], rows())


def interrupting(options: argparse.Namespace) -> None:
    def wait_after_signal(job: Callable[[], object], delay: float) -> float:
        """A process of its own sends the signal, since a thread might not get the GIL."""
        due = time.monotonic() + delay
        program = (
            f"import os, time; time.sleep({due} - time.monotonic()); os.kill({os.getpid()}, {signal.SIGINT})"
        )
        with subprocess.Popen([sys.executable, "-S", "-c", program]), suppress(KeyboardInterrupt):
            while True:
                job()
        waited = time.monotonic() - due
        while threading.active_count() > 1:
            time.sleep(0.01)
        return waited

    def compile_afresh() -> None:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as os.environ["GRAPHKILN_CACHE"]:
            gk.compile(model_path("bert"), threads=options.threads)

    def call(source: str, **feeds: np.ndarray) -> Callable[[], object]:
        return partial(gk.compile(graph(source), threads=options.threads).run, feeds)

    body = "trip (int64 i, bool go, float old) => (go, new) { new = Neg(old) }"
    square = np.ones((12_000, 12_000), np.float32)
    jobs = {
        "an endless Loop": call(
            f'(float x) => (y) {{ y = Loop("", "", x) <body = {body}> }}', x=np.float32(1)
        ),
        "one GEMM of 12,000³": call("(float[n, n] x) => (y) { y = MatMul(x, x) }", x=square),
        "compiling BERT": compile_afresh,
    }
    delays = np.geomspace(0.23, 2.87, options.rounds)
    print_table(
        ["Ctrl-C during", "longest wait, ms"],
        ([name, milliseconds(max(wait_after_signal(job, d) for d in delays))] for name, job in jobs.items()),
    )


TOPICS = {
    topic.__name__: topic for topic in (crowding, idling, shapes, compiles, stalls, burst, interrupting)
}

if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("topic", choices=TOPICS)
    arguments.add_argument("workloads", nargs="*", default=["resnet50", "minilm-1x16"], help="for crowding")
    options = arguments.parse_args()
    print(f"{describe_machine(options.threads)}.\n")
    with tempfile.TemporaryDirectory() as os.environ["GRAPHKILN_CACHE"]:
        TOPICS[options.topic](options)
