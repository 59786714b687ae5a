"""One compilation of a model, and the guards that say which calls it serves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.facts import Guard
from graphkiln.ir.module import Module
from graphkiln.ir.signature import TensorSpec, sizes_of
from graphkiln.ir.size import Shape, Symbol
from graphkiln.ir.types import Array
from graphkiln.runtime.feeds import from_box
from graphkiln.storage.cache import Block
from graphkiln.targets import Executable
from graphkiln.targets.cpu import CpuExecutable
from graphkiln.targets.cpu.runtime.binary import CpuBinary
from graphkiln.targets.gpu.runtime.binary import GpuBinary
from graphkiln.targets.ref import Reference

Home: TypeAlias = Block | tuple[int, int] | Array
"""Weights are in the cache, between two offsets of a saved file, or right here."""


@dataclass(frozen=True)
class NativeCode:
    binary: CpuBinary | GpuBinary
    weights: Home
    donated: list[int]


Code: TypeAlias = NativeCode | Module
"""A module is run as it is, by the reference target."""


@dataclass(frozen=True)
class Blueprint:
    """A variant as plain data. It is what the compiler makes, and what the cache keeps."""

    shapes: dict[str, Shape]
    guards: list[Guard]
    probes: list[tuple[Code, Array]]
    """Guards on contents: each, run on the feeds, must give its array."""
    code: Code
    outputs: tuple[TensorSpec, ...]
    is_random: bool

    @property
    def weights(self) -> list[Home]:
        codes = self.code, *(code for code, _ in self.probes)
        return [code.weights for code in codes if isinstance(code, NativeCode)]

    def with_weights(self, move: Callable[[Any], Home]) -> "Blueprint":
        def moved(code: Code) -> Code:
            return replace(code, weights=move(code.weights)) if isinstance(code, NativeCode) else code

        probes = [(moved(code), expected) for code, expected in self.probes]
        return replace(self, code=moved(self.code), probes=probes)

    def bind(self, specs: Sequence[TensorSpec], feeds: Sequence[Array]) -> dict[str, int] | None:
        """The value of each input symbol, or None if feeds of these shapes need another variant."""
        fed = [(spec.name, feed.ndim) for spec, feed in zip(specs, feeds)]
        if fed != [(name, len(shape)) for name, shape in self.shapes.items()]:
            return None
        sizes = sizes_of(self.shapes, feeds)

        def value_of(symbol: Symbol) -> int:
            return sizes[symbol.name]

        for guard in self.guards:
            if not guard.condition.holds(value_of):
                # A complaint counts only if all that was assumed before it holds, contents included.
                if guard.complaint is None or self.probes:
                    return None
                raise InputError(guard.condition.explain(guard.complaint, value_of))
        return sizes


class Variant:
    def __init__(self, blueprint: Blueprint, threads: int) -> None:
        def load(code: Code) -> Executable:
            if isinstance(code, Module):
                return Reference(code)
            assert isinstance(code.weights, np.ndarray)
            if isinstance(code.binary, GpuBinary):
                from graphkiln.targets.gpu.runtime.executable import GpuExecutable

                return GpuExecutable(code.binary, code.weights, code.donated)
            return CpuExecutable(code.binary, code.weights, threads, code.donated)

        self.guards, self.outputs, self.is_random = blueprint.guards, blueprint.outputs, blueprint.is_random
        self.blueprint, self.bind = blueprint, blueprint.bind
        self.executable = load(blueprint.code)
        self._probes = [(load(code), expected) for code, expected in blueprint.probes]
        self._boxed_outputs = [position for position, spec in enumerate(self.outputs) if spec.containers]

    def accepts_contents(self, feeds: Sequence[Array], sizes: dict[str, int]) -> bool:
        return not self._probes or all(
            np.array_equal(probe.run(feeds, sizes, [None])[0], expected) for probe, expected in self._probes
        )

    def run(self, feeds: Sequence[Array], sizes: dict[str, int], into: Sequence[Array | None]) -> list[Any]:
        results = self.executable.run(feeds, sizes, into)
        for position in self._boxed_outputs:
            results[position] = from_box(self.outputs[position], results[position])
        return results
