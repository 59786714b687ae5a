"""Decides which values are stored in memory. Every other one is computed inside the kernels that read it.

The module is walked backwards, carrying for each value the reads that later kernels make of it. A value
is inlined if that repeats no work: one kernel reads it, and each element once. A reduction is inlined,
even under a broadcast, if the kernel can compute it once for each of its rows.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace

from graphkiln import ops
from graphkiln.ir.immutable import immutable, mutable
from graphkiln.ir.module import Module, Value
from graphkiln.ir.size import Symbol, bounds, product, typical
from graphkiln.ops.views import Index
from graphkiln.planner.fusion.epilogues import Epilogue
from graphkiln.planner.ir.indices import loop_index, loops_in, loops_of, reduction_index
from graphkiln.planner.ir.kernels import volume
from graphkiln.planner.ir.overflow import is_composable
from graphkiln.planner.native import INLINABLE, is_native

MAX_BODY_DEPTH = 120
MAX_BODY_SIZE = 400
MAX_READS = 4
"""How many different elements of one value a kernel may compute, as a normalisation does in its passes."""
CHEAP = 8
"""Arithmetic on positions alone, of up to this many operations, is cheaper to repeat than to load."""
MAX_UNPACKING_OPS = 5
"""Dequantising, in up to this many operations, is cheaper to repeat than to store."""
FEW_ROWS = 8
MANY_TAPS = 9
SHORT_KERNEL = 1 << 15


@mutable
class _Kernel:
    loops: tuple[Symbol, ...]
    takes_reductions: bool
    rows: frozenset[Symbol] | None = None
    size: int = 0


@immutable
class _Read:
    kernel: _Kernel
    index: Index
    repeated: bool = False
    masked: bool = False
    in_window: bool = False
    """Whether each element is read by many windows."""
    depth: int = 0


def _is_dense_window(op: ops.Windows) -> bool:
    return set(op.strides) == {1} and typical(product(op.window)) >= MANY_TAPS


def stored_values(
    module: Module, epilogues: dict[Value, Epilogue], transposed: Container[Value]
) -> set[Value]:
    """The `transposed` values will lie as their readers need them to, even if they are inputs."""
    return _Fusion(module, epilogues, transposed).stored


class _Fusion:
    def __init__(
        self, module: Module, epilogues: dict[Value, Epilogue], transposed: Container[Value]
    ) -> None:
        self.stored = {*module.outputs, *epilogues}
        self._epilogues, self._transposed = epilogues, transposed
        self._in_epilogue = {value for epilogue in epilogues.values() for value in epilogue.values[:-1]}
        self._reads: dict[Value, dict[_Read, int]] = defaultdict(dict)
        self._cheap: dict[Value, int] = {}
        self._unpacked: dict[Value, int] = {}
        self._per_row: set[Value] = set()
        for instruction in module.instructions:
            if isinstance(instruction.op, (*INLINABLE, ops.Constant)):
                self._classify(instruction.results[0])
        for instruction in reversed(module.instructions):
            if not is_native(instruction):
                self.stored.update(instruction.results)
                self._need_in_memory(*instruction.args)
            elif isinstance(instruction.op, INLINABLE):
                self._place(instruction.results[0])
            elif instruction.results and isinstance(
                instruction.op, ops.Concat | ops.Scatter | ops.Cumulative | ops.Attention
            ):
                self._start_anchor(instruction.results[0])
            else:
                self.stored.update(set(instruction.results) - self._in_epilogue)
                self._need_in_memory(*instruction.args)

    def _classify(self, value: Value) -> None:
        """Note whether a value is cheap, and whether it is a reduction or pointwise work on one."""
        op = value.op
        if isinstance(op, ops.Constant):
            if ops.scalar_of(value) is not None:
                self._cheap[value] = 0
        elif isinstance(op, ops.Reduce):
            self._per_row.add(value)
        elif not isinstance(op, ops.Gather):
            cost = sum(self._cheap.get(arg, CHEAP + 1) for arg in value.args) + isinstance(op, ops.Map)
            if cost <= CHEAP and (value.dtype.kind in "biu" or not isinstance(op, ops.Map)):
                self._cheap[value] = cost
            if (depth := self._unpacking_depth(value)) <= MAX_UNPACKING_OPS:
                self._unpacked[value] = depth
            if not isinstance(op, ops.Broadcast) and not self._per_row.isdisjoint(value.args):
                self._per_row.add(value)

    def _unpacking_depth(self, value: Value) -> int:
        """How many operations lead to a value from a narrower one, if they only widen, shift and scale it."""
        sources, too_long = [arg for arg in value.args if arg not in self._cheap], MAX_UNPACKING_OPS + 1
        if isinstance(value.op, ops.Cast) and value.dtype.itemsize != value.args[0].dtype.itemsize:
            return 1 if value.dtype.itemsize > value.args[0].dtype.itemsize else too_long
        is_linear = isinstance(value.op, ops.Cast) or value.op in (ops.Map("sub"), ops.Map("mul"))
        return self._unpacked.get(sources[0], too_long) + 1 if is_linear and len(sources) == 1 else too_long

    def _need_in_memory(self, *values: Value) -> None:
        """These are read through strides, so whatever lies beneath their views must be stored."""
        for value in values:
            while isinstance(value.op, ops.View) and value not in self._epilogues:
                value = value.args[0]
            self.stored.add(value)

    def _start_anchor(self, value: Value) -> None:
        self.stored.add(value)
        op, args = value.op, value.args
        if isinstance(op, ops.Attention):
            self._need_in_memory(*args[:3])
            args = args[3:]
        for position, arg in enumerate(args):
            is_copy = isinstance(op, ops.Concat) or (isinstance(op, ops.Scatter) and position == 0)
            self._add(arg, self._new_kernel(arg, takes_reductions=is_copy))

    def _new_kernel(self, value: Value, takes_reductions: bool) -> _Read:
        index = loop_index(value.shape)
        return _Read(_Kernel(loops_in(*index), takes_reductions), index)

    def _add(self, value: Value, read: _Read) -> None:
        """Reads that differ only in their depth are one read."""
        key = replace(read, depth=0)
        self._reads[value][key] = max(self._reads[value].get(key, 0), read.depth + 1)

    def _place(self, value: Value) -> None:
        reads = [replace(read, depth=depth) for read, depth in self._reads.pop(value, {}).items()]
        if value not in self._in_epilogue and (value in self.stored or not self._can_inline(value, reads)):
            self.stored.add(value)
            reads = [self._new_kernel(value, takes_reductions=value not in self._epilogues)]
            if value in self._per_row and reads[0].kernel.takes_reductions:
                reads[0].kernel.rows = frozenset(reads[0].kernel.loops)
        for read in reads:
            read.kernel.size += 1
            self._read_operands(value, read)

    def _can_inline(self, value: Value, reads: list[_Read]) -> bool:
        op = value.op
        if any(read.depth > MAX_BODY_DEPTH or not is_composable(value, read.index) for read in reads):
            return False
        pads_input = isinstance(op, ops.Pad) and not (value.args[0].args or value.args[0] in self._transposed)
        if pads_input and any(read.in_window for read in reads):
            return False  # An input lies row by row, so each tap would need a mask for its lanes.
        if isinstance(op, ops.View | ops.Pad) or value in self._cheap or value in self._unpacked or not reads:
            return True
        kernel = reads[0].kernel
        if any(read.kernel is not kernel for read in reads) or kernel.size > MAX_BODY_SIZE:
            return False
        repeated = any(read.repeated for read in reads)
        if isinstance(op, ops.Reduce) or (repeated and value in self._per_row):
            return self._fits_rows(value, reads)
        return not repeated and len(reads) <= MAX_READS

    def _fits_rows(self, value: Value, reads: list[_Read]) -> bool:
        """Whether the kernel has, or can be given, rows that match the elements of `value` one to one."""
        kernel, index = reads[0].kernel, reads[0].index
        if not kernel.takes_reductions or any(read.masked or read.index != index for read in reads):
            return False
        rows = frozenset(loops_of(*index))
        if (
            not rows <= set(kernel.loops)
            or volume(*rows) != value.type.count
            or kernel.rows not in (None, rows)
        ):
            return False
        has_inner_loops = len(rows) < len(kernel.loops)
        if (
            has_inner_loops
            and bounds(volume(*rows))[1] < FEW_ROWS
            and bounds(volume(*kernel.loops))[1] > SHORT_KERNEL
        ):
            return False  # Threads share out rows, and these are too few.
        kernel.rows = rows
        return True

    def _read_operands(self, value: Value, read: _Read) -> None:
        op, args = value.op, value.args
        if isinstance(op, ops.View):
            repeated = read.repeated or isinstance(op, ops.Broadcast | ops.Windows)
            in_window = read.in_window or (isinstance(op, ops.Windows) and _is_dense_window(op))
            index = op.source_index(read.index, args[0].shape)
            self._add(args[0], replace(read, index=index, repeated=repeated, in_window=in_window))
        elif isinstance(op, ops.Pad):
            index = tuple(position - before for position, before in zip(read.index, op.before))
            self._add(args[0], replace(read, index=index, masked=True))
            self._add(args[1], replace(read, index=(), repeated=True))
        elif isinstance(op, ops.Reduce):
            index, _ = reduction_index(op, args[0].shape, read.index)
            self._add(args[0], replace(read, index=index, repeated=False))
        else:
            if isinstance(op, ops.Gather):
                self._need_in_memory(args[0])
                args, read = args[1:], replace(read, depth=read.depth + 2)  # Its index is checked and placed.
            for arg in args:
                self._add(arg, read)
