"""Nothing has timed these loops, so they are held to the assembly that `benchmarks.arm_loops` rates."""

from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.arm_loops import inner_loops, multiplications, spills, tiles

TILES = dict(tiles())
MIXES = {
    "neon-float32": {"fmla": 96},
    "neon-float16": {"fmla": 96, "fcvtl": 16},
    "neon-sdot": {"sdot": 96},
    "neon-usdot": {"sudot": 96},
    "neon-usmmla": {"usmmla": 48, "zip": 6},
    "neon-bfmmla": {"bfmmla": 48, "zip": 6},
    "neon-smmla": {"smmla": 48, "zip": 6},
    "neon-sdot, int4": {"sdot": 96},
    "neon-smmla, int4": {"smmla": 48, "zip": 6},
}
"""All that the busiest loop asks of the vector units."""
MAX_OTHER_INSTRUCTIONS = 29
"""Loads, prefetches and counting. A matrix product on a Neoverse V2 has no room for more."""


@pytest.mark.parametrize("name", TILES)
def test_the_vector_units_do_little_but_multiply_and_nothing_is_spilled(name):
    loops = inner_loops(TILES[name])
    assert len(loops) >= TILES[name].mr and not any(spills(loop.body) for loop in loops)
    words = [line.split() for line in loops[0].body]
    mix = Counter(opcode.rstrip("12") for opcode, first, *_ in words if first.startswith("v"))
    assert mix == MIXES[name]
    assert len(words) - mix.total() <= MAX_OTHER_INSTRUCTIONS
    if TILES[name].packing.blocks:
        assert not [line for line in spills(loops[0].before + loops[0].after) if "\tq" in line]


@pytest.mark.parametrize(("name", "vectors"), [("neon-float32", 3), ("neon-sdot", 2), ("neon-usmmla", 3)])
def test_narrower_tiles_spill_nothing_either(name, vectors):
    tile = replace(TILES[name], packing=replace(TILES[name].packing, nr=4 * vectors))
    busiest, *others = (loop.body for loop in inner_loops(tile))
    assert len(multiplications(busiest)) == tile.mr * vectors * tile.steps_at_once
    assert not any(map(spills, [busiest, *others]))
