"""Plans a convolution by Winograd's method, which trades most of its multiplications for additions.

The image is cut into tiles. A tile of inputs and the window both become the values of polynomials at a few
points. There, convolving is multiplying, so each point is one GEMM over the channels.
Interpolation then turns the products into a tile of outputs. With tiles of 4 × 4 and a window of 3 × 3,
36 multiplications do the work of 144.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from graphkiln import ops
from graphkiln.ir.size import Size, Symbol, ceil_div, index_symbol
from graphkiln.ir.types import FLOAT32, Array
from graphkiln.ops.views import flatten
from graphkiln.planner.fusion.epilogues import Epilogue
from graphkiln.planner.ir.expressions import Accumulator, Apply, Load, ScalarExpr, Store, literal, rebuild
from graphkiln.planner.ir.kernels import Gemm, LoopNest, volume
from graphkiln.planner.ir.packing import Unpacked
from graphkiln.planner.ir.plan import Buffer
from graphkiln.planner.lower.bodies import BodyWriter, within
from graphkiln.planner.lower.builder import PlanBuilder, temporary
from graphkiln.planner.lower.gemm import epilogue_store, with_channels_last

POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
"""For each size of tile, the points besides infinity. The usual 1 and 2 would round worse."""

SKEW = 16
"""The points' matrices lie this much further apart than they need, so as not to share cache sets."""


def matrices(tile: int) -> tuple[Array, Array, Array]:
    """Along one axis, the transforms of the inputs, of the window, and of the products."""
    points = np.array(POINTS[tile], np.float64)

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    others = [np.delete(points, n) for n in range(len(points))]
    inputs = [*(np.append(polyfromroots(roots), 0) for roots in others), polyfromroots(points)]
    scales = [*(np.prod(point - roots) for point, roots in zip(points, others)), 1]
    return np.array(inputs), evaluation(3) / np.array(scales)[:, None], evaluation(tile).T


@dataclass(frozen=True)
class _Matrices:
    """A buffer with a matrix for each point: a row for each tile, and a column for each channel."""

    buffer: Buffer
    pitch: Size
    column: Symbol

    def load(self, writer: BodyWriter, point: Size, row: Size) -> Load:
        offset = point * self.pitch + row * self.column.extent + self.column
        return Load(FLOAT32, writer.slot(self.buffer), offset, (), ())

    def store(self, writer: BodyWriter, point: Size, row: Size, value: ScalarExpr) -> Store:
        location = self.load(writer, point, row)
        return Store(FLOAT32, location.slot, location.offset, value, (), ())


def plan_winograd(builder: PlanBuilder, epilogue: Epilogue, conv: ops.Conv) -> None:
    stages = _Stages(builder, epilogue, conv)
    stages.to_outputs(stages.multiply(stages.to_points()))


class _Stages:
    def __init__(self, builder: PlanBuilder, epilogue: Epilogue, conv: ops.Conv) -> None:
        self.builder, self.epilogue, self.conv = builder, epilogue, conv
        self.x, self.weights = epilogue.gemm.args
        self.of_inputs, self.of_window, self.of_products = matrices(conv.tile)
        self.side = len(self.of_inputs)
        down, across = (index_symbol(name, ceil_div(n, conv.tile)) for name, n in zip("yx", conv.positions))
        self.image = index_symbol("b", self.x.shape[0])
        self.tiles = self.image, down, across
        self.tile = flatten(self.tiles, tuple(loop.extent for loop in self.tiles))
        self.corner = down * conv.tile, across * conv.tile

    def _writer(self) -> BodyWriter:
        return self.builder.writer(self.epilogue.gemm.instruction)

    def _reserve(self, column: Symbol) -> _Matrices:
        pitch = volume(*self.tiles, column) + SKEW
        count = self.side**2 * pitch
        return _Matrices(self.builder.reserve(temporary(FLOAT32, count), count), pitch, column)

    def _launch(self, writer: BodyWriter, stores: Sequence[Store], column: Symbol) -> None:
        nest = LoopNest(stores[0], (*self.tiles, column), (), True, tuple(stores[1:]))
        self.builder.steps.append(writer.launch(nest))

    def to_points(self) -> _Matrices:
        x, writer = with_channels_last(self.builder, self.x), self._writer()
        channel = index_symbol("k", x.shape[1])
        pixels: list[ScalarExpr] = []
        for shift in np.ndindex(self.side, self.side):
            at = tuple(start + n - ahead for start, n, ahead in zip(self.corner, shift, self.conv.before))
            pixels.append(writer.load(x, (self.image, channel, *at), within(at, x.shape[2:])))
        inputs, values = self._reserve(channel), _transform(self.of_inputs, pixels)
        self._launch(writer, [inputs.store(writer, n, self.tile, v) for n, v in enumerate(values)], channel)
        return inputs

    def multiply(self, inputs: _Matrices) -> _Matrices:
        window, writer = ops.constant_of(self.weights), self._writer()
        assert window is not None
        maps, channels = window.shape[:2]
        both_axes = np.kron(self.of_window, self.of_window).astype(FLOAT32)
        weights = (both_axes @ window.transpose(2, 3, 1, 0).reshape(9, -1)).reshape(-1, channels, 1, maps)
        packing = self.builder.machine.packing(FLOAT32, FLOAT32, maps)
        pitch = packing.matrix_elements(channels, maps)
        packed = Buffer("packed", FLOAT32, len(weights) * pitch, unpacked=Unpacked(weights, packing, 1))

        point, row = index_symbol("p", len(weights)), index_symbol("m", volume(*self.tiles))
        products = self._reserve(index_symbol("n", maps))
        store = products.store(writer, point, row, Accumulator(FLOAT32))
        operands = inputs.load(writer, point, row), Load(FLOAT32, writer.slot(packed), point * pitch, (), ())
        kernel = Gemm(store, "winograd", (point,), row, products.column, (inputs.column,), *operands, packing)
        self.builder.steps.append(writer.launch(kernel))
        return products

    def to_outputs(self, products: _Matrices) -> None:
        writer, tile = self._writer(), self.conv.tile
        shifts = index_symbol("dy", tile), index_symbol("dx", tile)
        at = tuple(start + shift for start, shift in zip(self.corner, shifts))
        index = (self.image, products.column, *at)
        store = epilogue_store(self.builder, writer, self.epilogue, index, within(at, self.conv.positions))
        values = _transform(
            self.of_products, [products.load(writer, n, self.tile) for n in range(self.side**2)]
        )
        stores = [
            rebuild(store, dict(zip(shifts, shift)), {Accumulator(FLOAT32): value})
            for shift, value in zip(np.ndindex(tile, tile), values)
        ]
        self._launch(writer, stores, products.column)


def _transform(matrix: Array, square: Sequence[ScalarExpr]) -> list[ScalarExpr]:
    """`matrix @ square @ matrix.T`. Both squares are in row-major order."""
    side = matrix.shape[1]
    lines = [[_combination(row, square[column::side]) for column in range(side)] for row in matrix]
    return [_combination(row, line) for line in lines for row in matrix]


def _combination(factors: Array, nodes: Sequence[ScalarExpr]) -> ScalarExpr:
    (factor, total), *others = sorted(
        ((f, n) for f, n in zip(factors, nodes) if f), key=lambda term: term[0] != 1
    )
    if factor != 1:
        total = Apply(FLOAT32, "mul", (total, literal(factor, FLOAT32)))
    for factor, node in others:
        total = Apply(FLOAT32, "fma", (node, literal(factor, FLOAT32), total))
    return total
