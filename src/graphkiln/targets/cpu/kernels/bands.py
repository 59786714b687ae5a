"""The kernel that runs other kernels on one band of rows after another.

    for each band of this call's rows
      for each stage
        call its kernel on just those rows

What passes between the stages lies in the thread's scratch memory, and so never leaves the cache. A unit of
work is one tile of the GEMM's rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from graphkiln.ir.size import MAX_AXIS_LENGTH, Size, Symbol, ceil_div, index_symbol, substitute, total
from graphkiln.planner.ir.expressions import rebuild
from graphkiln.planner.ir.kernels import Bands, Gemm, Kernel
from graphkiln.targets.cpu.codegen.frame import EmittedKernel, Frame
from graphkiln.targets.cpu.codegen.scope import VectorScope
from graphkiln.targets.cpu.kernels.loop_nest import row_units
from graphkiln.targets.cpu.llvm.values import I64, U8, Pointer, Reg
from graphkiln.targets.cpu.microkernels.steps import RegisterTile
from graphkiln.targets.cpu.runtime.bytecode import BAND_BYTES, FAULT_REGISTERS, KERNEL_BYTES
from graphkiln.targets.cpu.target import CpuTarget
from graphkiln.targets.memory import CACHE_LINE

_FIRST = Symbol("band's first", "data", 0, MAX_AXIS_LENGTH)
_COUNT = Symbol("band's rows", "data", 1, BAND_BYTES)


def stages_of(kernel: Bands) -> list[Kernel]:
    """The GEMM is cut down to one band. A transform need not be: a band is a range of its units."""
    gemm, row = kernel.gemm, index_symbol("row in band", _COUNT)
    store, lhs = rebuild(gemm.store, {gemm.m: _FIRST + row}), rebuild(gemm.lhs, {gemm.m: _FIRST + row})
    return [replace(gemm, m=row, store=store, lhs=lhs) if stage is gemm else stage for stage in kernel.stages]


def emit_bands(kernel: Bands, codes: Sequence[EmittedKernel], target: CpuTarget) -> EmittedKernel:
    """It does for each stage what the VM does for a launch. Transforms' sizes are its own operands too."""
    gemm = kernel.gemm
    passed_on = [
        size for stage, code in zip(kernel.stages, codes) if stage is not gemm for size in code.sizes
    ]
    root = VectorScope(Frame(kernel, target, more_sizes=1 + len(passed_on)))
    fn, frame, rows = root.fn, root.frame, root.frame.operand(len(kernel.symbols))
    assert gemm.packing is not None
    mr = min(RegisterTile(target, gemm.packing).mr, kernel.height)
    height, grain = kernel.height // mr * mr, -(-mr // 2)  # Whole tiles would be too few for many cores.
    units = ceil_div(gemm.m.extent, grain)

    # The stages' operands lie end to end in the registers, and the list of them only counts.
    starts = [
        *accumulate((len(code.sizes) + len(code.slots) for code in codes), initial=len(FAULT_REGISTERS))
    ]
    registers, operands = fn.array(I64, starts[-1]), fn.array(I64, starts[-1])
    registers[FAULT_REGISTERS[0]] = 0
    for number in fn.range(0, starts[-1]):
        operands[number] = number
    taken = len(kernel.symbols) + 1
    for stage, code, start in zip(kernel.stages, codes, starts):
        if stage is not gemm:
            for number in fn.range(0, len(code.sizes)):
                registers[start + number] = frame.operand(taken + number)
            taken += len(code.sizes)

    work: list[Size] = []
    stop = (frame.end * grain).min(rows)
    for top in fn.range(frame.begin * grain, stop, height):
        count = (stop - top).min(height)
        scope, buffers = root.at({_FIRST: top, _COUNT: count}), _buffers(kernel, frame, top)
        for stage, code, start in zip(kernel.stages, codes, starts):
            if isinstance(stage, Gemm):
                for at, size in enumerate(code.sizes, start):
                    registers[at] = scope.size(size)
                begin, end = fn.integer(0), scope.size(code.units)
                work.append(units * substitute(code.work, {_COUNT: grain}))
            else:
                per_row = scope.size(row_units(stage.rows[-1:], target.lanes))
                begin, end = top * per_row, (top + count) * per_row
                work.append(code.work)
            for at, slot in enumerate(code.slots, start + len(code.sizes)):
                registers[at] = buffers[slot].cast(U8).address.bitcast(I64)
            fn.run(code.function, registers, operands + start, begin, end, frame.whole_scratch)
    check, index, length = (registers[number] for number in FAULT_REGISTERS)
    with fn.when(check.ne(0)):
        frame.report_fault(check - 1, index, length)
    sizes, slots = (*kernel.symbols, gemm.m.extent, *passed_on), tuple(range(max(frame.buffers) + 1))
    return EmittedKernel(fn, units, total(work), sizes, slots)


def _buffers(kernel: Bands, frame: Frame, top: Reg) -> dict[int, Pointer]:
    buffers, start = dict(frame.buffers), KERNEL_BYTES
    for buffer in kernel.buffers:
        buffers[buffer.slot] = frame.whole_scratch + (start - top * buffer.row_bytes)
        start += buffer.bytes + -buffer.bytes % CACHE_LINE
    assert start <= KERNEL_BYTES + BAND_BYTES
    return buffers
