"""Evaluates a body for several vectors at once, one operation after another.

An exponential is a long chain of instructions, each of which waits for the one before. A core looks only a
chain or two ahead, so left to itself it would leave arithmetic units idle.
"""

from collections.abc import Sequence

from graphkiln.planner.ir.expressions import Apply, ScalarExpr, Store, walk
from graphkiln.targets.cpu.codegen.arithmetic import apply, is_long
from graphkiln.targets.cpu.codegen.scope import VectorScope
from graphkiln.targets.cpu.llvm.values import concatenate

CHAINS = 4
"""So many vectors keep the units busy, and with their constants still fit in the registers."""


def _long_functions(*roots: ScalarExpr) -> list[Apply]:
    return [node for node in walk(*roots) if isinstance(node, Apply) and is_long(node.function, node.dtype)]


def chains_for(*roots: ScalarExpr) -> int:
    """How many vectors are best taken through a body together."""
    return CHAINS if _long_functions(*roots) else 1


def write_together(scopes: Sequence[VectorScope], store: Store) -> None:
    for node in _long_functions(store) if len(scopes) > 1 else ():
        operands = [[scope.value(arg) for scope in scopes] for arg in node.args]
        if (lanes := max(each[0].lanes for each in operands)) > 1:
            wide = apply(node.function, *(concatenate([x.splat(lanes) for x in each]) for each in operands))
            parts = (wide.shuffle(range(start, start + lanes)) for start in range(0, wide.lanes, lanes))
            scopes = [scope.at({node: part}) for scope, part in zip(scopes, parts)]
    for scope in scopes:
        scope.write(store)
