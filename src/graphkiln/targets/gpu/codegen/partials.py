"""Lets several programs share a sum, within one launch.

Each leaves its part in the scratch memory, and the one that finishes last joins them all. It takes them in
the order of their numbers, so the result does not depend on which one that is.
"""

from collections.abc import Mapping

from graphkiln.ir.size import Size, total
from graphkiln.ir.types import DType
from graphkiln.targets.gpu.codegen.arithmetic import type_name
from graphkiln.targets.gpu.codegen.scope import BlockScope
from graphkiln.targets.gpu.schedule import TileSchedule
from graphkiln.targets.gpu.source import SCRATCH_BYTES, SCRATCH_COUNTERS


def share_of(scope: BlockScope, first: str, stop: str, part: Size, parts: int) -> tuple[str, str]:
    """The steps that fall to one part."""
    each = scope.let(f"({stop} - {first} + {parts - 1}) // {parts}", "each")
    start = scope.let(f"{first} + {scope.size(part)} * {each}", "start")
    return start, scope.let(f"tl.minimum({start} + {each}, {stop})", "stop")


def gather_parts(
    scope: BlockScope, schedule: TileSchedule, part: Size, dtype: DType, widths: Mapping[str, int]
) -> tuple[BlockScope, list[list[str]]]:
    """The scope of the program that finishes a tile, and there each part's blocks.

    `widths` names this program's blocks, each of which has the rows of a tile, and elements of 4 bytes.
    """
    rows, parts = schedule.tile.rows, schedule.parts
    record = rows * sum(widths.values())
    scope.assume(SCRATCH_COUNTERS - schedule.tiles)
    scope.assume(SCRATCH_BYTES // 4 - SCRATCH_COUNTERS - schedule.tiles * parts * record)
    tile = scope.let(f"tl.program_id(0) // {parts}", "tile")
    start = (
        f"scratch.to(tl.pointer_type({type_name(dtype)})) + {SCRATCH_COUNTERS} + {tile} * {parts * record}"
    )
    pointers: dict[str, str] = {}
    for name, width in widths.items():
        lanes = f"tl.arange(0, {rows})[:, None] * {width} + tl.arange(0, {width})[None, :]"
        before = rows * total(widths[other] for other in pointers)
        pointers[name] = scope.let(f"{start} + {before} + ({lanes})", "pointers")
        scope.line(f"tl.store({pointers[name]} + {scope.size(part * record)}, {name})")
    last = scope.branch(f"device.arrives_last(scratch + {tile}, {parts})")
    return last, [
        [last.let(f"tl.load({at} + {n * record}, cache_modifier='.cg')", "part") for at in pointers.values()]
        for n in range(parts)
    ]
