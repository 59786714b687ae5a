"""Times models that do next to nothing, which leaves the cost of the call itself."""

from collections.abc import Iterator

import numpy as np

from benchmarks import engines
from benchmarks.graphs import graph
from benchmarks.timing import check, describe_machine, in_turns, parser, print_table


def rows(threads: int, rounds: int) -> Iterator[list[str]]:
    for count in 1, 3, 10:
        feeds = {f"x{n}": np.full(16, n + 1, np.float32) for n in range(count)}
        inputs, outputs = (", ".join(f"float[N] {role}{n}" for n in range(count)) for role in "xy")
        nodes = " ".join(f"y{n} = Relu(x{n})" for n in range(count))
        model = graph(f"({inputs}) => ({outputs}) {{ {nodes} }}")
        calls = {e.__name__: e(model, feeds, threads) for e in (engines.graphkiln, engines.onnxruntime)}
        check(f"{count} inputs", calls["graphkiln"](), feeds.values(), 0)
        ours, theirs = in_turns(calls, rounds).values()
        yield [str(count), f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", f"{theirs / ours:.2f}"]


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    print(f"{describe_machine(options.threads)}. Times are in µs.\n")
    header = ["inputs and outputs", "graphkiln", "ONNX Runtime", "× ONNX Runtime"]
    print_table(header, rows(options.threads, options.rounds))
