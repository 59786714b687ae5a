"""Times reductions of a tensor larger than the cache, along its inner axis, its outer axis and both."""

from collections.abc import Iterator

import numpy as np

from benchmarks import engines
from benchmarks.ceilings import memory_bandwidth
from benchmarks.graphs import graph
from benchmarks.timing import check, describe_machine, in_turns, milliseconds, parser, print_table

SHAPE = 8192, 8192
AXES = {"inner": (1,), "outer": (0,), "whole": (0, 1)}
OPERATORS = {"ReduceSum": np.sum, "ReduceMean": np.mean, "ReduceMax": np.max}


def rows(threads: int, rounds: int) -> Iterator[list[str]]:
    bandwidth, results = 0.0, {}
    feeds = {"x": np.random.default_rng(0).standard_normal(SHAPE, np.float32) + 0.1}
    for operator, meaning in OPERATORS.items():
        for name, axes in AXES.items():
            text = f"(float[rows, columns] x) => (float[?, ?] y) {{ y = {operator}(x, axes) }}"
            model = graph(text, axes=np.array(axes))
            calls = {e.__name__: e(model, feeds, threads) for e in (engines.graphkiln, engines.onnxruntime)}
            exact = meaning(feeds["x"].astype(np.float64), axes, keepdims=True)
            error = check(f"{operator} {name}", calls["graphkiln"](), [exact], 1e-6)
            results[f"{operator}, {name}"] = *in_turns(calls, rounds).values(), error
            bandwidth = max(bandwidth, memory_bandwidth(threads))  # One attempt may fall into a slow spell.
    for name, (ours, theirs, error) in results.items():
        share = f"{feeds['x'].nbytes / ours / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s"
        yield [name, milliseconds(ours), milliseconds(theirs), f"{theirs / ours:.2f}", share, f"{error:.0e}"]


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    print(f"{describe_machine(options.threads)}. Times are in ms.\n")
    header = ["float32[8192, 8192]", "graphkiln", "ONNX Runtime", "× ONNX Runtime", "bandwidth", "error"]
    print_table(header, rows(options.threads, options.rounds))
