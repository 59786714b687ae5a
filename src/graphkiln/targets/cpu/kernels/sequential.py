"""What the kernels share whose steps must be taken in order: scatters, scans and sorts."""

from graphkiln.ir.size import stride_of
from graphkiln.planner.ir.kernels import Sequential, volume
from graphkiln.targets.cpu.codegen.frame import Code
from graphkiln.targets.cpu.codegen.scope import Scope
from graphkiln.targets.cpu.kernels.loop_nest import row_units
from graphkiln.targets.cpu.target import Isa

STEP_WORK = 4


def lanes_for(kernel: Sequential, isa: Isa) -> int:
    """Rows share a vector if they lie side by side."""
    return isa.lanes if kernel.rows and stride_of(kernel.store.offset, kernel.rows[-1]) == 1 else 1


def code_for(root: Scope, kernel: Sequential, lanes: int, work: int) -> Code:
    units = row_units(kernel.rows, lanes)
    return Code(root.fn, units, units * volume(*kernel.steps) * work)
