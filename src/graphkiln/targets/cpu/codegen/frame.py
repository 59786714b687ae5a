"""What all kernels share: how they are called, how they divide their work, and how they report a fault.

    void kernel(int64 *registers, int64 *operands, int64 begin, int64 end, byte *scratch)

`operands` lists the VM's registers that hold the kernel's sizes, and then its buffers. The work is cut
into units, and a call does those from `begin` up to `end`. A unit's result never depends on which other
units are in the call, so any number of threads gives the same bits.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from graphkiln.ir.immutable import immutable
from graphkiln.ir.size import Size, Symbol
from graphkiln.planner.ir.expressions import Load, Store, walk
from graphkiln.planner.ir.kernels import Kernel
from graphkiln.targets.cpu.llvm.function import Function
from graphkiln.targets.cpu.llvm.values import I64, PTR, U8, U32, Int, Pointer, Reg, Type
from graphkiln.targets.cpu.runtime.bytecode import KERNEL_BYTES
from graphkiln.targets.cpu.target import CpuTarget
from graphkiln.targets.memory import CACHE_LINE

X86_FLUSHING_MODE = 0x9FE0
"""For x86's MXCSR: round to nearest, trap nothing, and take subnormal operands and results as zero."""
ARM_FLUSHING_MODE = 1 << 24
"""The same for Arm's FPCR."""


@immutable
class EmittedKernel:
    function: Function
    units: Size
    work: Size
    """Roughly how many vector instructions all the units take."""
    sizes: tuple[Size, ...] = ()
    slots: tuple[int, ...] = ()
    """Its operands are these sizes, and then the launch's buffers in these slots."""


class Frame:
    def __init__(self, kernel: Kernel, target: CpuTarget, more_sizes: int = 0) -> None:
        """`more_sizes` operands lie between those for the kernel's symbols and those for its buffers."""
        self.target = target
        self.fn = Function(kernel.kind, [PTR, PTR, I64, I64, PTR])
        registers, operands, self.begin, self.end, scratch = self.fn.parameters
        self._registers, self._operands = registers.pointing_at(I64), operands.pointing_at(I64)
        self.whole_scratch, self._scratch_used = scratch.pointing_at(U8), 0
        self.sizes: dict[Symbol, Reg] = {symbol: self.operand(n) for n, symbol in enumerate(kernel.symbols)}
        self.buffers: dict[int, Pointer] = {}
        written = {store.slot for store in kernel.stores}
        for node in walk(*kernel.roots):
            if isinstance(node, Load | Store) and node.slot not in self.buffers:
                address = self.operand(len(self.sizes) + more_sizes + node.slot).bitcast(PTR)
                self.buffers[node.slot] = Pointer(address, U8, constant=node.slot not in written)

    def operand(self, number: Int) -> Reg:
        return self._registers[self._operands[number]]

    def scratch(self, element: Type, count: int) -> Pointer:
        start = self._scratch_used + (-self._scratch_used % CACHE_LINE)
        self._scratch_used = start + count * element.bits // 8
        assert self._scratch_used <= KERNEL_BYTES
        return (self.whole_scratch + start).cast(element)

    def report_fault(self, check: Int, index: Reg, length: Reg) -> None:
        with self.fn.when(self._registers.compare_exchange(0, check + 1)):
            self._registers[1], self._registers[2] = index, length

    @contextmanager
    def flushing_subnormals(self) -> Iterator[None]:
        """Some processors multiply subnormal numbers a hundred times slower. In here they count as zero."""
        fn = self.fn
        if self.target.is_x86:
            callers, ours = fn.array(U32, 1), fn.variable(fn.constant(X86_FLUSHING_MODE, U32))
            fn.run("llvm.x86.sse.stmxcsr", callers)
            fn.run("llvm.x86.sse.ldmxcsr", ours)
            yield
            fn.run("llvm.x86.sse.ldmxcsr", callers)
        elif self.target.is_arm:
            mode = fn.call("llvm.aarch64.get.fpcr", I64)
            fn.run("llvm.aarch64.set.fpcr", ARM_FLUSHING_MODE)
            yield
            fn.run("llvm.aarch64.set.fpcr", mode)
        else:
            yield

    def runs(self, *counts: Int) -> Iterator[tuple[list[Reg], Reg, Reg]]:
        """Walk this call's units, which are the cells of an array of this shape.

        Yields the position along each axis but the last, and the range to do along the last.
        """
        fn, (*outer, length) = self.fn, counts
        if not outer:
            yield [], self.begin, self.end
            return
        first, left = fn.variable(self.begin % length), fn.variable(self.end - self.begin)
        rest, digits = self.begin // length, []
        for count in reversed(outer):
            digits.append(fn.variable(rest % count))
            rest //= count
        with fn.repeat() as leave_if:
            stop = (first.value + left.value).min(length)
            yield [digit.value for digit in reversed(digits)], first.value, stop
            left.value -= stop - first.value
            leave_if(left.value <= 0)
            first.value, carry = 0, fn.integer(1)
            for digit, count in zip(digits, reversed(outer)):
                wraps = (digit.value + carry).eq(count)
                digit.value, carry = wraps.select(0, digit.value + carry), wraps.to(I64)
