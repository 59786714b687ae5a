import numpy as np
import pytest
from support import assert_close, normal
from support.native import native_executable

import graphkiln as gk
from graphkiln.ir.size import Symbol
from graphkiln.ir.types import FLOAT32, INT64, TensorType
from graphkiln.ops import Builder, MatMul
from graphkiln.ops.grouped import GroupedMatMul
from graphkiln.ops.quantized import BlockMatMul
from graphkiln.planner.scheduler import make_plan
from graphkiln.targets.cpu.host import host_target
from graphkiln.targets.cpu.microkernels.table import CpuMachine

K = N = 64


def grouped(gemm, *stacks):
    b, rows = Builder(), Symbol("rows")
    x, groups = b.input("x", TensorType(FLOAT32, (rows, K))), b.input("groups", TensorType(INT64, (rows,)))
    return b.finish([b.emit(GroupedMatMul(gemm, few_rows=3), x, *map(b.constant, stacks), groups)])


def test_rows_may_come_in_any_order_and_bad_groups_are_caught():
    weights = normal(5, K, N)
    executable = native_executable(grouped(MatMul(), weights))
    for groups in [], [4], [2, 0, -1], [1] * 4, [3] * 17 + [0, 3, 4, 4, -5]:
        x, groups = normal(len(groups), K), np.array(groups, np.int64)
        (result,) = executable.run([x, groups], {"rows": len(x)}, [None])
        assert_close(result, np.einsum("mk,mkn->mn", x, weights[groups]))
    for groups in [5], [0, 0, 0, 1, 5]:
        with pytest.raises(gk.InputError, match="the index 5 is out of range"):
            executable.run([normal(len(groups), K), np.array(groups)], {"rows": len(groups)}, [None])


def test_the_plan_does_not_grow_with_the_stack_which_is_packed_once_as_codes():
    lengths = set()
    for count in 2, 200:
        codes, scales = np.zeros((count, N, 2, 16), np.uint8), normal(count, N, 2)
        module = grouped(BlockMatMul(4, 32), codes, np.full_like(scales, 8), scales)
        plan = make_plan(module, CpuMachine(host_target()))
        (packed,) = {buffer for step in plan.steps for buffer in step.buffers if buffer.kind == "packed"}
        assert packed.bytes == codes.nbytes + scales.nbytes
        lengths.add(len(plan.steps))
    assert len(lengths) == 1
