"""A way to share a kernel's work among programs, and how long that should take.

A kernel is compiled with a few schedules, and each launch takes the one that is quickest for its sizes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from graphkiln.ir.size import Size, Symbol, evaluate
from graphkiln.targets.gpu.target import Arch, Tile

MAX_WARPS = 16
BYTES_PER_CYCLE = 40
LATENCY = 900
LAUNCH = 3000
MERGE = 2500


@dataclass(frozen=True)
class Schedule:
    tile: Tile
    """As it fits this kernel. Its `k` counts elements."""
    parts: int
    """So many programs share the steps of each tile."""
    tiles: Size
    steps: Size
    step_cycles: float
    """For how long one step keeps the arithmetic units of an SM busy."""
    step_bytes: int
    result_bytes: int

    def cycles(self, arch: Arch, value_of: Callable[[Symbol], int]) -> float:
        tile, programs = self.tile, evaluate(self.tiles, value_of) * self.parts
        steps, turns = -(-evaluate(self.steps, value_of) // self.parts), -(-programs // arch.sms)
        resident = max(min(arch.shared_bytes // (tile.stages * self.step_bytes), MAX_WARPS // tile.warps), 1)
        step = max(self.step_cycles, self.step_bytes / BYTES_PER_CYCLE)
        busy = turns * (steps * step + self.result_bytes / BYTES_PER_CYCLE)
        waiting = -(-turns // resident) * LATENCY * (2 + steps / max(tile.stages - 1, 1) / 2)
        merge = MERGE + 2 * self.parts * self.result_bytes / BYTES_PER_CYCLE if self.parts > 1 else 0
        return LAUNCH + math.hypot(busy, waiting) + merge
