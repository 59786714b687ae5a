"""What the kernels share whose steps must be taken in order: scatters, scans and sorts."""

from graphkiln.ir.size import bounds, stride_of
from graphkiln.planner.ir.kernels import Scan, Sequential, volume
from graphkiln.targets.cpu.codegen.frame import EmittedKernel
from graphkiln.targets.cpu.codegen.lockstep import CHAINS
from graphkiln.targets.cpu.codegen.scope import VectorScope
from graphkiln.targets.cpu.kernels.loop_nest import row_units
from graphkiln.targets.cpu.target import CpuTarget

STEP_WORK = 4


def lanes_for(kernel: Sequential, target: CpuTarget) -> int:
    """Rows share a vector if they lie side by side. A scan's step waits for the last, so it takes several."""
    if not kernel.rows or stride_of(kernel.store.offset, kernel.rows[-1]) != 1:
        return 1
    has_many = isinstance(kernel, Scan) and bounds(kernel.rows[-1].extent)[0] >= 2 * CHAINS * target.lanes
    return CHAINS * target.lanes if has_many else target.lanes


def code_for(root: VectorScope, kernel: Sequential, lanes: int, work: int) -> EmittedKernel:
    units = row_units(kernel.rows, lanes)
    return EmittedKernel(root.fn, units, units * volume(*kernel.steps) * work)
