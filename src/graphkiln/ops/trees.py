"""The walk through decision trees."""

from collections.abc import Sequence

import numpy as np

from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Value
from graphkiln.ir.size import Size, ceil_div
from graphkiln.ir.types import INT32, Array, TensorType
from graphkiln.ops.builder import Builder
from graphkiln.ops.composite import Composite
from graphkiln.ops.indexing import Gather
from graphkiln.ops.leaves import scalar_of
from graphkiln.ops.nesting import Trip
from graphkiln.ops.rules import expect

STEPS_PER_TRIP = 2
"""The decomposition takes this many steps in one kernel, before it looks whether all walks have ended."""


@immutable
class TreeWalk(Composite):
    """The leaf that each row reaches from each root. The first `leaves` nodes are those.

    | operand   | shape           | meaning                                                                |
    |-----------|-----------------|------------------------------------------------------------------------|
    | rows      | [N, F]          | floats                                                                 |
    | roots     | [T]             | int32                                                                  |
    | features  | [nodes]         | int32: the column that a node looks at                                 |
    | low, high | [nodes]         | a closed interval, which can express every kind of comparison          |
    | children  | [nodes, 3]      | int32: where to go if the feature is outside it, inside it, or NaN     |

    All but the rows are constants, and whoever emits this has checked them: each number is in range, a leaf
    leads to itself, and no way down has more than `depth` branches.
    """

    leaves: int
    depth: int

    def infer(self, *args: TensorType) -> TensorType:
        rows, roots, features, low, high, children = args
        super().infer(rows)
        fits = low == high == TensorType(rows.dtype, features.shape) and children.shape == (
            *features.shape,
            3,
        )
        expect(fits and rows.rank == 2, f"the tables do not suit {rows}")
        return TensorType(INT32, (rows.shape[0], *roots.shape))

    def evaluate(self, *args: Array) -> Array:
        rows, roots, features, low, high, children = args
        nodes: Array = np.tile(roots, (len(rows), 1))
        while (nodes >= self.leaves).any():
            x = np.take_along_axis(rows, features[nodes], 1)
            nodes = children[nodes, np.where(np.isnan(x), 2, (low[nodes] <= x) & (x <= high[nodes]))]
        return nodes

    def decompose(self, b: Builder, *args: Value) -> Value:
        """All walks take their steps together."""
        rows, roots, features, low, high, children = args
        children = b.reshape(children, [children.type.count])

        def step(b: Builder, nodes: Value) -> Value:
            def look_up(table: Value) -> Value:
                number = scalar_of(table)
                return b.take(table, nodes, 0) if number is None else b.full(nodes.shape, number, table.dtype)

            x = b.emit(Gather((0, None)), rows, b.index(look_up(features)))
            inside = b.map("and", b.le(look_up(low), x), b.le(x, look_up(high)))
            return b.take(children, b.add(b.mul(nodes, 3), b.select(b.eq(x, x), b.cast(inside, INT32), 2)), 0)

        def descend(b: Builder, trip: Size, carried: Sequence[Value]) -> Trip:
            (nodes,) = carried
            for _ in range(min(self.depth, STEPS_PER_TRIP)):
                nodes = step(b, nodes)
            return Trip([nodes], again=b.any_true(b.le(self.leaves, nodes)))

        start = b.broadcast(roots, (rows.shape[0], *roots.shape))
        (leaves,), _ = b.loop(descend, [start], ceil_div(self.depth, STEPS_PER_TRIP))
        return leaves
