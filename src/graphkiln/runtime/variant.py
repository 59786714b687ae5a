"""One compilation of a model, and the guards that say which calls it serves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.facts import Guard
from graphkiln.ir.signature import TensorSpec, sizes_of
from graphkiln.ir.size import Shape, Symbol
from graphkiln.ir.types import Array
from graphkiln.runtime.feeds import from_box
from graphkiln.targets import Executable


@dataclass(frozen=True)
class Contract:
    """What a variant asks of a call, and what it gives back."""

    shapes: dict[str, Shape]
    guards: list[Guard]
    outputs: tuple[TensorSpec, ...]
    is_random: bool
    probes: Sequence[tuple[Executable, Array]] = ()
    """Guards on contents: each, run on the feeds, must give its array."""

    def admit(self, specs: Sequence[TensorSpec], feeds: Sequence[Array]) -> dict[str, int] | None:
        """The value of each input symbol, or None if these feeds need another variant."""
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
        return sizes if self.admits_contents(feeds, sizes) else None

    def admits_contents(self, feeds: Sequence[Array], sizes: dict[str, int]) -> bool:
        return not self.probes or all(
            np.array_equal(probe.run(feeds, sizes, [None])[0], expected) for probe, expected in self.probes
        )


class Variant:
    def __init__(self, contract: Contract, executable: Executable) -> None:
        self.contract, self.executable = contract, executable
        self.guards, self.outputs = contract.guards, contract.outputs
        self._boxed_outputs = [position for position, spec in enumerate(self.outputs) if spec.containers]

    def run(self, feeds: Sequence[Array], sizes: dict[str, int], into: Sequence[Array | None]) -> list[Any]:
        results = self.executable.run(feeds, sizes, into)
        for position in self._boxed_outputs:
            results[position] = from_box(self.outputs[position], results[position])
        return results
