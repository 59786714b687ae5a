"""Runs a family through `torch.compile(backend="graphkiln")`, and compares it with eager PyTorch."""

import traceback
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress

import torch
from torch import nn

from benchmarks.sweep.agreement import difference, verdict_on
from benchmarks.sweep.cases import Arrays, Record
from benchmarks.sweep.exporting import EXPORTED, made, runs_at
from benchmarks.sweep.reference import STEADINESS, nudged
from benchmarks.sweep.subjects import Subject, tensors_in

SHAPES = EXPORTED, (3, 0)
FALLBACK = "graphkiln leaves a graph to PyTorch: "


def check(attempts: Iterable[Callable[[], Subject]]) -> Record:
    for attempt in attempts:
        try:
            subject = made(attempt, EXPORTED, centring=1)
        except Exception:
            traceback.print_exc()
        else:
            return _check(subject)
    return {"verdict": "not built"}


def warm_up() -> None:
    torch.set_grad_enabled(False)
    _check(Subject("linear", nn.Linear(4, 4), lambda batch, size: {"input": torch.randn(batch, 4)}))


def _check(subject: Subject) -> Record:
    """The batch is dynamic from the first call on. Dynamo itself may cut the network into several graphs."""
    calls = [subject.feeds(*shape) for shape in SHAPES if runs_at(subject, shape)]
    expected = [_arrays(subject.network(**call)) for call in calls]
    for call, outputs in zip(calls, expected):
        noisy = nudged({name: tensor.numpy() for name, tensor in call.items()})
        moved = subject.network(**{name: torch.from_numpy(array) for name, array in noisy.items()})
        if difference(_arrays(moved), outputs) > STEADINESS:
            return {"verdict": "unfit", "cause": "the network is random, or magnifies rounding errors"}
    for tensor in calls[0].values():
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    with suppress(torch._dynamo.exc.TorchDynamoException):
        if (whole := _compare(subject, calls, expected, fullgraph=True))["verdict"] != "left to PyTorch":
            return whole
    return _compare(subject, calls, expected, fullgraph=False)


def _compare(subject: Subject, calls: list[dict], expected: list[Arrays], fullgraph: bool) -> Record:
    """With `fullgraph`, Dynamo traces numbers and sizes that come from data. Otherwise it cuts there."""
    torch.compiler.reset()
    counts = torch._dynamo.utils.counters
    counts.clear()
    fast = torch.compile(subject.network, backend="graphkiln", fullgraph=fullgraph, options={"threads": 1})
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = [_arrays(fast(**call)) for call in calls]
    record = verdict_on(found, expected) | {"graphs": counts["stats"]["unique_graphs"]}
    causes = [
        text.removeprefix(FALLBACK) for each in caught if (text := str(each.message)).startswith(FALLBACK)
    ]
    if record["verdict"] == "agrees" and causes:
        print(causes[0])
        return record | {"verdict": "left to PyTorch", "cause": causes[0][:300]}
    if record["verdict"] == "agrees" and counts["graph_break"]:
        first = next(iter(counts["graph_break"])).strip().partition("\n")[0]
        return record | {"verdict": "agrees, in several graphs", "break": first}
    return record


def _arrays(result: object) -> Arrays:
    return {str(number): tensor.numpy() for number, tensor in enumerate(tensors_in(result))}
