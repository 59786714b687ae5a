"""Times a new process from its start to its first answer, and finds the most memory that it held."""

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
print(time.monotonic(), *(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
np.savez(f"{folder}/outputs.npz", *outputs)
"""


class Start(NamedTuple):
    seconds: float
    megabytes: float
    outputs: list[np.ndarray]


def start(engine: str, name: str, threads: int, folder: Path) -> Start:
    """Run one process, which keeps its cache in the folder."""
    model, feeds, _ = WORKLOADS[name]
    for number, array in enumerate(feeds.values()):
        np.save(folder / f"{number}.npy", array)
    path = folder / "model.kiln" if engine == "saved" else model_path(model)
    command = [sys.executable, "-c", PROGRAM, engine, path, str(threads), folder, *feeds]
    started = time.monotonic()
    report = subprocess.check_output(command, env=os.environ | {"GRAPHKILN_CACHE": str(folder / "cache")})
    answered, kibibytes = map(float, report.split())
    with np.load(folder / "outputs.npz") as outputs:
        return Start(answered - started, kibibytes * 1024 / 1e6, list(outputs.values()))


def rows(name: str, threads: int, rounds: int) -> Iterator[list[str]]:
    engines = {"ONNX Runtime": "onnxruntime", "empty cache": "graphkiln", "warm cache": "graphkiln"}
    engines["saved file"] = "saved"
    starts: dict[str, list[Start]] = {label: [] for label in engines}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        gk.compile(model_path(WORKLOADS[name].model), threads=threads).save(folder / "model.kiln")
        for _ in range(rounds):
            for label, engine in engines.items():
                starts[label].append(start(engine, name, threads, folder))
            shutil.rmtree(folder / "cache")
    peer = starts["ONNX Runtime"]
    for label, samples in starts.items():
        for sample in samples:
            check(f"{name}, {label}", sample.outputs, peer[0].outputs, WORKLOADS[name].tolerance)
        (seconds, megabytes), (peer_seconds, peer_megabytes) = medians(samples), medians(peer)
        yield [
            f"{name}, {label}",
            milliseconds(seconds),
            f"{seconds / peer_seconds:.2f}",
            f"{megabytes:.0f}",
            f"{megabytes / peer_megabytes:.2f}",
        ]


def medians(samples: list[Start]) -> tuple[float, float]:
    return statistics.median(s.seconds for s in samples), statistics.median(s.megabytes for s in samples)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("workloads", nargs="*", help=f"some of: {', '.join(WORKLOADS)}")
    options = arguments.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        arguments.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    print(f"{describe_machine(options.threads)}.\n")
    names = options.workloads or ["resnet50", "bert-1x128"]
    print_table(
        ["start", "first answer, ms", "× ONNX Runtime", "peak memory, MB", "× ONNX Runtime"],
        (row for name in names for row in rows(name, options.threads, options.rounds)),
    )


if __name__ == "__main__":
    main()
