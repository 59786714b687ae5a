"""The kernel that stores updates at offsets that come from data."""

from graphkiln.planner.ir.kernels import ScatterUpdate
from graphkiln.targets.cpu.codegen.arithmetic import apply
from graphkiln.targets.cpu.codegen.frame import EmittedKernel, Frame
from graphkiln.targets.cpu.codegen.scope import VectorScope
from graphkiln.targets.cpu.kernels.loop_nest import each_row
from graphkiln.targets.cpu.kernels.sequential import STEP_WORK, code_for, lanes_for
from graphkiln.targets.cpu.target import CpuTarget


def emit_scatter(kernel: ScatterUpdate, target: CpuTarget) -> EmittedKernel:
    root, lanes, store = VectorScope(Frame(kernel, target)), lanes_for(kernel, target), kernel.store
    # A scalar loop is mostly checks of its indices, which LLVM can merge.
    root.fn.is_hot = lanes == 1
    for row in each_row(root, kernel.rows, lanes):
        for step in row.nest(kernel.steps):
            value = step.value(store.value)
            if kernel.combine:
                not_empty = tuple(symbol.extent - 1 for symbol in store.binds)
                value = apply(kernel.combine, step.read(store, not_empty), value)
            step.write(store, value)
    return code_for(root, kernel, lanes, STEP_WORK)
