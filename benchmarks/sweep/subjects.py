"""A subject is a PyTorch network with a way to make its feeds, ready for either exporter."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

Tensors = dict[str, torch.Tensor]
LAYERS = nn.Linear, nn.modules.conv._ConvNd


@dataclass
class Subject:
    name: str
    network: nn.Module
    feeds: Callable[[int, int], Tensors]
    """Makes random arguments of `forward`, from a batch size and an index into `image_sizes` or its like."""


class TooLarge(Exception):
    pass


def image_sizes(height: int, width: int) -> list[tuple[int, int]]:
    """The size to export at, two round ones, and an odd one."""
    return [
        (height, width),
        (height * 3 // 2, width * 2),
        (height * 2, width * 3 // 2),
        (height + 19, width + 37),
    ]


@contextmanager
def at_most(parameters: float) -> Iterator[None]:
    """Stops the building of a network as soon as it has more."""
    sizes = {}

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal parameters
        parameters -= parameter.numel() - sizes.get((module, name), 0)
        sizes[module, name] = parameter.numel()
        if parameters < 0:
            raise TooLarge("too many parameters")

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def tensors_in(result: Any) -> list[torch.Tensor]:
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, list | tuple):
        return [tensor for part in result for tensor in tensors_in(part)]
    return [result] if isinstance(result, torch.Tensor) else []


def randomise(network: nn.Module, feeds: Tensors, centring: float) -> None:
    """Gives weights under which every branch counts.

    Noise does away with zero biases and tiny layer scales. One run then scales each layer to give outputs of
    size 1, and gives each batch normalisation the statistics of what reaches it. It takes away the share
    `centring` of the mean: with all of it, a deep network can be chaotic.
    """
    for parameter in network.parameters():
        if parameter.is_floating_point():
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    hooks = {}

    def scale(layer: nn.Module, inputs: Any, output: Any) -> Any:
        hooks.pop(layer).remove()
        if not isinstance(output, torch.Tensor) or not (size := output.square().mean().sqrt()) > 0:
            return output
        for parameter in layer.parameters(recurse=False):
            parameter.div_(size)
        return output / size

    def measure(norm: nn.Module, inputs: Any) -> None:
        hooks.pop(norm).remove()
        channels = inputs[0].transpose(0, 1).flatten(1)
        if len(channels) == len(norm.running_mean):
            norm.running_mean.copy_(centring * channels.mean(1))
            variance = (channels - norm.running_mean[:, None]).square().mean(1)
            norm.running_var.copy_(variance + 0.1 * channels.square().mean())

    for module in network.modules():
        if isinstance(module, LAYERS) and isinstance(module.weight, nn.Parameter):
            hooks[module] = module.register_forward_hook(scale)
        elif getattr(module, "running_mean", None) is not None:
            hooks[module] = module.register_forward_pre_hook(measure)
    network(**feeds)
    for hook in hooks.values():
        hook.remove()
