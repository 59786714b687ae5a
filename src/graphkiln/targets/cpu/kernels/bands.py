"""The kernel that runs other kernels on one band of rows after another.

    for each band of this call's rows
      for each stage
        call its kernel on just those rows

What passes between the stages lies in the thread's scratch memory, and so never leaves the cache. A unit of
work is one tile of the GEMM's rows.
"""

from collections.abc import Callable
from dataclasses import replace

from graphkiln.ir.size import Atom, Size, Symbol, ceil_div, index_symbol, substitute, total
from graphkiln.ops.views import unflatten
from graphkiln.planner.ir.expressions import rebuild
from graphkiln.planner.ir.kernels import Bands, Gemm, Kernel, LoopNest
from graphkiln.targets.cpu.codegen.frame import EmittedKernel, Frame
from graphkiln.targets.cpu.codegen.scope import VectorScope
from graphkiln.targets.cpu.llvm.values import I64, U8, Pointer
from graphkiln.targets.cpu.microkernels.steps import RegisterTile
from graphkiln.targets.cpu.runtime.bytecode import BAND_BYTES, FAULT_REGISTERS, KERNEL_BYTES
from graphkiln.targets.cpu.target import CpuTarget
from graphkiln.targets.memory import CACHE_LINE


def emit_bands(
    kernel: Bands, target: CpuTarget, emit: Callable[[Kernel, CpuTarget], EmittedKernel]
) -> EmittedKernel:
    root = VectorScope(Frame(kernel, target))
    fn, frame, gemm = root.fn, root.frame, kernel.gemm
    assert gemm.packing is not None
    mr = min(RegisterTile(target, gemm.packing).mr, kernel.height)
    height, grain = kernel.height // mr * mr, -(-mr // 2)  # Whole tiles would be too few for many cores.
    first, count = Symbol("band's first", "data", 0, gemm.m.high), Symbol("band's rows", "data", 1, height)
    stages = [_on_band(stage, first, count) for stage in kernel.stages]
    codes = [emit(stage, target) for stage in stages]
    stop = (frame.end * grain).min(root.size(gemm.m.extent))
    for top in fn.range(frame.begin * grain, stop, height):
        scope, buffers = root.at({first: top, count: (stop - top).min(height)}), dict(frame.buffers)
        start = KERNEL_BYTES
        for buffer in kernel.buffers:
            buffers[buffer.slot] = frame.whole_scratch + (start - top * buffer.row_bytes)
            start += buffer.bytes + -buffer.bytes % CACHE_LINE
        assert start <= KERNEL_BYTES + BAND_BYTES
        for stage, code in zip(stages, codes):
            _call(scope, stage, code, buffers)
    units = ceil_div(gemm.m.extent, grain)
    return EmittedKernel(fn, units, units * total(substitute(code.work, {count: grain}) for code in codes))


def _on_band(stage: Gemm | LoopNest, first: Symbol, count: Symbol) -> Kernel:
    row = index_symbol("row in band", count)
    loops = (stage.m,) if isinstance(stage, Gemm) else stage.rows[:-1]
    at: dict[Atom, Size] = dict(zip(loops, unflatten(first + row, tuple(loop.extent for loop in loops))))
    if isinstance(stage, Gemm):
        return replace(stage, m=row, store=rebuild(stage.store, at), lhs=rebuild(stage.lhs, at))
    store, *more = (rebuild(store, at) for store in stage.roots)
    ahead = tuple(rebuild(load, at) for load in stage.prefetches)
    return replace(stage, rows=(row, stage.rows[-1]), store=store, more_stores=tuple(more), prefetches=ahead)


def _call(scope: VectorScope, stage: Kernel, code: EmittedKernel, buffers: dict[int, Pointer]) -> None:
    """Do for a stage what the VM does for a launch."""
    fn, frame = scope.fn, scope.frame
    values = dict(enumerate(map(scope.size, stage.symbols)))
    values |= {len(values) + slot: buffer.cast(U8).address.bitcast(I64) for slot, buffer in buffers.items()}
    reserved = len(FAULT_REGISTERS)
    registers, operands = fn.array(I64, reserved + max(values) + 1), fn.array(I64, max(values) + 1)
    registers[FAULT_REGISTERS[0]] = 0
    for number, value in values.items():
        registers[reserved + number], operands[number] = value, reserved + number
    fn.run(code.function, registers, operands, 0, scope.size(code.units), frame.whole_scratch)
    check, index, length = (registers[number] for number in FAULT_REGISTERS)
    with fn.when(check.ne(0)):
        frame.report_fault(check - 1, index, length)
