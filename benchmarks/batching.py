"""Times stacks of products that share their weights, with the passes that join them and without."""

import os
from collections.abc import Iterator
from unittest import mock

import numpy as np

from benchmarks import engines
from benchmarks.graphs import graph
from benchmarks.timing import check, describe_machine, in_turns, milliseconds, parser, print_table

ONE = "(float[batch, rows, 768] x) => (float[?, ?, ?] y) { p = MatMul(x, a)  y = Add(p, bias) }"
THREE = """(float[batch, rows, 768] x) => (float[?, ?, ?] y) {
    p = MatMul(x, a)  q = MatMul(x, b)  r = MatMul(x, c)  s = Mul(p, q)  y = Add(s, r) }"""
CASES = [("one", ONE, 256, 1), ("one", ONE, 64, 4), ("one", ONE, 8, 128), ("three", THREE, 64, 4)]


def rows(threads: int, rounds: int) -> Iterator[list[str]]:
    random = np.random.default_rng(0)
    weights = {name: random.standard_normal((768, 768), np.float32) for name in "abc"}
    for name, text, *shape in CASES:
        model = graph(text, bias=weights["a"][0], **weights)
        feeds = {"x": random.standard_normal((*shape, 768), np.float32)}
        calls = {"on": engines.graphkiln(model, feeds, threads)}
        with mock.patch.dict(os.environ, GRAPHKILN_SKIP="batching,siblings"):
            calls["off"] = engines.graphkiln(model, feeds, threads)
        calls["peer"] = engines.onnxruntime(model, feeds, threads)
        for call in calls.values():
            check(name, call(), calls["peer"](), 1e-5)
        on, off, peer = in_turns(calls, rounds).values()
        yield [
            f"{[*shape, 768]} by {name}",
            *map(milliseconds, (on, off)),
            f"{off / on:.2f}",
            milliseconds(peer),
        ]


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    print(f"{describe_machine(options.threads)}. Times are in ms.\n")
    header = ["times [768, 768] weights", "passes on", "passes off", "gain", "ONNX Runtime"]
    print_table(header, rows(options.threads, options.rounds))
