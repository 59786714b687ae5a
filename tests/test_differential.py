"""Random graphs must give the same results on `cpu`, on `ref` and in ONNX Runtime.

`make differential` runs many more of them. `GRAPHKILN_SEEDS=1200:1201` repeats the graph with one seed.
"""

import os

import onnx.printer
import pytest
from support import assert_close
from support.graphs import RUNS
from support.moves import ANCHORS, graph_of_views, random_graph
from support.processors import EACH_ISA, WIDEST, ways_to_run

import graphkiln as gk

PROCESSORS = [way.values[0] for way in (*EACH_ISA, *ways_to_run(WIDEST, "widest")) if not way.marks]
USUAL_SEEDS = {random_graph: "0:30", graph_of_views: f"0:{6 * len(ANCHORS)}"}
GRAPHS = [
    pytest.param(make, seed, id=f"{make.__name__}-{seed}")
    for make, usual in USUAL_SEEDS.items()
    for seed in range(*map(int, os.environ.get("GRAPHKILN_SEEDS", usual).split(":")))
]


@pytest.mark.parametrize(("make", "seed"), GRAPHS)
def test_random_graph(make, seed, monkeypatch):
    PROCESSORS[seed % len(PROCESSORS)].choose(monkeypatch)
    graph = make(seed)
    outputs = graph.outputs()
    source = graph.model(outputs)
    print(*map(onnx.printer.to_text, graph.nodes), sep="\n")
    reference, native = gk.compile(source, target="ref"), gk.compile(source, threads=2)
    for number in range(RUNS):
        feeds = graph.feeds(number)
        expected, actual = reference.run(feeds), native.run(feeds)
        for tensor in outputs:
            tolerance = tensor.precision * tensor.peak
            assert_close(expected[tensor.name], tensor.arrays[number], 0, tolerance)
            assert_close(actual[tensor.name], expected[tensor.name], 0, tolerance)
