"""Runs each of PyTorch's operators on the samples that PyTorch tests it with, and compares it with eager."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from unittest import mock

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.utils._pytree import tree_leaves, tree_map_only

import graphkiln as gk
from benchmarks.sweep.agreement import TOLERANCE, difference
from benchmarks.sweep.cases import Arrays, Case, Record

Change = Callable[[torch.Tensor], torch.Tensor]
SAMPLES = 16
"""Of each operator. They share a graph, which is halved if it is refused, down to `SMALLEST` samples."""
SMALLEST = 4
_EXTREMES = torch.tensor([math.inf, -math.inf, math.nan])
FORMS: dict[str, tuple[torch.dtype, Change]] = {
    **{name: (getattr(torch, name), torch.clone) for name in ("float32", "int64", "uint8", "bool")},
    "large": (torch.float32, lambda x: x * 30),
    "small": (torch.float32, lambda x: x * 1e-6),
    "ties": (torch.float32, lambda x: (x / 4).round() + 0),
    "extremes": (
        torch.float32,
        lambda x: x.where(torch.rand(x.shape) > 0.1, _EXTREMES[torch.randint(3, x.shape)]),
    ),
}
"""The samples' type, and a change to their floats."""


@cache
def operators() -> dict[str, OpInfo]:
    return {each.full_name: each for each in op_db if not each.has_nondeterministic_output}


class _Samples(torch.nn.Module):
    """Each tensor of a sample is an input, so that nothing is folded."""

    def __init__(self, operator: OpInfo, samples: Sequence[SampleInput]) -> None:
        super().__init__()
        self._operator, self._arguments = operator, [(x.input, x.args, x.kwargs) for x in samples]
        self.inputs = tuple(x.clone() for x in tree_leaves(self._arguments) if torch.is_tensor(x))

    def forward(self, *tensors: torch.Tensor) -> list[list[torch.Tensor]]:
        given = iter(tensors)
        arguments = tree_map_only(torch.Tensor, lambda _: next(given), self._arguments)
        results = (self._operator(first, *args, **options) for first, args, options in arguments)
        return [[x for x in tree_leaves(result) if torch.is_tensor(x)] for result in results]

    def eager(self) -> list[Arrays]:
        results = self(*(x.clone() for x in self.inputs))
        return [{str(n): x.numpy(force=True) for n, x in enumerate(result)} for result in results]

    def compiled(self, like: list[Arrays]) -> list[Arrays]:
        try:
            program = torch.export.export(self, self.inputs)
        except Exception as error:
            raise gk.UnsupportedError(f"torch.export fails: {error}") from None
        model = gk.compile(program, threads=1)
        outputs = iter(model.run({x.name: y for x, y in zip(model.inputs, self.inputs)}).values())
        return [dict(zip(result, outputs)) for result in like]


@mock.patch("torch.manual_seed", id)  # Those two would hide a draw.
@mock.patch("torch.testing._utils.freeze_rng_state", nullcontext)
def _is_fit(operator: OpInfo, sample: SampleInput) -> bool:
    """It takes and gives tensors that NumPy can hold, and draws no random numbers."""
    state = torch.get_rng_state()
    try:
        network = _Samples(operator, [sample])
        _, (outputs,) = [x.numpy() for x in network.inputs], network.eager()
    except Exception:
        return False
    return bool(outputs) and torch.equal(state, torch.get_rng_state())


def _changed(sample: SampleInput, change: Change) -> SampleInput:
    def changed(x: object) -> object:
        return change(x) if torch.is_tensor(x) and x.is_floating_point() and x.layout == torch.strided else x

    return sample.transform(changed)


def check(case: Case) -> Record:
    warnings.simplefilter("ignore")
    operator, (dtype, change) = operators()[case.family], FORMS[case.form]
    torch.manual_seed(0)
    samples = [*operator.sample_inputs("cpu", dtype)] if dtype in operator.supported_dtypes("cpu") else []
    chosen = (_changed(samples[n], change) for n in torch.randperm(len(samples))[:SAMPLES].sort()[0])
    waiting = [[sample for sample in chosen if _is_fit(operator, sample)]]
    if not waiting[0]:
        return {"verdict": "unfit"}
    wrong, refusals, agreeing = [], [], 0
    for group in waiting:
        expected = (network := _Samples(operator, group)).eager()
        try:
            errors = [*map(difference, network.compiled(expected), expected)]
        except gk.Error as error:
            refusals.append(" ".join(str(error).split())[:300])
            if len(group) > SMALLEST and "No ONNX function found" not in str(error):
                waiting += group[::2], group[1::2]
        else:
            wrong += [sample.summary() for sample, error in zip(group, errors) if error > TOLERANCE]
            agreeing += len(group)
    if wrong:
        return {"verdict": "wrong", "cause": f"{len(wrong)} of {agreeing}: {wrong[0]}", "samples": wrong}
    if agreeing < len(waiting[0]):
        return {"verdict": "partly refused" if agreeing else "refused", "cause": refusals[-1]}
    return {"verdict": "agrees"}


def warm_up(case: Case) -> None:
    torch.set_grad_enabled(False)
    check(case)
