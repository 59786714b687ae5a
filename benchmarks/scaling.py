"""Times import and compilation as graphs grow: `python -m benchmarks.scaling [SHAPE...]`.

The times are the processor's, with one thread and no cache. If they grow linearly, both columns are equal.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np

import graphkiln as gk
from benchmarks.graphs import graph
from benchmarks.timing import print_table

COUNTS = 2_000, 20_000


def chain(*steps: str) -> Callable[[int], Iterator[str]]:
    """Each step reads `{0}`, the value before it, and perhaps `{1}`, the one before that."""

    def nodes(count: int) -> Iterator[str]:
        names = ["x", "x", *(f"v{n}" for n in range(count - 1)), "y"]
        for n in range(count):
            yield f"{names[n + 2]} = {steps[n % len(steps)].format(names[n + 1], names[n])}"

    return nodes


def fan(join: str) -> Callable[[int], Iterator[str]]:
    """Every branch has weights of its own, and its result is stored until the last node."""

    def nodes(count: int) -> Iterator[str]:
        for n in range(count // 4):
            yield f"c{n} = Constant<value_floats = [{n}.5{', 1.0' * 15}]>()  m{n} = Mul(x, c{n})"
            yield f"t{n} = Relu(m{n})  v{n} = CumSum(t{n}, zero)"
        yield f"y = {join}({', '.join(f'v{n}' for n in range(count // 4))})"

    return nodes


SHAPES = {
    "pointwise": chain("Tanh({0})", "Add({0}, x)"),
    "views": chain("Transpose({0})", "Slice({0}, last, before_first, one, last)"),
    "layers": chain("MatMul({0}, w)", "Relu({0})", "Add({0}, {1})", "Softmax({0})"),
    "sum": fan("Sum"),
    "concat": fan("Concat<axis = 0>"),
}


def milliseconds_per_node(shape: str, count: int) -> float:
    integers = {"zero": 0, "one": 1, "last": -1, "before_first": -(2**62)}
    constants = {name: np.array([value]) for name, value in integers.items()}
    text = f"(float[N, 16] x) => (y) {{ {' '.join(SHAPES[shape](count))} }}"
    model = graph(text, w=np.eye(16, dtype=np.float32), **constants)
    started = time.process_time()
    gk.compile(model, threads=1).run({"x": np.ones((3, 16), np.float32)})
    return 1000 * (time.process_time() - started) / count


if __name__ == "__main__":
    os.environ["GRAPHKILN_CACHE_MB"] = "0"
    milliseconds_per_node("layers", 4)
    rows = [
        [shape, *(f"{milliseconds_per_node(shape, n):.2f}" for n in COUNTS)]
        for shape in sys.argv[1:] or SHAPES
    ]
    print_table(["graph", *(f"ms per node, of {count:,}" for count in COUNTS)], rows)
