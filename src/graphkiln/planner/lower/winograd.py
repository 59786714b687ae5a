"""Plans a convolution by Winograd's method, which trades most of its multiplications for additions.

The image is cut into tiles, and each is transformed into a few points. Each point is one GEMM over the
channels, and the products are transformed into a tile of outputs. With tiles of 4 × 4 and a window of 3 × 3,
36 multiplications do the work of 144.

The points take over twice the image's memory. So unless the weights take more still, a thread takes a band of
tiles through all three stages, and the points stay in its cache.
"""

from graphkiln import ops
from graphkiln.ir.condition import less_equal
from graphkiln.ir.immutable import immutable
from graphkiln.ir.size import Size, Symbol, bounds, ceil_div, index_symbol, substitute
from graphkiln.ir.types import Array, DType
from graphkiln.ops.rules import integers
from graphkiln.ops.views import flatten
from graphkiln.planner.fusion.epilogues import Epilogue
from graphkiln.planner.ir.expressions import Accumulator, Load, ScalarExpr, Store, rebuild, walk
from graphkiln.planner.ir.kernels import BandBuffer, Bands, Gemm, TileTransform, volume
from graphkiln.planner.ir.packing import Unpacked
from graphkiln.planner.ir.plan import Buffer, Jump, Label, Launch
from graphkiln.planner.lower.bodies import BodyWriter, within
from graphkiln.planner.lower.builder import PlanBuilder, temporary
from graphkiln.planner.lower.gemm import epilogue_store, in_steps, with_channels_last
from graphkiln.planner.lower.winograd_transforms import transforms_for

SKEW_BYTES = 64
"""The points' matrices lie this much further apart than they need, so as not to share cache sets."""


@immutable
class _Matrices:
    """A buffer with a matrix for each point: a row for each tile, and a column for each channel."""

    buffer: Buffer
    pitch: Size
    column: Symbol

    def load(self, writer: BodyWriter, point: Size, row: Size) -> Load:
        offset = point * self.pitch + row * self.column.extent + self.column
        return Load(self.buffer.dtype, writer.slot(self.buffer), offset, (), ())

    def store(self, writer: BodyWriter, point: Size, row: Size, value: ScalarExpr) -> Store:
        location = self.load(writer, point, row)
        return Store(location.dtype, location.slot, location.offset, value, (), ())


def plan_winograd(builder: PlanBuilder, epilogue: Epilogue, conv: ops.Conv) -> None:
    weights = _packed_weights(builder, epilogue, conv)
    whole = _Stages(builder, epilogue, conv, weights)
    tiles, banding = (
        volume(*whole.tiles),
        builder.machine.banding(whole.tile_bytes, *integers([weights.bytes])),
    )
    if banding is None or bounds(tiles)[1] < banding.min_rows:
        builder.steps += whole.launches()
        return
    in_bands = _StagesInBands(builder, epilogue, conv, weights, banding.height).launches()
    if bounds(tiles)[0] >= banding.min_rows:
        builder.steps += in_bands
        return
    apart, few, end = whole.launches(), Label(), Label()
    builder.steps += [Jump(few, less_equal(banding.min_rows, tiles)), *in_bands, Jump(end), few, *apart, end]


def _packed_weights(builder: PlanBuilder, epilogue: Epilogue, conv: ops.Conv) -> Buffer:
    window = ops.constant_of(epilogue.gemm.args[1])
    assert window is not None
    (maps, channels, *_), transforms = window.shape, transforms_for(conv.tile, window.dtype)
    packing = builder.machine.packing(transforms.operand, transforms.operand, maps)
    taps = window.transpose(2, 3, 1, 0).reshape(-1, channels // packing.kr, packing.kr, maps)
    count = len(transforms.of_taps) * packing.matrix_elements(channels // packing.kr, maps)
    return Buffer(
        "packed", transforms.operand, count, unpacked=Unpacked(taps, packing, 1, transforms.of_taps)
    )


def _square(down: str, across: str, side: int) -> tuple[Symbol, Symbol]:
    return index_symbol(down, side), index_symbol(across, side)


class _Stages:
    """Each stage is a launch, and the points lie in the arena."""

    def __init__(self, builder: PlanBuilder, epilogue: Epilogue, conv: ops.Conv, weights: Buffer) -> None:
        self.builder, self.epilogue, self.conv, self.weights = builder, epilogue, conv, weights
        self.x, window = epilogue.gemm.args
        self.transforms = transforms_for(conv.tile, window.dtype)
        self.side = len(self.transforms.of_inputs)
        down, across = (index_symbol(name, ceil_div(n, conv.tile)) for name, n in zip("yx", conv.positions))
        self.image = index_symbol("b", self.x.shape[0])
        self.tiles = self.image, down, across
        self.tile = flatten(self.tiles, tuple(loop.extent for loop in self.tiles))
        self.points = _square("u", "v", self.side)
        self.point = flatten(self.points, (self.side, self.side))
        self.corner = down * conv.tile, across * conv.tile
        self.maps, channels = integers(window.shape[:2])
        point_bytes = (
            channels * self.transforms.operand.itemsize + self.maps * self.transforms.product.itemsize
        )
        self.tile_bytes = self.side**2 * point_bytes
        self._stages: list[tuple[BodyWriter, Gemm | TileTransform]] = []

    def launches(self) -> list[Launch]:
        self._to_outputs(self._multiply(self._to_points()))
        return [writer.launch(stage) for writer, stage in self._stages]

    def _writer(self) -> BodyWriter:
        return self.builder.writer(self.epilogue.gemm.instruction)

    def _reserve(self, column: Symbol, dtype: DType) -> _Matrices:
        pitch = volume(*self.tiles, column) + SKEW_BYTES // dtype.itemsize
        count = self.side**2 * pitch
        return _Matrices(self.builder.reserve(temporary(dtype, count), count), pitch, column)

    def _add_transform(
        self,
        writer: BodyWriter,
        points: _Matrices,
        matrix: Array,
        source: ScalarExpr,
        reads: tuple[Symbol, Symbol],
        store: Store,
        writes: tuple[Symbol, Symbol],
    ) -> None:
        """It prefetches the next tile's pixels, in each image that it reads or writes."""
        across = self.tiles[-1]
        accesses = (x for x in walk(source, store) if isinstance(x, Load | Store) and not x.indirect)
        pixels = (x for x in accesses if across in x.symbols and writer.slots[x.slot] is not points.buffer)
        ahead = tuple(
            Load(x.dtype, x.slot, substitute(x.offset, {across: across + 1}), (), ()) for x in pixels
        )
        rows, factors = (*self.tiles, points.column), tuple(map(tuple, matrix.tolist()))
        self._stages.append((writer, TileTransform(store, rows, factors, source, reads, writes, ahead)))

    def _to_points(self) -> _Matrices:
        x, writer = with_channels_last(self.builder, self.x), self._writer()
        channel, shifts = index_symbol("k", x.shape[1]), _square("dy", "dx", self.side)
        at = tuple(start + n - ahead for start, n, ahead in zip(self.corner, shifts, self.conv.before))
        pixel = self.transforms.input(writer.load(x, (self.image, channel, *at), within(at, x.shape[2:])))
        inputs = self._reserve(channel, pixel.dtype)
        store = inputs.store(writer, self.point, self.tile, Accumulator(pixel.dtype))
        self._add_transform(writer, inputs, self.transforms.of_inputs, pixel, shifts, store, self.points)
        return inputs

    def _multiply(self, inputs: _Matrices) -> _Matrices:
        assert self.weights.unpacked is not None
        writer, packing, product = self._writer(), self.weights.unpacked.packing, self.transforms.product
        point, row = index_symbol("p", self.side**2), index_symbol("m", volume(*self.tiles))
        products = self._reserve(index_symbol("n", self.maps), product)
        store = products.store(writer, point, row, Accumulator(product))
        lhs, step, _ = in_steps(inputs.load(writer, point, row), inputs.column, packing)
        start = point * packing.matrix_elements(step.extent, self.maps)
        rhs = Load(self.weights.dtype, writer.slot(self.weights), start, (), ())
        self._stages.append(
            (writer, Gemm(store, "winograd", (point,), row, products.column, (step,), lhs, rhs, packing))
        )
        return products

    def _to_outputs(self, products: _Matrices) -> None:
        writer, shifts = self._writer(), _square("dy", "dx", self.conv.tile)
        at = tuple(start + shift for start, shift in zip(self.corner, shifts))
        index, total = (self.image, products.column, *at), Accumulator(self.transforms.product)
        store = epilogue_store(self.builder, writer, self.epilogue, index, within(at, self.conv.positions))
        store = rebuild(store, {}, {total: self.transforms.output(total)})
        product = products.load(writer, self.point, self.tile)
        self._add_transform(
            writer, products, self.transforms.of_products, product, self.points, store, shifts
        )


class _StagesInBands(_Stages):
    """There is one launch, and the points of a band lie in its thread's scratch memory."""

    def __init__(
        self, builder: PlanBuilder, epilogue: Epilogue, conv: ops.Conv, weights: Buffer, height: int
    ) -> None:
        super().__init__(builder, epilogue, conv, weights)
        self._height, self._shared = height, super()._writer()
        self._buffers: list[BandBuffer] = []

    def launches(self) -> list[Launch]:
        self._to_outputs(self._multiply(self._to_points()))
        stages = tuple(stage for _, stage in self._stages)
        return [self._shared.launch(Bands(stages[-1].store, stages, self._height, tuple(self._buffers)))]

    def _writer(self) -> BodyWriter:
        return self._shared

    def _reserve(self, column: Symbol, dtype: DType) -> _Matrices:
        pitch = self._height * column.extent + SKEW_BYTES // dtype.itemsize
        buffer = Buffer("band", dtype, self.side**2 * pitch)
        sizes = integers([column.extent * dtype.itemsize, buffer.bytes])
        self._buffers.append(BandBuffer(self._shared.slot(buffer), *sizes))
        return _Matrices(buffer, pitch, column)
