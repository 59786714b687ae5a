"""Times a new process from its start to its first answer, and finds the most memory that it held."""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import graphkiln as gk
from benchmarks import large
from benchmarks.engines import Feeds
from benchmarks.graphs import REPETITIVE
from benchmarks.timing import check, describe_machine, milliseconds, parser, print_table
from benchmarks.workloads import WORKLOADS
from benchmarks.zoo import model_path

PROGRAM = """
import sys, time
import numpy as np
from benchmarks import engines

engine, model, threads, folder, *names = sys.argv[1:]
feeds = {name: np.load(f"{folder}/{number}.npy") for number, name in enumerate(names)}
outputs = getattr(engines, engine)(model, feeds, int(threads))()
times = time.monotonic(), time.process_time()
print(*times, *(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
np.savez(f"{folder}/outputs.npz", *outputs)
"""
ENGINES = {"ONNX Runtime": "onnxruntime", "saved file": "saved"}
"""Every other kind of start is `graphkiln`'s."""
LARGE = "2.4GB"
DEFAULTS = ["resnet50", "bert-1x128", "magika", *REPETITIVE, LARGE]


class Case(NamedTuple):
    model: Path
    feeds: Feeds
    tolerance: float = 1e-3
    starts: tuple[str, ...] = ("empty cache", "warm cache")


class Costs(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def prepare(name: str, threads: int, folder: Path) -> Case:
    if name in WORKLOADS:
        model, feeds, tolerance = WORKLOADS[name]
        gk.compile(model_path(model), threads=threads).save(folder / "model.kiln")
        return Case(model_path(model), feeds, tolerance, ("empty cache", "warm cache", "saved file"))
    if name in REPETITIVE:
        source, feeds = REPETITIVE[name]()
        (folder / "model.onnx").write_bytes(source)
        return Case(folder / "model.onnx", feeds)
    if name == LARGE:
        writer = large.Writer(folder, 2048)
        writer.finish(large.layers(writer))
        return Case(folder / "model.onnx", {"x": writer.values["x"]}, starts=("no cache",))
    return Case(Path(name, "model.onnx"), dict(np.load(Path(name, "feeds_0.npz"))))


def start(kind: str, case: Case, threads: int, folder: Path) -> tuple[Costs, list[np.ndarray]]:
    """Run one process, which finds its feeds in the folder and keeps its cache there."""
    path = folder / "model.kiln" if kind == "saved file" else case.model
    engine = ENGINES.get(kind, "graphkiln")
    command = [sys.executable, "-c", PROGRAM, engine, path, str(threads), folder, *case.feeds]
    cache = {
        "GRAPHKILN_CACHE": str(folder / "cache"),
        "GRAPHKILN_CACHE_MB": "0" if kind == "no cache" else "",
    }
    started = time.monotonic()
    answered, cpu_seconds, kibibytes = map(
        float, subprocess.check_output(command, env=os.environ | cache).split()
    )
    with np.load(folder / "outputs.npz") as outputs:
        return Costs(answered - started, cpu_seconds, kibibytes * 1024 / 1e6), list(outputs.values())


def rows(name: str, threads: int, rounds: int, pause: float) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as temporary:
        case = prepare(name, threads, folder := Path(temporary))
        for number, array in enumerate(case.feeds.values()):
            np.save(folder / f"{number}.npy", array)
        samples: dict[str, list[Costs]] = {kind: [] for kind in ("ONNX Runtime", *case.starts)}
        answers = {}
        for _ in range(1 if name == LARGE else rounds):
            shutil.rmtree(folder / "cache", ignore_errors=True)
            for kind in samples:
                time.sleep(pause)
                costs, answers[kind] = start(kind, case, threads, folder)
                check(f"{name}, {kind}", answers[kind], answers["ONNX Runtime"], case.tolerance)
                samples[kind].append(costs)
        size = (folder / "data").stat().st_size / 1e6 if name == LARGE else None
    medians = {kind: Costs(*map(statistics.median, zip(*costs))) for kind, costs in samples.items()}
    peer = medians["ONNX Runtime"]
    for kind, (seconds, cpu_seconds, megabytes) in medians.items():
        yield [
            f"{Path(name).name}, {kind}",
            milliseconds(seconds),
            f"{seconds / peer.seconds:.2f}",
            f"{cpu_seconds:.2f}",
            f"{megabytes:.0f}" + (f" ({megabytes / size:.2f} × its size)" if size else ""),
            f"{megabytes / peer.megabytes:.2f}",
        ]


def main() -> None:
    arguments = parser(__doc__)
    known = [*WORKLOADS, *REPETITIVE, LARGE]
    arguments.add_argument("workloads", nargs="*", help=f"some of: {', '.join(known)}")
    arguments.add_argument(
        "--folders", nargs="*", default=[], help="further models, each as model.onnx and feeds_0.npz"
    )
    arguments.add_argument(
        "--pause", type=float, default=0, help="seconds before each start, so that it meets an idle machine"
    )
    options = arguments.parse_args()
    if unknown := set(options.workloads) - set(known):
        arguments.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    compileall.compile_dir(Path(gk.__file__).parent, quiet=1)  # As installing it would have.
    print(f"{describe_machine(options.threads)}.\n")
    names = [*(options.workloads or DEFAULTS), *map(os.path.abspath, options.folders)]
    print_table(
        ["start", "first answer, ms", "× ONNX Runtime", "CPU seconds", "peak memory, MB", "× ONNX Runtime"],
        (row for name in names for row in rows(name, options.threads, options.rounds, options.pause)),
    )


if __name__ == "__main__":
    main()
