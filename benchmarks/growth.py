"""Shows how the time of a call grows with ten times the batch or the length, on one compilation."""

from collections.abc import Iterator

import graphkiln as gk
from benchmarks import engines
from benchmarks.timing import check, describe_machine, in_turns, milliseconds, parser, print_table
from benchmarks.workloads import pictures, text
from benchmarks.zoo import model_path

STEPS = {
    "resnet50, 1 to 10 images": (pictures("resnet50"), pictures("resnet50", 10)),
    "mobilenetv2, 1 to 10 images": (pictures("mobilenetv2"), pictures("mobilenetv2", 10)),
    "minilm, 1 to 10 texts of 50 tokens": (text("minilm", 1, 50), text("minilm", 10, 50)),
    "minilm, 50 to 500 tokens": (text("minilm", 1, 50), text("minilm", 1, 500)),
    "bert, 50 to 500 tokens": (text("bert", 1, 50), text("bert", 1, 500)),
}


def rows(threads: int, rounds: int) -> Iterator[list[str]]:
    for name, workloads in STEPS.items():
        path = model_path(workloads[0].model)
        model, calls = gk.compile(path, threads=threads), {}
        for size, (_, feeds, tolerance) in zip(("small", "large"), workloads):
            ours = calls[size] = lambda model=model, feeds=feeds: model.run(feeds).values()
            theirs = calls[f"peer, {size}"] = engines.onnxruntime(path, feeds, threads)
            check(name, ours(), theirs(), tolerance)
        small, peer_small, large, peer_large = in_turns(calls, rounds).values()
        growths = f"{large / small:.1f}", f"{peer_large / peer_small:.1f}"
        yield [name, milliseconds(small), milliseconds(large), *growths, f"{peer_large / large:.2f}"]


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    print(f"{describe_machine(options.threads)}. Times are in ms.\n")
    header = ["step", "before", "after", "growth", "ONNX Runtime's growth", "× ONNX Runtime after"]
    print_table(header, rows(options.threads, options.rounds))
