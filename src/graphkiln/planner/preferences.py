"""The layouts in which ops would like to find their operands."""

from collections.abc import Iterator

from graphkiln import ops
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Instruction, Module, Value
from graphkiln.ir.size import Shape, Size, bounds, typical
from graphkiln.ir.types import FLOAT32
from graphkiln.ops.rules import compact
from graphkiln.planner.layout import MIN_TRANSPOSED_LENGTH, channels_last, strides_for
from graphkiln.planner.native import is_native

GATHERED_READS = 4
WINDOWED_READS = 16
"""With so many reads of each element, it pays to transpose a tensor so that vectors can make them."""
MAX_DEPTH = 6


@immutable
class Need:
    """A tensor is read so often that it is worth copying, unless one of these axes runs along memory."""

    value: Value
    axes: tuple[int, ...]

    @property
    def strides(self) -> Shape:
        fastest = self.axes[-1]
        return strides_for(self.value.shape, [*(a for a in range(self.value.rank) if a != fastest), fastest])


def wanted_layouts(module: Module) -> dict[Value, Shape]:
    """For the kernels that are free to choose the layout of what they write."""
    wanted = {}
    for instruction in module.instructions:
        if isinstance(instruction.op, ops.Conv):
            x = instruction.args[0]
            wanted[x] = channels_last(x.shape)
        elif isinstance(instruction.op, ops.Attention):
            bias = instruction.args[3]
            while (
                isinstance(bias.op, ops.Broadcast | ops.Reshape)
                and bias.args[0].shape[-2:] == bias.shape[-2:]
            ):
                bias = bias.args[0]
            # The kernel's vectors run across queries.
            wanted[bias] = strides_for(bias.shape, [*range(bias.rank - 2), bias.rank - 1, bias.rank - 2])
    return wanted


def layout_needs(module: Module) -> dict[Value, Need]:
    return {need.value: need for instruction in module.instructions for need in _needs_of(instruction, 1)}


def _needs_of(instruction: Instruction, trips: Size) -> Iterator[Need]:
    """What a loop's body needs of a tensor from outside is met once, before the loop."""
    if not is_native(instruction):
        return
    if isinstance(op := instruction.op, ops.Loop):
        operands = dict(zip(op.body.inputs[op.carried :], instruction.args[op.carried :]))
        for inner in op.body.instructions:
            for need in _needs_of(inner, trips * op.limit):
                if need.value in operands:
                    yield Need(operands[need.value], need.axes)
    elif isinstance(op, ops.Reduce):
        (terms,) = instruction.args
        for need, worthwhile in _sampled(terms, MAX_DEPTH):
            is_long = [bounds(need.value.shape[axis])[1] >= MIN_TRANSPOSED_LENGTH for axis in need.axes]
            axes = tuple(axis for axis, long in zip(need.axes, is_long) if long)
            is_worthwhile = typical(trips * terms.type.count) >= worthwhile * typical(need.value.type.count)
            if axes and is_worthwhile:
                yield Need(need.value, axes)


def _sampled(value: Value, depth: int, is_shared: bool = False) -> Iterator[tuple[Need, int]]:
    """The tensors whose samples a value combines, each with the reads that make a copy worthwhile.

    Windows that several maps share would be read a lane at a time, and so would padded bytes.
    """
    match value:
        case Value(ops.Gather(axes), [data, *indices]) if data.dtype == FLOAT32 and not is_shared:
            is_constant = [all(_repeats_along(x, axis) for x in indices) for axis in range(value.rank)]
            passing = (axis for axis, source in enumerate(axes) if source is not None and is_constant[source])
            yield Need(data, tuple(axis for axis in passing if axis > 0)), GATHERED_READS
        case Value(ops.Windows() as windows, [image]) if image.rank == len(windows.window) + 2:
            while isinstance(image.op, ops.Map | ops.Cast) and all(map(_is_scalar, image.args[1:])):
                image = image.args[0]
            is_padded = isinstance(image.op, ops.Pad)
            if image.dtype == FLOAT32 or (is_padded and image.dtype.itemsize == 1):
                is_slow = is_shared or image.dtype != FLOAT32
                yield Need(image.args[0] if is_padded else image, (1,)), 1 if is_slow else WINDOWED_READS
        case Value(ops.View() | ops.Map() as op, args) if depth:
            for arg in args:
                yield from _sampled(arg, depth - 1, is_shared or isinstance(op, ops.Broadcast))


def _is_scalar(value: Value) -> bool:
    return ops.scalar_of(value) is not None


def _repeats_along(value: Value, axis: int) -> bool:
    if isinstance(value.op, ops.Constant):
        return bool(compact(value.op.array).shape[axis] == 1)
    return isinstance(value.op, ops.Broadcast) and value.args[0].shape[axis] == 1
