"""The reference target: NumPy runs the module just as the importer made it.

No pass and no planner stands in between, so a fault in either shows as a difference from this target.
"""

from collections.abc import Mapping, Sequence

from graphkiln.ir.module import Module
from graphkiln.ir.types import Array
from graphkiln.ops.interpreter import interpret


class Reference:
    native_steps = 0
    arena_bytes = 0

    def __init__(self, module: Module) -> None:
        self._module = module
        self.host_steps = len(module.instructions)

    def run(
        self, inputs: Sequence[Array], sizes: Mapping[str, int], into: Sequence[Array | None]
    ) -> list[Array]:
        return [array.copy() for array in interpret(self._module, inputs, dict(sizes))]
