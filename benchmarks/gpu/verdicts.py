"""The table that the check ends with."""

from collections.abc import Mapping

from benchmarks.timing import milliseconds

GOALS = {1: 1.2, 32: 1.0}
"""By the batch size: how many times as fast as `torch.compile` graphkiln should be."""
ENGINES = ["graphkiln", "PyTorch eager", "torch.compile", "the same in a graph", "ONNX Runtime"]
HEADER = ["network", "batch", "error", *(f"{name}, ms" for name in ENGINES), "× torch.compile", "goal"]


def row(network: str, batch: int, error: float, seconds: Mapping[str, float]) -> list[str]:
    speed = seconds["torch.compile"] / seconds["graphkiln"]
    times = [milliseconds(seconds[name]) if name in seconds else "not run" for name in ENGINES]
    verdict = f"{GOALS[batch]}, {'met' if speed >= GOALS[batch] else 'missed'}" if batch in GOALS else "none"
    return [network, str(batch), f"{error:.1e}", *times, f"{speed:.2f}", verdict]
