"""One compilation of a model, and the guards that say which calls it serves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from graphkiln.cache import Block
from graphkiln.errors import InputError
from graphkiln.ir.facts import Guard
from graphkiln.ir.module import Module
from graphkiln.ir.signature import TensorSpec, sizes_of
from graphkiln.ir.size import Shape, Symbol
from graphkiln.ir.types import Array
from graphkiln.runtime.feeds import from_box
from graphkiln.targets import Executable
from graphkiln.targets.cpu import CpuExecutable
from graphkiln.targets.cpu.image import Image
from graphkiln.targets.ref import Reference


@dataclass(frozen=True)
class NativeCode:
    image: Image
    weights: Block | Array
    """They are in the cache, or else right here."""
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
    def weights(self) -> list[Block | Array]:
        codes = self.code, *(code for code, _ in self.probes)
        return [code.weights for code in codes if isinstance(code, NativeCode)]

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
    def __init__(self, blueprint: Blueprint, blocks: Mapping[Block, Array], threads: int) -> None:
        def load(code: Code) -> Executable:
            if isinstance(code, Module):
                return Reference(code)
            weights = blocks[code.weights] if isinstance(code.weights, Block) else code.weights
            return CpuExecutable(code.image, weights, threads, code.donated)

        self.guards, self.outputs, self.is_random = blueprint.guards, blueprint.outputs, blueprint.is_random
        self.bind = blueprint.bind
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
