"""The kernel for cumulative sums and products."""

from graphkiln.ops.reductions import identity_of
from graphkiln.planner.ir.kernels import Scan
from graphkiln.targets.cpu.codegen.arithmetic import apply
from graphkiln.targets.cpu.codegen.conversions import register_type, rounded
from graphkiln.targets.cpu.codegen.frame import EmittedKernel, Frame
from graphkiln.targets.cpu.codegen.scope import VectorScope
from graphkiln.targets.cpu.kernels.loop_nest import each_row
from graphkiln.targets.cpu.kernels.sequential import STEP_WORK, code_for, lanes_for
from graphkiln.targets.cpu.target import CpuTarget


def emit_scan(kernel: Scan, target: CpuTarget) -> EmittedKernel:
    root, lanes, store = VectorScope(Frame(kernel, target)), lanes_for(kernel, target), kernel.store
    identity = root.fn.constant(identity_of(kernel.combine, store.dtype), register_type(store.dtype))
    for row in each_row(root, kernel.rows, lanes):
        total = root.fn.variable(identity.splat(lanes))
        for step in row.nest(kernel.steps):
            total.value = rounded(
                apply(kernel.combine, total.value, step.value(store.value)), store.dtype, target
            )
            step.write(store, total.value)
    return code_for(root, kernel, lanes, STEP_WORK)
