"""The reference target: NumPy runs the module just as the importer made it.

No pass and no planner stands in between, so a fault in either shows as a difference from this target.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from graphkiln.ir.module import Module
from graphkiln.ir.types import Array
from graphkiln.ops.interpreter import interpret
from graphkiln.system.memory import out_of_memory, require_memory
from graphkiln.targets.base import Backend, CompileJob, Executable, NativeCode, Settings


class ReferenceBackend(Backend):
    generates_code = False

    def __init__(self, settings: Settings) -> None:
        pass

    def describe(self) -> str:
        return "NumPy"

    def lower(self, module: Module) -> Module:
        return module

    def compile(self, lowered: Module, job: CompileJob) -> Module:
        return lowered

    def load(self, code: NativeCode) -> Executable:
        raise AssertionError("the reference target has no native code")


class Reference:
    native_steps = 0
    arena_bytes = 0

    def __init__(self, module: Module) -> None:
        self._module = module
        self._uses = module.uses()
        self.host_steps = len(module.instructions)

    def run(
        self, inputs: Sequence[Array], sizes: Mapping[str, int], into: Sequence[Array | None]
    ) -> list[Array]:
        # A GPU's model has this check the contents of a few of its feeds, which may be on the GPU.
        inputs = [np.asarray(x) if self._uses[value] else x for value, x in zip(self._module.inputs, inputs)]
        return [_copy(array) for array in interpret(self._module, inputs, dict(sizes))]


def _copy(array: Array) -> Array:
    """It may be a view that repeats a few elements many times."""
    require_memory(array.nbytes)
    try:
        return array.copy()
    except MemoryError:
        raise out_of_memory(array.nbytes) from None
