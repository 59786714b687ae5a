"""The kernel that runs other kernels on one band of rows after another.

    for each band of this call's rows
      for each stage
        call its kernel on just those rows

What passes between the stages lies in the thread's scratch memory, and so never leaves the cache. A unit of
work is one tile of the GEMM's rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphkiln.ir.size import (
    MAX_AXIS_LENGTH,
    Size,
    Symbol,
    by_moving_part,
    ceil_div,
    index_symbol,
    product,
    substitute,
    symbols_of,
    total,
)
from graphkiln.planner.ir.expressions import rebuild
from graphkiln.planner.ir.kernels import Bands, Gemm, Kernel
from graphkiln.targets.cpu.codegen.frame import EmittedKernel, Frame
from graphkiln.targets.cpu.codegen.scope import VectorScope
from graphkiln.targets.cpu.kernels.loop_nest import row_units
from graphkiln.targets.cpu.llvm.values import I64
from graphkiln.targets.cpu.microkernels.steps import RegisterTile
from graphkiln.targets.cpu.runtime.bytecode import BAND_BYTES, FAULT_REGISTERS, KERNEL_BYTES
from graphkiln.targets.cpu.target import CpuTarget
from graphkiln.targets.memory import CACHE_LINE

_FIRST = Symbol("band's first", "data", 0, MAX_AXIS_LENGTH)
_COUNT = "band's rows"


def _count(kernel: Bands) -> Symbol:
    return Symbol(_COUNT, "data", 1, kernel.height)


def stages_of(kernel: Bands) -> list[Kernel]:
    """The GEMM is cut down to one band. A transform need not be: a band is a range of its units."""
    gemm, row = kernel.gemm, index_symbol("row in band", _count(kernel))
    store, lhs = rebuild(gemm.store, {gemm.m: _FIRST + row}), rebuild(gemm.lhs, {gemm.m: _FIRST + row})
    return [replace(gemm, m=row, store=store, lhs=lhs) if stage is gemm else stage for stage in kernel.stages]


def emit_bands(kernel: Bands, codes: Sequence[EmittedKernel], target: CpuTarget) -> EmittedKernel:
    """It does for each stage what the VM does for a launch.

    All its numbers are operands, so kernels whose stages share their functions share this one too.
    """
    gemm, count, given = kernel.gemm, _count(kernel), _Operands()
    assert gemm.packing is not None
    mr = min(RegisterTile(target, gemm.packing).mr, kernel.height)
    grain = -(-mr // 2)  # Whole tiles would be too few for many cores.
    units = ceil_div(gemm.m.extent, grain)
    loop_sizes = [*map(given.general, (gemm.m.extent, kernel.height // mr * mr, grain))]
    offsets = {slot: given.general(offset) for slot, offset in _scratch_offsets(kernel)}
    arguments, work = [], []
    for stage, code in zip(kernel.stages, codes):
        if isinstance(stage, Gemm):
            span: tuple[Size, Size] = 0, given.general(code.units)
            work.append(units * substitute(code.work, {count: grain}))
        else:
            per_row = given.general(row_units(stage.rows[-1:], target.lanes))
            span = _FIRST * per_row, (_FIRST + count) * per_row
            work.append(code.work)
        arguments.append([*map(given.general, code.sizes), *span])

    frame = Frame(kernel, target, more_sizes=len(given.sizes))
    fn, numbered = frame.fn, enumerate(given.sizes, len(kernel.symbols))
    root = VectorScope(frame).at({symbol: frame.operand(n) for n, symbol in numbered})

    # The stages take turns in the registers, and the list of their operands only counts.
    first = len(FAULT_REGISTERS)
    length = first + max(len(code.sizes) + len(code.slots) for code in codes)
    registers, operands = fn.array(I64, length), fn.array(I64, length)
    registers[FAULT_REGISTERS[0]] = 0
    operands.store(fn.vector(range(length), I64))

    rows, height, unit = map(root.size, loop_sizes)
    stop = (frame.end * unit).min(rows)
    for top in fn.range(frame.begin * unit, stop, height):
        scope = root.at({_FIRST: top, count: (stop - top).min(height)})
        buffers = frame.buffers | {slot: frame.whole_scratch + scope.size(at) for slot, at in offsets.items()}
        for code, (*sizes, begin, end) in zip(codes, arguments):
            addresses = (buffers[slot].address.bitcast(I64) for slot in code.slots)
            for number, value in enumerate([*map(scope.size, sizes), *addresses], first):
                registers[number] = value
            fn.run(
                code.function,
                registers,
                operands + first,
                *map(scope.size, (begin, end)),
                frame.whole_scratch,
            )
    check, index, limit = (registers[number] for number in FAULT_REGISTERS)
    with fn.when(check.ne(0)):
        frame.report_fault(check - 1, index, limit)
    slots = tuple(range(max(frame.buffers) + 1))
    return EmittedKernel(fn, units, total(work), (*kernel.symbols, *given.sizes.values()), slots)


class _Operands:
    def __init__(self) -> None:
        self.sizes: dict[Symbol, Size] = {}

    def general(self, size: Size) -> Size:
        """The same size, with an operand for each factor that is the same in all bands."""
        factors = by_moving_part(size, _depends_on_band).items()
        return total(self._operand(factor) * product(atoms) for atoms, factor in factors)

    def _operand(self, size: Size) -> Symbol:
        symbol = Symbol(f"operand {len(self.sizes)}", "data", -MAX_AXIS_LENGTH)
        self.sizes[symbol] = size
        return symbol


def _depends_on_band(size: Size) -> bool:
    return any(symbol.name in (_FIRST.name, _COUNT) for symbol in symbols_of(size))


def _scratch_offsets(kernel: Bands) -> Iterator[tuple[int, Size]]:
    """For the slot of each buffer that holds just one band, where its row 0 would lie."""
    start = KERNEL_BYTES
    for buffer in kernel.buffers:
        yield buffer.slot, start - _FIRST * buffer.row_bytes
        start += buffer.bytes + -buffer.bytes % CACHE_LINE
    assert start <= KERNEL_BYTES + BAND_BYTES
