"""A plan whose kernel would misread an operand is stopped before any code is generated."""

from dataclasses import replace

import pytest
from support import normal, parse
from support.plans import launches, planned
from support.processors import WIDEST

from graphkiln.planner.ir.expressions import rebuild
from graphkiln.planner.ir.verifier import BadPlan, verify_plan
from graphkiln.targets.cpu.microkernels.table import CpuMachine

CONV = "(float[n, 16, 8, 8] x) => (y) { y = Conv<pads = [1, 0, 1, 0]>(x, w) }"
ATTENTION = "(float[n, 2, 9, 8] x) => (y) { y = Attention(x, x, x) }"
FAULTS = [
    (CONV, "lhs", lambda k: k.k[-1], lambda loop, k: loop // 3, "lhs.*not linear in k"),
    (CONV, "lhs", lambda k: k.k[-1], lambda loop, k: 2 * loop, "lhs has the stride 2"),
    (CONV, "lhs", lambda k: k.m, lambda loop, k: k.n, r"lhs must not depend on \['n'\]"),
    (CONV, "store", lambda k: k.m, lambda loop, k: k.k[-1], "epilogue must not depend"),
    (ATTENTION, "queries", lambda k: k.depth, lambda loop, k: 2 * loop, "queries has the stride 2"),
    (ATTENTION, "keys", lambda k: k.key, lambda loop, k: loop // 2, "keys.*not linear in j"),
    (ATTENTION, "values", lambda k: k.feature, lambda loop, k: loop % 3, "values.*not linear in n"),
    (ATTENTION, "values", lambda k: k.key, lambda loop, k: loop + k.row, "values must not depend"),
]


@pytest.mark.parametrize(("graph", "operand", "loop_of", "spoil", "problem"), FAULTS)
def test_a_broken_assumption(graph, operand, loop_of, spoil, problem):
    plan = planned(parse(graph, opset=23, w=normal(20, 16, 3, 1)))
    launch = next(each for each in launches(plan) if hasattr(each.kernel, operand) and each.kernel.flops != 0)
    kernel, loop = launch.kernel, loop_of(launch.kernel)
    launch.kernel = replace(
        kernel, **{operand: rebuild(getattr(kernel, operand), {loop: spoil(loop, kernel)})}
    )
    with pytest.raises(BadPlan, match=problem):
        verify_plan(plan, CpuMachine(WIDEST))
