"""Times graphkiln, ONNX Runtime and OpenVINO on whole models, in turns, after checking their answers."""

import statistics
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import graphkiln as gk
from benchmarks import engines
from benchmarks.ceilings import peak_flops
from benchmarks.timing import check, describe_machine, in_turns, milliseconds, parser, print_table
from benchmarks.workloads import GROUPS, SMALL, WORKLOADS, Workload
from benchmarks.zoo import model_path
from graphkiln.runtime.model import dispatcher_of

PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


@dataclass(frozen=True)
class Result:
    seconds: dict[str, float]
    error: float
    flops: int

    def ratio(self, *peers: str) -> float:
        """How many times as fast we are as the fastest of these."""
        return min(self.seconds[peer] for peer in peers if peer in self.seconds) / self.seconds["graphkiln"]


def measure(name: str, workload: Workload, peers: Collection[str], threads: int, rounds: int) -> Result:
    path, feeds = model_path(workload.model), workload.feeds
    model = gk.compile(path, threads=threads)
    calls = {
        "graphkiln": lambda: list(model.run(feeds).values()),
        "onnxruntime": engines.onnxruntime(path, feeds, threads),
    }
    if name not in SMALL or "onnxruntime" not in peers:
        calls["openvino"] = engines.openvino(path, feeds, threads)
    expected = calls["onnxruntime"]()
    errors = {
        engine: check(f"{name} on {engine}", call(), expected, workload.tolerance)
        for engine, call in calls.items()
    }
    variant, arrays, sizes = dispatcher_of(model).bind(feeds)
    flops = sum(step.flops for step in variant.executable.profile(arrays, sizes))
    timed = {engine: call for engine, call in calls.items() if engine in ("graphkiln", *peers)}
    return Result(in_turns(timed, rounds), errors["graphkiln"], flops)


def plot(results: Mapping[str, Result], title: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 1.2 + 0.34 * len(results)), layout="constrained")
    axes = figure.subplots()
    for shift, colour, (peer, label) in zip((-0.2, 0.2), ("#0f9d7e", "#62b5e8"), PEERS.items()):
        ratios = {n: r.ratio(peer) for n, r in enumerate(results.values()) if peer in r.seconds}
        bars = axes.barh([n + shift for n in ratios], list(ratios.values()), 0.38, color=colour, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=2, size=8)
    axes.axvline(1, color="#333", linewidth=0.8)
    axes.set_yticks(range(len(results)), list(results))
    axes.set(ylim=(len(results) - 0.4, -0.6), xlabel="how many times as fast graphkiln is", title=title)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title="compared with", frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "plot"}):
        figure.savefig(path)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("workloads", nargs="*", help=f"some of: {', '.join([*GROUPS, *WORKLOADS])}")
    arguments.add_argument("--plot", type=Path, metavar="FILE", help="draw the ratios too")
    arguments.add_argument("--without-onnxruntime", action="store_true", help="use it only to check answers")
    options = arguments.parse_args()
    names = [name for given in options.workloads or GROUPS for name in GROUPS.get(given, [given])]
    if unknown := set(names) - set(WORKLOADS):
        arguments.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    peers = {"openvino": PEERS["openvino"]} if options.without_onnxruntime else PEERS
    results: dict[str, Result] = {}
    ceiling = 0.0
    for name in names:
        print(f"Timing {name}", file=sys.stderr)
        results[name] = measure(name, WORKLOADS[name], peers, options.threads, options.rounds)
        ceiling = max(ceiling, peak_flops(options.threads))  # One attempt may fall into a slow spell.
    print(f"{describe_machine(options.threads)}, ceiling {ceiling / 1e9:.0f} GFLOP/s. Times are in ms.\n")

    def rows() -> Iterator[list[str]]:
        for name, result in results.items():
            times = [result.seconds.get(engine) for engine in ("graphkiln", *peers)]
            yield [
                name,
                *("" if seconds is None else milliseconds(seconds) for seconds in times),
                *("" if seconds is None else f"{seconds / times[0]:.2f}" for seconds in times[1:]),
                f"{result.flops / times[0] / ceiling:.0%}",
                f"{result.error:.0e}",
            ]

    ratios_header = (f"× {label}" for label in peers.values())
    print_table(["workload", "graphkiln", *peers.values(), *ratios_header, "of ceiling", "error"], rows())
    for group, members in GROUPS.items():
        if results.keys() >= members.keys():
            ratios = [results[name].ratio(*PEERS) for name in members]
            mean = statistics.geometric_mean(ratios)
            print(f"\n{group}, against the faster peer: geometric mean {mean:.2f}, lowest {min(ratios):.2f}")
    if options.plot:
        plot(results, f"fp32, {describe_machine(options.threads)}", options.plot)


if __name__ == "__main__":
    main()
