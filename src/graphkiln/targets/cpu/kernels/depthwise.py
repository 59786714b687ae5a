"""The kernel for depthwise convolutions and pools, whose windows slide over pixels with their channels last.

    for each run of neighbouring pixels
      list where each pixel under the run's windows starts
      for each vector of channels
        for each row of the window
          load the row's weights and the pixels under the run once, and add to every pixel's sum

The windows of a run overlap, so it needs far fewer loads than its pixels would one at a time. A pixel in the
padding is listed as a row of the padding's value, so the inner loops have no masks.

It also serves a convolution whose groups have only a few maps. A vector then holds several groups, and each
element of the image is repeated for the maps of its group.
"""

from collections.abc import Iterator, Sequence
from itertools import product as pairs

from graphkiln.ir.immutable import immutable
from graphkiln.ir.size import Atom, Size, Symbol, bounds, ceil_div, index_symbol, product, stride_of
from graphkiln.ops.reductions import identity_of
from graphkiln.ops.rules import integers
from graphkiln.ops.views import flatten
from graphkiln.planner.ir.expressions import (
    Apply,
    Inside,
    Literal,
    Load,
    Reduction,
    ScalarExpr,
    Store,
    literal,
    rebuild,
    walk,
)
from graphkiln.planner.ir.indices import loops_of, step_of
from graphkiln.planner.ir.kernels import LoopNest, volume
from graphkiln.targets.cpu.codegen import conversions
from graphkiln.targets.cpu.codegen.frame import EmittedKernel, Frame
from graphkiln.targets.cpu.codegen.lockstep import chains_for, write_together
from graphkiln.targets.cpu.codegen.scope import VectorScope
from graphkiln.targets.cpu.kernels.reduce import SUM_BLOCK, combined, float_mode
from graphkiln.targets.cpu.llvm.values import PTR, Pointer, Reg, concatenate
from graphkiln.targets.cpu.target import CpuTarget

MIN_RUN = 4
MAX_RUN = 8
"""So many sums hide the latency of an addition."""
MAX_UNROLLED_TAPS = 32
"""A longer row of a window stays a loop."""
MAX_STEP_NODES = 16
"""In nodes. With more work for each element than this, loads are not what takes the time."""
MAX_DEPTH = 16
LISTED_VECTORS = 256
"""One list serves so many vectors of channels, which bounds the row of padding."""


@immutable
class Depthwise:
    store: Store
    outer: tuple[Symbol, ...]
    pixel: Symbol
    group: Symbol
    map: Symbol | None
    """The loop over the maps of a group, if it has several."""
    image: Load
    window: tuple[Symbol, ...]
    depth: tuple[Symbol, ...]
    """The loop over the channels of a group, if it has several."""


def as_depthwise(kernel: LoopNest, target: CpuTarget) -> Depthwise | None:
    if kernel.inner or kernel.more_stores or len(kernel.rows) < 2 or len(kernel.reductions) != 1:
        return None
    (reduction,), (*outer, pixel, group) = kernel.reductions, kernel.rows
    nodes = walk(reduction.value)
    images = [node for node in nodes if isinstance(node, Load) and pixel in node.symbols]
    if len(images) != 1 or images[0].indirect or len(nodes) > MAX_STEP_NODES:
        return None
    (image,), last = images, reduction.loops[-1]
    depth = (last,) if stride_of(image.offset, last) == 1 else ()
    window = reduction.loops[: len(reduction.loops) - len(depth)]
    steps, channels = volume(*window), volume(*depth)
    map_ = next((loop for loop in outer if _is_map(loop, group, image, kernel.store, target)), None)
    suits = (
        isinstance(steps, int)
        and isinstance(channels, int)
        and 1 < steps <= SUM_BLOCK
        and channels <= (MAX_DEPTH if map_ else 1)
        and stride_of(image.offset, group) == channels
        and {group, *depth}.isdisjoint(loops_of(*image.mask))
        and step_of(image.offset, pixel) < steps * step_of(image.offset, window[-1]) < float("inf")
        and (map_ is not None or bounds(pixel.extent)[1] >= MIN_RUN)
    )
    others = tuple(loop for loop in outer if loop != map_)
    return Depthwise(kernel.store, others, pixel, group, map_, image, window, depth) if suits else None


def _is_map(loop: Symbol, group: Symbol, image: Load, store: Store, target: CpuTarget) -> bool:
    fills_vectors = isinstance(loop.extent, int) and loop.extent > 1 and target.lanes % loop.extent == 0
    steps = stride_of(store.offset, loop), stride_of(store.offset, group)
    return fills_vectors and loop not in image.symbols and steps == (1, loop.extent)


def emit_depthwise(kernel: LoopNest, nest: Depthwise, run: int, target: CpuTarget) -> EmittedKernel:
    """A unit of work is one vector of a run's channels."""
    emitter = _DepthwiseEmitter(kernel, nest, run, target)
    with float_mode(emitter.root.frame, kernel):
        units = emitter.emit()
    return EmittedKernel(emitter.fn, units, kernel.cost // target.lanes)


def run_length(width: Size) -> int:
    """A run that overhangs its row is computed whole. Each costs about two pixels more than its length."""
    if not isinstance(width, int):
        return MAX_RUN
    return min(range(MAX_RUN, 0, -1), key=lambda length: -(-width // length) * (length + 2))


def _with_padding(image: Load, term: ScalarExpr) -> tuple[ScalarExpr, Literal]:
    """The node that reads the padded image, and what it gives in the padding."""
    for node in walk(term):
        match node:
            case Apply(function="select", args=[Inside(mask=mask), inner, Literal() as fill]):
                if inner is image and set(mask) == set(image.mask):
                    return node, fill
    return image, literal(0, image.dtype)


class _DepthwiseEmitter:
    def __init__(self, kernel: LoopNest, nest: Depthwise, run: int, target: CpuTarget) -> None:
        self.root, self.nest, self.lanes = VectorScope(Frame(kernel, target)), nest, target.lanes
        self.fn, frame = self.root.fn, self.root.frame
        self.length = run
        self.maps, self.depth = integers([nest.map.extent if nest.map else 1, volume(*nest.depth)])

        self.channel = index_symbol("channel", nest.group.extent * self.maps)
        merged: dict[Atom, Size] = {nest.group: self.channel // self.maps}
        if nest.map:
            merged[nest.map] = self.channel % self.maps
        self.store = rebuild(nest.store, merged)
        (self.reduction,) = (node for node in walk(self.store) if isinstance(node, Reduction))
        self.element, self.fill = _with_padding(rebuild(nest.image, merged), self.reduction.value)

        tap = nest.window[-1]
        self.unrolled = (tap,) if bounds(tap.extent)[1] <= MAX_UNROLLED_TAPS else ()
        self.rows = tuple(loop for loop in nest.window if loop not in self.unrolled)
        self.columns = self._columns()
        (row_count,) = integers([volume(*self.rows)])
        self.list = frame.scratch(PTR, row_count * len(self.columns))
        stored = conversions.stored_type(nest.image.dtype)
        self.padding = frame.scratch(stored, LISTED_VECTORS * self.lanes * self.depth)
        self.results = self.fn.array(
            conversions.register_type(self.reduction.dtype).times(self.lanes), self.length
        )

    def _columns(self) -> list[list[tuple[int, int]]]:
        """For each pixel under a row of the windows, from the left: which windows read it, by which tap."""
        nest, found = self.nest, dict[Load, list[tuple[int, int]]]()
        taps = range(*integers([volume(*self.unrolled)]))
        across, along = (step_of(nest.image.offset, loop) for loop in (nest.pixel, nest.window[-1]))
        for reader in sorted(pairs(range(self.length), taps), key=lambda at: across * at[0] + along * at[1]):
            found.setdefault(self._image_at(*reader), []).append(reader)
        return [sorted(readers) for readers in found.values()]

    def _image_at(self, number: int, tap: int) -> Load:
        """What a tap of one of the run's windows reads first."""
        nest = self.nest
        at: dict[Atom, Size] = {**dict.fromkeys(self.unrolled, tap), **dict.fromkeys(nest.depth, 0)}
        return rebuild(nest.image, {nest.pixel: nest.pixel + number, **at})

    def emit(self) -> Size:
        root, nest, fn = self.root, self.nest, self.fn
        runs, vectors = ceil_div(nest.pixel.extent, self.length), ceil_div(self.channel.extent, self.lanes)
        counts = (*(loop.extent for loop in nest.outer), runs, vectors)
        fill = conversions.encode(root.value(self.fill), self.fill.dtype, root.target).splat(self.lanes)
        for number in fn.range(0, root.size(vectors).min(LISTED_VECTORS) * self.depth):
            (self.padding + number * self.lanes).store(fill)
        for (*positions, run), first, stop in root.frame.runs(*map(root.size, counts)):
            scope, start = root.at(dict(zip(nest.outer, positions))), run * self.length
            count = (root.size(nest.pixel.extent) - start).min(self.length)
            for listed in fn.range(first, stop, LISTED_VECTORS):
                first_group = listed * (self.lanes // self.maps)
                self._list_pixels(scope.at({nest.group: first_group}), start, count)
                for vector in scope.vectors(
                    self.channel, self.lanes, listed, stop.min(listed + LISTED_VECTORS)
                ):
                    self._reduce_run(vector, first_group, start, count)
                    self._store_run(vector, start, count)
        return product(counts)

    def _each_row(self, scope: VectorScope) -> Iterator[tuple[VectorScope, Pointer]]:
        """Each row of the window, with its part of the list."""
        number = flatten(self.rows, tuple(row.extent for row in self.rows))
        for row in scope.nest(self.rows):
            yield row, self.list + row.size(number) * len(self.columns)

    def _list_pixels(self, scope: VectorScope, start: Reg, count: Reg) -> None:
        for row, entries in self._each_row(scope.at({self.nest.pixel: start})):
            for column, readers in enumerate(self.columns):
                load = self._image_at(*readers[0])
                inside = row.holds(load.mask, count > readers[0][0])
                assert inside is not None
                entries[column] = inside.select(row.pointer(load)[0].address, self.padding.address)

    def _reduce_run(self, scope: VectorScope, first_group: Reg, start: Reg, count: Reg) -> None:
        fn, nest, reduction = self.fn, self.nest, self.reduction
        identity = identity_of(reduction.combine, reduction.dtype)
        sums = [fn.variable(fn.constant(identity, self.results.element)) for _ in range(self.length)]
        group = scope.first(self.channel) // self.maps
        groups = [group + n for n in range(1 if self.maps == 1 else self.lanes // self.maps)]
        if scope.active is not None:
            groups = [each.min(scope.size(nest.group.extent - 1)) for each in groups]
        in_pixel = [(each - first_group) * self.depth for each in groups]
        self._prefetch(scope.at({nest.pixel: start + self.length, nest.group: group}))
        for row, entries in self._each_row(scope):
            for step in row.nest(nest.depth):
                offsets = [offset + step.size(sum(nest.depth)) for offset in in_pixel]
                # Taken from left to right, each pixel serves all its windows, and then frees its register.
                for column, readers in enumerate(self.columns):
                    element = self._load(step, entries[column].pointing_at(self.padding.element), offsets)
                    for number, tap in readers:
                        at = {nest.pixel: start + (count - 1).min(number), self.element: element}
                        reader = step.at({**at, **dict.fromkeys(self.unrolled, tap)})
                        sums[number].value = combined(reader, reduction, sums[number].value)
        for number, total in enumerate(sums):
            self.results[number] = total.value

    def _load(self, scope: VectorScope, pixel: Pointer, offsets: Sequence[Reg]) -> Reg:
        if self.maps == 1:
            stored = (pixel + offsets[0]).load(self.lanes, scope.active)
        else:
            stored = concatenate([pixel[offset].splat(self.maps) for offset in offsets])
        return conversions.decode(stored, self.fill.dtype, scope.target)

    def _prefetch(self, following: VectorScope) -> None:
        """The processor cannot foresee this order, so the next run's share of the newest rows is fetched."""
        nest, offset = self.nest, self.nest.image.offset
        is_strided = step_of(offset, nest.pixel) > step_of(offset, nest.window[-1])
        for back in range(2 if len(nest.window) > 1 and is_strided else 1):
            row = following.at({loop: following.size(loop.extent - 1 - back) for loop in self.rows})
            for readers in self.columns:
                row.pointer(self._image_at(*readers[0]))[0].prefetch()

    def _store_run(self, scope: VectorScope, start: Reg, count: Reg) -> None:
        turns = -(-self.length // chains_for(self.store))
        together = -(-self.length // turns)
        for first in self.fn.range(0, count, together):
            numbers = [first, *((first + n).min(count - 1) for n in range(1, together))]
            known = ({self.nest.pixel: start + n, self.reduction: self.results[n]} for n in numbers)
            write_together([*map(scope.at, known)], self.store)
