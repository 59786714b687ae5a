"""The attention kernel. It goes through the keys once with an online softmax, so scores never reach memory.

The number of queries, known at run time, picks one of two ways: `prefill` for many, and `decode` for the
few that a language model has for one new token.
"""

from graphkiln.ir.condition import less_equal
from graphkiln.ir.size import ceil_div, product
from graphkiln.planner.ir.kernels import TiledAttention
from graphkiln.targets.cpu.codegen.frame import EmittedKernel, Frame
from graphkiln.targets.cpu.codegen.scope import VectorScope
from graphkiln.targets.cpu.kernels.attention import decode
from graphkiln.targets.cpu.kernels.attention.prefill import QueryBlock
from graphkiln.targets.cpu.microkernels.table import find_microkernel
from graphkiln.targets.cpu.target import CpuTarget


def emit_attention(kernel: TiledAttention, target: CpuTarget) -> EmittedKernel:
    """A unit of work is a single query or a vector of them, and a call joins its vectors into blocks.

    With a window, the keys that a block visits depend on all its queries. A unit is then a whole block.
    """
    root, rows = VectorScope(Frame(kernel, target)), kernel.row.extent
    fn, vectors = root.fn, ceil_div(rows, target.lanes)
    max_vectors = find_microkernel(target).max_vectors(target)
    joined = 1 if kernel.is_windowed else max_vectors
    units = ceil_div(vectors, max_vectors // joined)
    are_few = less_equal(rows, target.lanes // 2).as_size() if decode.suits(kernel, target) else 0
    counts = (*(loop.extent for loop in kernel.batch), units + are_few * (rows - units))
    with root.frame.flushing_subnormals():
        for batch, first, stop in root.frame.runs(*map(root.size, counts)):
            scope = root.at(dict(zip(kernel.batch, batch)))
            ways = [are_few] if isinstance(are_few, int) else [False, True]
            for is_decode in fn.switch(root.size(are_few), ways):
                if is_decode:
                    for row in fn.range(first, stop):
                        decode.attend(kernel, scope.at({kernel.row: row}))
                    continue
                blocks = (stop - first + (joined - 1)) // joined
                for block in fn.range(0, blocks):
                    edges = (first + (block + n) * (stop - first) // blocks for n in (0, 1))
                    start, end = (unit * root.size(vectors) // root.size(units) for unit in edges)
                    QueryBlock(kernel, scope, start, end - start).emit()
    steps = product(counts[:-1]) * vectors * (kernel.key.extent + target.lanes)
    return EmittedKernel(root.fn, product(counts), steps * (kernel.depth.extent + kernel.feature.extent))
