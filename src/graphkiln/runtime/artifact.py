"""One compilation of a model, as data and loaded, with the guards that say which calls it serves."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Module
from graphkiln.ir.shape_env import Guard
from graphkiln.ir.signature import TensorSpec, sizes_of
from graphkiln.ir.size import Shape, Symbol
from graphkiln.ir.types import Array
from graphkiln.runtime.feeds import from_box
from graphkiln.targets.base import Backend, Compiled, Executable, NativeCode


@immutable
class Artifact:
    """A variant as plain data. It is what the compiler makes, and what the cache keeps."""

    shapes: dict[str, Shape]
    guards: list[Guard]
    value_guards: list[list[tuple[Compiled, Array]]]
    """Run on the feeds, the last code of each must give its array, if all before it have given theirs."""
    code: Compiled
    outputs: tuple[TensorSpec, ...]
    is_random: bool
    broadcast_pattern: frozenset[str]
    """The sizes that it was specialised to broadcast, as text."""

    @property
    def weights(self) -> list[Any]:
        """Each is in the cache, between two offsets of a saved file, or an array."""
        codes = self.code, *(code for chain in self.value_guards for code, _ in chain)
        return [code.weights for code in codes if isinstance(code, NativeCode)]

    def with_weights(self, move: Callable[[Any], Any]) -> "Artifact":
        def moved(code: Compiled) -> Compiled:
            return replace(code, weights=move(code.weights)) if isinstance(code, NativeCode) else code

        value_guards = [[(moved(code), expected) for code, expected in chain] for chain in self.value_guards]
        return replace(self, code=moved(self.code), value_guards=value_guards)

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
                if guard.complaint is None or self.value_guards:
                    return None
                raise InputError(guard.condition.explain(guard.complaint, value_of))
        return sizes


class Variant:
    def __init__(self, artifact: Artifact, backend: Backend) -> None:
        def load(code: Compiled) -> Executable:
            if not isinstance(code, Module):
                return backend.load(code)
            from graphkiln.targets.ref import Reference  # It brings in all the ops.

            return Reference(code)

        self.guards, self.outputs, self.is_random = artifact.guards, artifact.outputs, artifact.is_random
        self.artifact, self.bind = artifact, artifact.bind
        self.last_needed = 0
        """On the clock of its `Variants`."""
        self.executable = load(artifact.code)
        self._value_guards = [
            [(load(code), expected) for code, expected in chain] for chain in artifact.value_guards
        ]
        self._boxed_outputs = [position for position, spec in enumerate(self.outputs) if spec.containers]

    def accepts_contents(self, feeds: Sequence[Array], sizes: dict[str, int]) -> bool:
        if not self._value_guards:
            return True

        def gives(code: Executable, expected: Array) -> bool:
            return np.array_equal(code.run(feeds, sizes, [None])[0], expected)

        return all(not all(starmap(gives, entry)) or gives(*last) for *entry, last in self._value_guards)

    def run(self, feeds: Sequence[Array], sizes: dict[str, int], into: Sequence[Array | None]) -> list[Any]:
        results = self.executable.run(feeds, sizes, into)
        for position in self._boxed_outputs:
            results[position] = from_box(self.outputs[position], results[position])
        return results
