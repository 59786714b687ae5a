"""The kernel for the transforms of Winograd's method, which multiply a square by a matrix on both sides.

    for each tile, and a few vectors of its channels
      for each column of the square:  combine its elements, into scratch memory
      for each row of that:           combine its elements, and store them

Only a column and a row are unrolled. A whole square would not fit the registers, and is slow to compile.
"""

from collections.abc import Iterator, Sequence

from graphkiln.ir.size import Symbol
from graphkiln.planner.ir.expressions import Accumulator, rebuild
from graphkiln.planner.ir.kernels import TileTransform
from graphkiln.targets.cpu.codegen.conversions import register_type
from graphkiln.targets.cpu.codegen.frame import EmittedKernel, Frame
from graphkiln.targets.cpu.codegen.lockstep import write_together
from graphkiln.targets.cpu.codegen.scope import VectorScope
from graphkiln.targets.cpu.kernels.loop_nest import row_counts, row_units
from graphkiln.targets.cpu.llvm.values import Pointer, Reg
from graphkiln.targets.cpu.target import CpuTarget

CHANNELS_AT_ONCE = 64
"""They share the work on addresses, and their squares take a small part of L1."""


def has_whole_vectors(kernel: TileTransform, target: CpuTarget) -> bool:
    return kernel.rows[-1].extent % target.lanes == 0


def emit_tile_transform(kernel: TileTransform, target: CpuTarget, _: bool) -> EmittedKernel:
    root, lanes, matrix = VectorScope(Frame(kernel, target)), target.lanes, kernel.matrix
    (*tiles, channel), (read_row, read_column), (row, column) = kernel.rows, kernel.reads, kernel.writes
    fn, side, accumulator = root.fn, len(matrix[0]), Accumulator(kernel.source.dtype)
    scratch = root.frame.scratch(register_type(accumulator.dtype), len(matrix) * side * CHANNELS_AT_ONCE)

    def vectors(
        scope: VectorScope, first: Reg, stop: Reg, unrolled: Symbol
    ) -> Iterator[tuple[VectorScope, Pointer]]:
        """Each one's scope, and where its square starts in scratch memory."""
        for vector in scope.vectors(channel, lanes, first, stop):
            for load in (load for load in kernel.prefetches if unrolled in load.symbols):
                for step in vector.nest([unrolled], unroll=True):
                    step.prefetch_ahead(load, 0)
            yield vector, scratch + (vector.first(channel) - first * lanes) * (len(matrix) * side)

    for position, begin, end in root.frame.runs(*map(root.size, row_counts(kernel.rows, lanes))):
        tile = root.at(dict(zip(tiles, position)))
        for first in fn.range(begin, end, CHANNELS_AT_ONCE // lanes):
            stop = (first + CHANNELS_AT_ONCE // lanes).min(end)
            for across in fn.range(0, side):
                for vector, square in vectors(tile.at({read_column: across}), first, stop, read_row):
                    line = [vector.value(rebuild(kernel.source, {read_row: n})) for n in range(side)]
                    for n, factors in enumerate(matrix):
                        (square + (across + n * side) * lanes).store(_combination(factors, line).splat(lanes))
            for down in fn.range(0, len(matrix)):
                for vector, square in vectors(tile.at({row: down}), first, stop, column):
                    line = [(square + (down * side + n) * lanes).load(lanes) for n in range(side)]
                    values = (_combination(factors, line) for factors in matrix)
                    elements = [vector.at({column: n, accumulator: x}) for n, x in enumerate(values)]
                    write_together(elements, kernel.store)
    return EmittedKernel(fn, row_units(kernel.rows, lanes), kernel.cost // lanes)


def _combination(factors: Sequence[float], vectors: Sequence[Reg]) -> Reg:
    """It starts with a term that needs no multiplication, if there is one."""
    terms = ((factor, vector) for factor, vector in zip(factors, vectors) if factor)
    (factor, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    if factor != 1:
        total *= factor
    for factor, vector in others:
        total = vector.fma(factor, total)
    return total
