"""A family of timm is one of its modules, and is represented by the member with the fewest parameters."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from benchmarks.sweep.cases import Case
from benchmarks.sweep.libraries import timm
from benchmarks.sweep.subjects import Subject, TooLarge, at_most, image_sizes

CLASSES = 37


class Uninitialised(TorchFunctionMode):
    """Leaves out the work that fills weights in place, which is most of the time that building takes."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__.endswith("_") and not function.__name__.startswith("_"):
            return args[0] if args else kwargs["tensor"]
        if function.__name__ == "any":  # `trunc_normal_` draws again for as long as any is out of range.
            return False
        return function(*args, **(kwargs or {}))


def families() -> list[str]:
    return sorted(timm.list_modules())


def attempts(case: Case) -> Iterator[Callable[[], Subject]]:
    note = case.folder.parent / "member"  # The search takes as long as an export, so both exporters share it.
    if not note.exists():
        note.write_text(_smallest(case.family))
    member = note.read_text()
    settings = timm.get_pretrained_cfg(member)
    side = settings.input_size[-1] if settings else 224
    fixed = settings and settings.fixed_input_size
    ways = [(128, {"img_size": 128})] if fixed else [(64, {}), (128, {})]
    for shorten in True, False:
        for size, options in [*ways, (side, {})]:
            yield partial(_build, member, size, options, shorten)


def _smallest(family: str) -> str:
    fewest, smallest = math.inf, None
    for member in timm.list_models(module=family, exclude_filters="test_*"):
        with suppress(TooLarge), at_most(fewest - 1), Uninitialised():
            network = timm.create_model(member, num_classes=CLASSES)
            fewest, smallest = sum(parameter.numel() for parameter in network.parameters()), member
    return smallest


def _build(member: str, side: int, options: dict[str, int], shorten: bool) -> Subject:
    network = timm.create_model(member, num_classes=CLASSES, exportable=True, **options)
    if shorten:
        _drop_repeats(network)
    argument = network.forward.__code__.co_varnames[1]
    sizes = image_sizes(side, side)
    return Subject(member, network, lambda batch, size: {argument: torch.randn(batch, 3, *sizes[size])})


def _drop_repeats(module: nn.Module) -> None:
    """Keeps the first block of each kind in every stage."""
    if isinstance(module, nn.Sequential | nn.ModuleList):
        kinds = [_kind(block) for block in module]
        for index in reversed(range(len(kinds))):
            if len(kinds[index]) > 1 and kinds[index] in kinds[:index]:
                del module[index]
    for child in module.children():
        _drop_repeats(child)


def _kind(block: nn.Module) -> list[object]:
    """The types and settings of its parts. Floats are left out, since rates of dropout grow with depth."""
    return [
        (
            type(part),
            {key: value for key, value in vars(part).items() if isinstance(value, int | str | tuple)},
        )
        for part in block.modules()
    ]
