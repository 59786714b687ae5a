"""A way to share a kernel's work among programs, and how long that should take.

A kernel is compiled with a few schedules, and each launch takes the one that is quickest for its sizes.
"""

from collections.abc import Callable

from graphkiln.ir.immutable import immutable
from graphkiln.ir.size import Size, Symbol, evaluate
from graphkiln.targets.gpu.target import Arch, Tile

LAUNCH_CYCLES = 2500
LATENCY_CYCLES = 900
"""From asking for a block to having it."""
STEP_CYCLES = 60
"""Of barriers and addresses, in each step."""
JOIN_CYCLES = 2500
IDLE_CYCLES = 3000
"""If all SMs were idle. Weights come from memory only as fast as the busy ones can ask for them."""
UNFILLED_SLOWDOWN = 1.3
"""An SM that has no program is a certain loss, and the rest here is estimated. So a schedule that leaves one
idle must look this much quicker than the others."""
LOADED_BYTES = 40
"""What one SM moves in a cycle, here and in the next two."""
STORED_BYTES = 20
JOINED_BYTES = 20
UNPACKED_WEIGHTS = 32
"""In a cycle: into registers, and through shared memory for the matrix units."""
STAGED_WEIGHTS = 12
TALL_SLOWDOWN = 1.2
"""Against the arithmetic's peak: for 64 rows or more, for fewer, and for one."""
SHORT_SLOWDOWN = 2.5
VECTOR_SLOWDOWN = 1.0
EXPOSED = 0.3
"""The share of the shorter of working and waiting that the longer does not hide."""
MAX_UNROLLED = 4
"""A matrix-vector product with no more steps than this asks for all of them at once."""
REGISTERS, SPARE_REGISTERS = 65536, 64
"""Of an SM, and what a thread needs beside its sums."""


@immutable
class TileSchedule:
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
    unpacked: int = 0
    """The quantised weights in one step."""

    def cycles(self, arch: Arch, value_of: Callable[[Symbol], int]) -> float:
        """The busiest SM works on one program at a time, but waits for all that it holds at once."""
        tile, programs = self.tile, evaluate(self.tiles, value_of) * self.parts
        steps, turns = -(-evaluate(self.steps, value_of) // self.parts), -(-programs // arch.sms)
        slowdown = TALL_SLOWDOWN if tile.rows >= 64 else SHORT_SLOWDOWN if tile.rows > 1 else VECTOR_SLOWDOWN
        arithmetic = self.step_cycles * slowdown + self.unpacked / (
            UNPACKED_WEIGHTS if tile.rows == 1 else STAGED_WEIGHTS
        )
        step = STEP_CYCLES + max(arithmetic, self.step_bytes / LOADED_BYTES)
        working = turns * (steps * step + self.result_bytes / STORED_BYTES)
        in_flight = MAX_UNROLLED if tile.rows == 1 and steps <= MAX_UNROLLED else tile.stages
        waiting = -(-turns // self._resident(arch)) * LATENCY_CYCLES * (2 + steps / in_flight)
        joining = JOIN_CYCLES + self.parts * tile.rows * tile.columns * 4 / JOINED_BYTES
        return (1 if programs >= arch.sms else UNFILLED_SLOWDOWN) * (
            LAUNCH_CYCLES
            + IDLE_CYCLES * max(1 - programs / arch.sms, 0)
            + max(working, waiting)
            + EXPOSED * min(working, waiting)
            + (joining if self.parts > 1 else 0)
        )

    def _resident(self, arch: Arch) -> int:
        """How many programs an SM holds."""
        tile = self.tile
        registers = 2 * tile.rows * tile.columns + SPARE_REGISTERS * tile.warps * arch.warp_size
        by_memory = arch.shared_bytes // (tile.stages * self.step_bytes) if tile.rows > 1 else REGISTERS
        return max(min(by_memory, REGISTERS // registers), 1)
