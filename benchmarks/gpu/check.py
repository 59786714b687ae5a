"""Runs the kernels' tests on the GPU. Then holds three networks to the CPU target, and times them in fp16.

With TRITON_INTERPRET=1 it rehearses all that without a GPU, on tiny networks. The times then mean nothing.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import graphkiln as gk
from benchmarks.gpu import kernels
from benchmarks.gpu.networks import NETWORKS, Network
from benchmarks.gpu.verdicts import GOALS, HEADER, row
from benchmarks.timing import check, in_turns, print_table
from graphkiln.runtime.options import Options
from graphkiln.storage.files import ModelFiles
from graphkiln.targets.gpu.runtime.device import open_device
from graphkiln.targets.gpu.runtime.drivers import is_interpreted

TOLERANCE = 2e-2
REPEATS = 2 if is_interpreted() else 200
TESTS = "tests/targets/gpu tests/generate/test_decoder.py -k gpu --ignore tests/targets/gpu/toolchain"
DEVICE = "cpu" if is_interpreted() else "cuda"

Call = Callable[[], Any]
"""It takes feeds that are on the device, and returns the first output there, once that is complete."""


def tensors(feeds: Mapping[str, np.ndarray]) -> dict[str, Any]:
    import torch

    return {name: torch.tensor(x, device=DEVICE) for name, x in feeds.items()}


def ours(model: gk.Model, network: Network, feeds: dict[str, Any]) -> Call:
    results = model.run(feeds)
    feeds |= {past: results[present] for present, past in network.donations.items()}
    return lambda: next(iter(model.run(feeds).values()))


def pytorch(forward: Callable[..., Any], feeds: Mapping[str, Any]) -> Call:
    import torch

    def call() -> Any:
        with torch.no_grad():
            result = forward(**feeds)
        getattr(torch, DEVICE).synchronize()
        return result

    return call


def in_a_graph(forward: Callable[..., Any], feeds: Mapping[str, Any]) -> Call | None:
    """Replayed as a CUDA graph, which spares PyTorch its time on the host, for these very shapes."""
    import torch

    if DEVICE != "cuda":
        return None
    pytorch(forward, feeds)()
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = forward(**feeds)

    def call(inputs: object = feeds) -> Any:
        graph.replay()
        torch.cuda.synchronize()
        return result

    return call


def onnxruntime(path: Path, network: Network, feeds: Mapping[str, np.ndarray]) -> Call | None:
    if not find_spec("onnxruntime"):
        return None
    import onnxruntime as ort

    if (provider := f"{DEVICE.upper()}ExecutionProvider") not in ort.get_available_providers():
        return None
    session = ort.InferenceSession(path, providers=[provider])
    if provider not in session.get_providers():  # It has fallen back to the CPU.
        return None
    binding = session.io_binding()
    values = {name: ort.OrtValue.ortvalue_from_numpy(x.copy(), DEVICE) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output(session.get_outputs()[0].name, DEVICE)
    for present, past in network.donations.items():
        binding.bind_ortvalue_output(present, values[past])

    def call(inputs: object = values) -> Any:
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return binding.get_outputs()[0]

    return call


def on_host(result: Any) -> np.ndarray:
    """From any of the engines. Ours goes by way of PyTorch, which puts DLPack to the test."""
    import torch

    return result.numpy() if hasattr(result, "is_tensor") else torch.from_dlpack(result).cpu().numpy()


def prepare(name: str, path: Path, tune: bool) -> list[tuple[int, float, dict[str, Call]]]:
    """For each batch size, our error and each engine's call. A peer that is wrong is not timed either."""
    import torch

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    network, cpu, found = NETWORKS[name](path, DEVICE, is_interpreted()), gk.compile(path), []
    options = Options("gpu", precision="fp16", tune=tune, donations=network.donations)
    model, compiled = gk.Model(ModelFiles.open(path), options), torch.compile(network.forward, dynamic=False)
    for batch in (1, 2) if is_interpreted() else GOALS:
        feeds = network.feeds(batch)
        calls = {
            "graphkiln": ours(model, network, tensors(feeds)),
            "PyTorch eager": pytorch(network.forward, tensors(feeds)),
            "torch.compile": pytorch(compiled, tensors(feeds)),
            "the same in a graph": in_a_graph(compiled, tensors(feeds)),
            "ONNX Runtime": onnxruntime(path, network, feeds),
        }
        rivals, expected = {k: call for k, call in calls.items() if call}, next(iter(cpu.run(feeds).values()))
        errors = {
            engine: check(f"{name}, {engine}", [on_host(call()) for _ in range(3)], [expected] * 3, TOLERANCE)
            for engine, call in rivals.items()
        }
        if len({on_host(rivals["graphkiln"]()).tobytes() for _ in range(REPEATS)}) > 1:
            raise SystemExit(f"{name}: the same feeds gave different bits")
        found.append((batch, errors["graphkiln"], rivals))
    if model.stats.host_steps:
        raise SystemExit(f"{name}: {model.stats.host_steps} steps ran on the host")
    return found


def measure(name: str, tune: bool, rounds: int, all_prepared: Any, gpu_lock: Any) -> list[list[str]]:
    """The networks are compiled side by side, in a process each, and then timed one at a time."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            prepared = prepare(name, Path(folder, "model.onnx"), tune)
        finally:
            all_prepared.wait()
        with gpu_lock:
            return [
                row(name, batch, error, in_turns(rivals, rounds, turn=0.05, pause=0))
                for batch, error, rivals in prepared
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tune", action="store_true", help="time each kernel's tiles first")
    parser.add_argument("--no-tests", action="store_true", help="go straight to the networks")
    asked, failures = parser.parse_args(), []
    try:
        driver = open_device().driver
    except gk.Error as error:
        sys.exit(str(error))
    print(f"{driver.name}, {driver.arch}", flush=True)

    flags = [] if is_interpreted() else ["--hardware"]
    flags += ["-n", str(min(os.cpu_count() or 1, 12)), "--dist", "worksteal"] if find_spec("xdist") else []
    tests = [sys.executable, "-m", "pytest", *TESTS.split(), "-q", "-p", "benchmarks.gpu", *flags]
    environment = os.environ | {"TRITON_INTERPRET": "0"}  # The tests set it where they want it.
    if not asked.no_tests and subprocess.call(tests, env=environment):
        failures.append("the kernels' tests failed")

    spawn, rows = multiprocessing.get_context("spawn"), []
    with spawn.Manager() as manager, ProcessPoolExecutor(len(NETWORKS), spawn) as pool:
        shared = asked.tune, asked.rounds, manager.Barrier(len(NETWORKS)), manager.Lock()
        for name, job in {name: pool.submit(measure, name, *shared) for name in NETWORKS}.items():
            if error := job.exception():
                failures.append(f"{name} failed: {error!r}\n{error.__cause__ or ''}")
            else:
                rows += job.result()
    print_table(HEADER, rows)
    print_table(kernels.HEADER, kernels.rows(DEVICE, asked.rounds))
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
