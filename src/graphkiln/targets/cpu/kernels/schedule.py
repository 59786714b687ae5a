"""How a GEMM is blocked for the caches. Any schedule gives the same bits."""

from graphkiln.ir.immutable import immutable
from graphkiln.ir.size import bounds
from graphkiln.planner.ir.kernels import Gemm, volume
from graphkiln.targets.cpu.llvm.machine_code import ZERO_BYTES
from graphkiln.targets.cpu.microkernels.steps import RegisterTile
from graphkiln.targets.cpu.microkernels.unpacking import unpacking_for
from graphkiln.targets.cpu.runtime.bytecode import KERNEL_BYTES

RESIDENT_MC_TILES = 8
MAX_PREFETCH_STEP = 256
"""In bytes. A step of quantised blocks is much longer, but is no reason to look further ahead."""


@immutable
class GemmSchedule:
    mc_tiles: int
    """MC, in tiles of MR rows. It also splits the tasks, which are dealt a block of rows after another."""
    kc: int
    """KC, in steps."""
    max_taps: int = 64
    """How many taps of a window one pass over KC may cover. Each takes a line of the indirection buffer."""
    prefetch_bytes: int = 4096
    """How far ahead to prefetch weights that only one tile uses."""

    def check(self, kernel: Gemm, tile: RegisterTile) -> None:
        assert min(self.mc_tiles, self.kc, self.max_taps) >= 1
        if kernel.lhs.mask:
            assert self.kc * tile.lhs_step_bytes <= ZERO_BYTES, "a row in the padding would outrun its zeros"


def default_schedule(kernel: Gemm, tile: RegisterTile) -> GemmSchedule:
    """If all the weights stay in L2, MC is small.

    Threads then share out rows, not columns, so that each reads what it wrote in the kernel before.
    """
    blocking = tile.target.blocking
    weight_bytes = (
        bounds(volume(*kernel.groups, *kernel.k, kernel.n))[1] * tile.rhs_step_bytes // tile.packing.nr
    )
    row_bytes = min(blocking.lhs_tile_bytes // tile.mr, ZERO_BYTES)
    panel_steps = blocking.panel_bytes // tile.rhs_step_bytes
    if unpacking := unpacking_for(tile):
        panel_steps = min(blocking.panel_bytes, KERNEL_BYTES // 4) // unpacking.step_bytes
    return GemmSchedule(
        mc_tiles=RESIDENT_MC_TILES if weight_bytes <= blocking.resident_bytes else blocking.mc_tiles,
        kc=max(min(panel_steps, row_bytes // tile.lhs_step_bytes), 1),
        prefetch_bytes=blocking.prefetch_steps * min(tile.rhs_step_bytes, MAX_PREFETCH_STEP),
    )
