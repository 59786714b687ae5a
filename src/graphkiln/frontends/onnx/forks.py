"""Records some nodes twice, as the two sides of a branch, where a rank depends on data.

Usually each rank gets a variant, which a value guard picks before the run. No guard can foresee what
changes from trip to trip of a loop, or a random draw. But such a rank seldom matters for long: a few nodes
later, a sum or a reshape gives the same rank either way. So the branch ends there.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import onnx

from graphkiln.frontends.onnx.order import names_read
from graphkiln.frontends.onnx.questions import Answers, Fork
from graphkiln.ir.condition import equal
from graphkiln.ir.module import Value
from graphkiln.ir.types import BoxType
from graphkiln.ops import Builder
from graphkiln.ops.recorder import StructureVaries

MAX_FORKS = 3
"""Within one another. Each doubles the code."""

Nodes: TypeAlias = Sequence[onnx.NodeProto]
Run: TypeAlias = Callable[[Builder, Nodes, Sequence[str], Answers], Sequence[Value]]
"""Records nodes, of which the first gets the answers, and returns the values of these names."""


@dataclass
class _Unsettled(Exception):
    names: set[str]
    """Of the values in which the two sides differ too much for the branch to end with them."""


class Progress(NamedTuple):
    values: dict[str, Value]
    """Those that were recorded and are still needed."""
    left: Nodes
    answers: Answers = ()
    """For the first of the nodes that are left."""


def record_fork(
    b: Builder, fork: Fork, nodes: Nodes, outputs: Sequence[str], run: Run, depth: int
) -> Progress:
    """Record the first node, which forked, and as few others as it takes for the two sides to agree.

    `depth` counts the forks of the same graph that the nodes lie within.
    """
    if depth == MAX_FORKS:
        raise fork.refusal
    reads, taken = [names_read(node) for node in nodes], {0}
    while True:
        inside, left = [nodes[n] for n in sorted(taken)], [n for n in range(len(nodes)) if n not in taken]
        read_later = {name for n in left for name in reads[n]}
        needed = read_later.union(outputs) - {""}
        names = [name for node in inside for name in node.output if name in needed]
        try:
            values = _branch(b, fork, inside, names, read_later, run)
        except _Unsettled as unsettled:
            if unsettled.names.isdisjoint(read_later):
                if depth:
                    raise  # The fork around this one has more nodes to take.
                return _without_rare_case(b, fork, nodes)
            wanted: set[str] = set()
            for n in reversed(left):
                if reads[n] & unsettled.names or wanted.intersection(nodes[n].output):
                    taken.add(n)
                    wanted |= reads[n]
        else:
            return Progress(dict(zip(names, values)), [nodes[n] for n in left])


def _branch(
    b: Builder, fork: Fork, nodes: Nodes, names: Sequence[str], read_later: set[str], run: Run
) -> Sequence[Value]:
    results: dict[bool, Sequence[Value]] = {}

    def side(b: Builder, answer: bool) -> Sequence[Value]:
        results[answer] = run(b, nodes, names, (*fork.earlier, answer))
        if unsettled := {
            name
            for name, own, other in zip(names, results[answer], results.get(not answer, ()))
            if own.rank != other.rank or (name in read_later and _differ(own, other))
        }:
            raise _Unsettled(unsettled)
        return results[answer]

    return b.branch(fork.condition, partial(side, answer=True), partial(side, answer=False))


def _without_rare_case(b: Builder, fork: Fork, nodes: Nodes) -> Progress:
    """The rank of one of the graph's outputs depends on the answer. A loop can still unroll its trips."""
    if isinstance(fork.refusal, StructureVaries) or not fork.is_rare:
        raise fork.refusal
    complaint = f"{fork.refusal}, and this draw would change the rank of an output"
    b.require(equal(b.truth(fork.condition), 0), complaint)
    return Progress({}, nodes, (*fork.earlier, False))


def _differ(first: Value, second: Value) -> bool:
    """Fixed lengths count too, since that of a shape is a rank."""
    if isinstance(first.type, BoxType) or isinstance(second.type, BoxType):
        return first.type != second.type
    return first.rank != second.rank or any(
        isinstance(one, int) and isinstance(other, int) and one != other
        for one, other in zip(first.shape, second.shape)
    )
