"""Finds the pointwise work that a GEMM can do on its result before storing it."""

import heapq
from collections import defaultdict

from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Instruction, Module, Value
from graphkiln.ir.size import Shape
from graphkiln.ir.types import BOOL
from graphkiln.ops import Bitcast, Cast, Conv, Map, MatMul, Reshape, Transpose
from graphkiln.ops.grouped import GroupedMatMul
from graphkiln.ops.views import Index
from graphkiln.planner.layout import channels_last, strides_after, strides_for
from graphkiln.planner.native import is_native

MAX_EPILOGUE_LENGTH = 40


@immutable
class Epilogue:
    values: tuple[Value, ...]
    """The GEMM first, and the value that is stored last. Nothing outside reads any but the last."""
    strides: Shape
    """The layout of the stored value in which the GEMM's columns run along memory."""

    @property
    def gemm(self) -> Value:
        return self.values[0]


def index_after(view: Value, index: Index) -> Index:
    """Where the element of a reshape's or a transpose's operand at `index` ends up."""
    if isinstance(view.op, Transpose):
        return tuple(index[axis] for axis in view.op.perm)
    return Reshape(view.args[0].shape).source_index(index, view.shape)


def find_epilogues(module: Module) -> dict[Value, Epilogue]:
    """The epilogue of each GEMM, by the value that it stores."""
    users: dict[Value, list[int]] = defaultdict(list)
    for position, instruction in enumerate(module.instructions):
        for arg in set(instruction.args):
            users[arg].append(position)
    for output in module.outputs:
        users[output].append(len(module.instructions))
    found: dict[Value, Epilogue] = {}
    taken: set[Instruction] = set()
    for instruction in module.instructions:
        if isinstance(instruction.op, MatMul | GroupedMatMul | Conv) and is_native(instruction):
            epilogue = _grow(instruction.results[0], module, users, taken)
            taken.update(value.instruction for value in epilogue.values)
            found[epilogue.values[-1]] = epilogue
    return found


def _grow(gemm: Value, module: Module, users: dict[Value, list[int]], taken: set[Instruction]) -> Epilogue:
    """Take in consumers in order, and keep the last point at which just one value is still needed."""
    strides: Shape | None = (
        channels_last(gemm.shape) if isinstance(gemm.op, Conv) else strides_for(gemm.shape)
    )
    assert strides is not None
    values, best = [gemm], Epilogue((gemm,), strides)
    waiting = sorted(users[gemm])
    while waiting and waiting[0] < len(module.instructions) and len(values) < MAX_EPILOGUE_LENGTH:
        position = waiting[0]
        while waiting and waiting[0] == position:
            heapq.heappop(waiting)
        instruction = module.instructions[position]
        op = instruction.op
        if instruction in taken or not is_native(instruction):
            break
        if isinstance(op, Reshape | Transpose) and not waiting:
            strides = strides_after(op, instruction.args[0].shape, strides)
        elif not isinstance(op, Map | Cast | Bitcast):
            break
        if strides is None:
            break
        (value,) = instruction.results
        values.append(value)
        # Once the sums have been narrowed, whoever reads them can widen them again.
        kept = best.values[-1].dtype
        is_wider = kept != BOOL and kept.itemsize < min(value.dtype.itemsize, 4)
        if not waiting and (
            (isinstance(op, Map | Cast | Bitcast) and not is_wider) or value in module.outputs
        ):
            best = Epilogue(tuple(values), strides)
        for user in users[value]:
            heapq.heappush(waiting, user)
    return best
