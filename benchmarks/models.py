"""Times graphkiln, ONNX Runtime and OpenVINO on whole models, in turns, after checking their answers."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import graphkiln as gk
from benchmarks import engines
from benchmarks.ceilings import peak_flops
from benchmarks.timing import check, describe_machine, in_turns, milliseconds, parser, print_table
from benchmarks.workloads import GROUPS, SMALL, WORKLOADS, Workload
from benchmarks.zoo import model_path


@dataclass(frozen=True)
class Result:
    seconds: dict[str, float]
    error: float
    flops: int

    def ratio(self, *peers: str) -> float:
        """How many times as fast we are as the fastest of these."""
        return min(self.seconds[peer] for peer in peers if peer in self.seconds) / self.seconds["graphkiln"]


def measure(name: str, workload: Workload, threads: int, rounds: int) -> Result:
    path, feeds = model_path(workload.model), workload.feeds
    model = gk.compile(path, threads=threads)
    calls = {
        "graphkiln": lambda: list(model.run(feeds).values()),
        "onnxruntime": engines.onnxruntime(path, feeds, threads),
    }
    if name not in SMALL:
        calls["openvino"] = engines.openvino(path, feeds, threads)
    expected = calls["onnxruntime"]()
    errors = {
        engine: check(f"{name} on {engine}", call(), expected, workload.tolerance)
        for engine, call in calls.items()
    }
    variant, arrays, sizes = model._prepare(feeds)
    flops = sum(step.flops for step in variant.executable.profile(arrays, sizes))
    return Result(in_turns(calls, rounds), errors["graphkiln"], flops)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("workloads", nargs="*", help=f"some of: {', '.join([*GROUPS, *WORKLOADS])}")
    options = arguments.parse_args()
    names = [name for given in options.workloads or GROUPS for name in GROUPS.get(given, [given])]
    if unknown := set(names) - set(WORKLOADS):
        arguments.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    ceiling = peak_flops(options.threads)
    print(f"{describe_machine(options.threads)}, ceiling {ceiling / 1e9:.0f} GFLOP/s. Times are in ms.\n")
    results: dict[str, Result] = {}

    def rows() -> Iterator[list[str]]:
        for name in names:
            result = results[name] = measure(name, WORKLOADS[name], options.threads, options.rounds)
            times = [result.seconds.get(engine) for engine in ("graphkiln", "onnxruntime", "openvino")]
            yield [
                name,
                *("" if seconds is None else milliseconds(seconds) for seconds in times),
                *("" if seconds is None else f"{seconds / times[0]:.2f}" for seconds in times[1:]),
                f"{result.flops / times[0] / ceiling:.0%}",
                f"{result.error:.0e}",
            ]

    peers = ["ONNX Runtime", "OpenVINO"]
    print_table(
        ["workload", "graphkiln", *peers, *(f"× {peer}" for peer in peers), "of ceiling", "error"], rows()
    )
    for group, members in GROUPS.items():
        if results.keys() >= members.keys():
            ratios = [results[name].ratio("onnxruntime", "openvino") for name in members]
            mean = statistics.geometric_mean(ratios)
            print(f"\n{group}, against the faster peer: geometric mean {mean:.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
