"""`graphkiln perf`"""

import json
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Annotated, Any

import numpy as np
import typer

from graphkiln.cli.calls import compile_model, gather_feeds
from graphkiln.cli.flags import Inputs, ModelName, Sizes, Threads
from graphkiln.cli.hub import open_model
from graphkiln.cli.sizes import sized_inputs
from graphkiln.cli.terminal import say, table
from graphkiln.runtime.options import Options
from graphkiln.targets.cpu.executable import CpuExecutable, StepTime

PERCENTILES = {"fastest": 0, "median": 50, "p90": 90, "p95": 95, "p99": 99}
FEWEST_RUNS, MOST_RUNS = 5, 1000
NODES_SHOWN = 3


def perf(
    model: ModelName,
    inputs: Inputs,
    sizes: Sizes,
    threads: Threads = None,
    iterations: Annotated[
        int | None,
        typer.Option(
            "--iterations",
            "-n",
            min=1,
            metavar="N",
            help="How many runs to time.",
            show_default="a second's worth",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Time a model, and each kernel in it."""
    source = open_model(model)
    feeds = gather_feeds(source, sized_inputs(source, sizes), inputs)
    compiled = compile_model(source, Options(threads=threads), feeds)
    compiled.run(feeds)  # The first run also starts the threads and touches the arena.
    if iterations is None:
        iterations = min(max(int(1 / _seconds(lambda: compiled.run(feeds))), FEWEST_RUNS), MOST_RUNS)
    runs = [_seconds(lambda: compiled.run(feeds)) for _ in range(iterations)]

    # Reading the clock between kernels slows them a little, so they are timed in runs of their own.
    variant, arrays, values = compiled._prepare(feeds)
    assert isinstance(variant.executable, CpuExecutable)
    profiles = [variant.executable.profile(arrays, values) for _ in range(iterations)]
    steps = [
        replace(times[0], seconds=statistics.median(t.seconds for t in times)) for times in zip(*profiles)
    ]

    report = _report(runs, steps) | {"arena_bytes": compiled.stats.arena_bytes}
    if as_json:
        say(json.dumps(report, indent=2))
    else:
        _show(report)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _report(runs: Sequence[float], steps: Sequence[StepTime]) -> dict[str, Any]:
    total = sum(step.seconds for step in steps)

    def measures(group: Sequence[StepTime]) -> dict[str, float]:
        seconds = sum(step.seconds for step in group)  # It is 0 for a branch that was not taken.
        return {
            "ms": 1000 * seconds,
            "share": seconds and seconds / total,
            "gflop_per_s": seconds and sum(step.flops for step in group) / seconds / 1e9,
            "gb_per_s": seconds and sum(step.bytes for step in group) / seconds / 1e9,
        }

    kinds = [
        {"kind": kind, "steps": count, **measures([step for step in steps if step.kind == kind])}
        for kind, count in Counter(step.kind for step in steps).items()
    ]
    return {
        "steps": [
            {"kind": step.kind, "detail": step.detail, **measures([step]), "nodes": _nodes(step)}
            for step in steps
        ],
        "kinds": sorted(kinds, key=itemgetter("ms"), reverse=True),
        "iterations": len(runs),
        "runs_per_s": len(runs) / sum(runs),
        "ms": {name: 1000 * float(np.percentile(runs, rank)) for name, rank in PERCENTILES.items()},
    }


def _nodes(step: StepTime) -> list[dict[str, str]]:
    return [{"op_type": str(origin.op_type), "name": str(origin.name)} for origin in step.origins]


def _show(report: dict[str, Any]) -> None:
    measures = ["ms", "share", "rate"]
    steps = ((*_cells(step), step["kind"], step["detail"], _named(step["nodes"])) for step in report["steps"])
    table([*measures, "kind", "detail", "nodes"], steps, numeric=measures)
    say()
    kinds = ((*_cells(kind), kind["kind"], kind["steps"]) for kind in report["kinds"])
    table([*measures, "kind", "steps"], kinds, numeric=[*measures, "steps"])
    say()
    megabytes = report["arena_bytes"] / 1e6
    say(f"{report['iterations']} runs, {report['runs_per_s']:.1f} a second, arena of {megabytes:.1f} MB")
    say(", ".join(f"{name} {ms:.3f} ms" for name, ms in report["ms"].items()))


def _cells(row: dict[str, Any]) -> tuple[str, str, str]:
    rate = f"{row['gflop_per_s']:.1f} GFLOP/s" if row["gflop_per_s"] else f"{row['gb_per_s']:.1f} GB/s"
    return f"{row['ms']:.3f}", f"{row['share']:.1%}", rate


def _named(nodes: Sequence[dict[str, str]]) -> str:
    names = ", ".join(f"{node['op_type']} {node['name']}" for node in nodes[:NODES_SHOWN])
    return names + (f" and {len(nodes) - NODES_SHOWN} more" if nodes[NODES_SHOWN:] else "")
