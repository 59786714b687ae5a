"""How a GEMM is blocked for the caches. Any schedule gives the same bits, so a tuner may try others."""

from dataclasses import dataclass

from graphkiln.ir.size import bounds
from graphkiln.planner.ir.kernels import Gemm, volume
from graphkiln.targets.cpu.llvm.function import ZERO_BYTES
from graphkiln.targets.cpu.microkernels.steps import RegisterTile


@dataclass(frozen=True)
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
    """KC × NR of the weights take a quarter of L2.

    If all the weights stay in L2, MC is small. Threads then share out rows, not columns, so that each reads
    what it wrote in the kernel before.
    """
    l2_bytes = tile.target.l2_bytes
    weight_bytes = bounds(volume(*kernel.k, kernel.n))[1] * tile.rhs_step_bytes // tile.packing.nr
    stay_in_l2 = weight_bytes <= l2_bytes * 4 // 7
    return GemmSchedule(mc_tiles=8 if stay_in_l2 else 40, kc=min(l2_bytes // 4 // tile.rhs_step_bytes, 1024))
