"""From a module to an image. Nothing that only runs an image imports this file, or the generators."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import TypeVar

from graphkiln.ir.module import Module
from graphkiln.planner.ir.plan import Launch
from graphkiln.planner.scheduler import make_plan
from graphkiln.system.parallel import in_parallel
from graphkiln.targets.cpu.assembler import assemble
from graphkiln.targets.cpu.kernels import emit
from graphkiln.targets.cpu.llvm.object_code import MachineCode, compile_functions
from graphkiln.targets.cpu.microkernels.table import CpuMachine
from graphkiln.targets.cpu.runtime import thread_pool, vm
from graphkiln.targets.cpu.runtime.binary import CpuBinary
from graphkiln.targets.cpu.target import CpuTarget
from graphkiln.targets.steps import detach
from graphkiln.targets.weights import Weights

Home = TypeVar("Home")


def compile_module(
    module: Module,
    target: CpuTarget,
    donations: Mapping[int, int],
    house: Callable[[Weights], Home],
    threads: int = 1,
    progress: Callable[[int, int], None] | None = None,
) -> tuple[CpuBinary, Home]:
    """`house` puts the weights somewhere. It does so while LLVM is at work, if there are threads for both."""
    plan = make_plan(module, CpuMachine(target), donations)
    detach(plan)
    kernels = dict.fromkeys(step.kernel for step in plan.steps if isinstance(step, Launch))
    codes = {kernel: emit(kernel, target) for kernel in kernels}
    bytecode = assemble(plan, codes)
    weights = Weights([*bytecode.addresses, *(buffer for buffer, _ in plan.outputs)])
    functions = [code.function for code in codes.values()]
    jobs = partial(compile_functions, functions, target, threads, progress), partial(house, weights)
    machine_code, home = in_parallel(jobs, threads)
    return CpuBinary(
        target, plan, bytecode, machine_code, _vm_code(target.baseline), weights.offsets, weights.extents
    ), home


@cache
def _vm_code(target: CpuTarget) -> MachineCode:
    return compile_functions([vm.interpreter(target), thread_pool.worker(target)], target)
