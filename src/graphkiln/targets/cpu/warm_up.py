"""Compiles into the cache what nearly every model needs, on a core that the imports leave idle."""

import threading
from functools import cache

from graphkiln.ir.size import MAX_AXIS_LENGTH
from graphkiln.ir.types import FLOAT32
from graphkiln.system.parallel import meanwhile
from graphkiln.targets.cpu.llvm.object_code import compile_functions
from graphkiln.targets.cpu.microkernels.loop import microkernel
from graphkiln.targets.cpu.microkernels.steps import RegisterTile
from graphkiln.targets.cpu.microkernels.table import CpuMachine
from graphkiln.targets.cpu.runtime.entry_points import entry_points
from graphkiln.targets.cpu.target import CpuTarget


@cache
def warm_up(target: CpuTarget) -> threading.Thread | None:
    """That is the VM, and the microkernel of a wide GEMM in float32."""
    packing = CpuMachine(target).packing(FLOAT32, FLOAT32, MAX_AXIS_LENGTH)
    vm, gemm = entry_points(target.baseline), microkernel(RegisterTile(target, packing))

    def compile_both() -> None:
        compile_functions([gemm], target)
        compile_functions(vm, target.baseline, bundled=True)

    return meanwhile(compile_both)
