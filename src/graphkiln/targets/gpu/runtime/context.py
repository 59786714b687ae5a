"""Walks a plan. The host works out sizes and addresses and takes the branches, and the GPU does the rest."""

import math
import time
import weakref
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from graphkiln.ir.size import Shape, Size, Symbol, evaluate
from graphkiln.ir.types import Array
from graphkiln.ops.interpreter import execute
from graphkiln.planner.ir.plan import (
    Assign,
    Buffer,
    HostStep,
    Jump,
    Label,
    Launch,
    ReadSizes,
    Require,
    Reserve,
    Step,
    Tensor,
)
from graphkiln.planner.native import NATIVE_TYPES
from graphkiln.targets.execution import for_kernels, handed_over, owned
from graphkiln.targets.gpu.runtime.arrays import DeviceArray
from graphkiln.targets.gpu.runtime.device import ALIGNMENT, Device, Memory
from graphkiln.targets.gpu.runtime.groups import LaunchGroup, group_launches
from graphkiln.targets.gpu.runtime.launcher import Launcher
from graphkiln.targets.gpu.runtime.reports import Reports, check_sizes
from graphkiln.targets.gpu.runtime.resident import Resident

KERNEL_ALIGNMENT = 16
"""Kernels count on every pointer being a multiple of this."""
MAX_SPARES = 3
"""For each buffer. A caller who holds on to one result while it asks for the next needs two."""
MAX_PLACEMENTS = 1024


class GpuContext:
    """The memory of one call at a time. It must be used inside `Device.entered`."""

    def __init__(self, device: Device, resident: Resident, donated: Collection[int]) -> None:
        self._device, self._binary, self._weights = device, resident.binary, resident.weights
        self._plan = plan = resident.binary.plan
        self._steps = group_launches(plan)
        self._labels = {step: n for n, step in enumerate(self._steps) if isinstance(step, Label)}
        launches = [step for step in plan.steps if isinstance(step, Launch)]
        self._slots = {buffer for launch in launches for buffer in launch.slots}
        self._written = {buffer for launch in launches for buffer in launch.written}
        self._handed_over = handed_over(plan, donated)

        self._sizes: dict[str, int] = defaultdict(int)
        self._reports, self._has_failed = Reports(device, plan, self._steps, self._sizes), True
        self._addresses = dict.fromkeys(plan.blocks, 0)  # A loop that makes no trip reserves nothing.
        self._addresses |= resident.addresses
        self._arena, self.arena_bytes = device.allocate(0), 0
        self._placements: dict[tuple[tuple[str, int], ...], dict[Buffer, int]] = {}
        self._placed_for: Mapping[str, int] | None = None
        self._blocks: dict[int, Memory] = {}
        self._spares: dict[Buffer, list[tuple[weakref.ref[DeviceArray], Memory]]] = defaultdict(list)
        self._on_device: dict[Buffer, DeviceArray] = {}
        self._on_host: dict[Buffer, Array] = {}
        """This call's inputs and outputs, and the results of its host steps. Some are on both sides."""
        self._launcher = Launcher(device, resident, self._sizes, self._addresses, self._reports.rows)

    def call(
        self,
        inputs: Sequence[Any],
        sizes: Mapping[str, int],
        into: Sequence[Array | None],
        seconds: Mapping[Step, list[float]] | None = None,
    ) -> list[Any]:
        """The results stay on the device if any input is there. With `seconds`, each step is timed."""
        if self._has_failed:
            self._reports.clear()
        self._has_failed = True
        try:
            self._sizes.update(sizes)
            if sizes != self._placed_for:
                self._place_arena(sizes)
            for buffer, array in zip(self._plan.inputs, inputs):
                self._provide(buffer, array)
            for buffer, type_ in self._plan.outputs:
                if buffer.kind == "output":
                    self._settle(buffer, self._new_array(buffer, self._shape(type_.shape)))
            self._walk(seconds)
            stays = any(isinstance(array, DeviceArray) for array in inputs)
            results = [self._result(tensor, stays, offer) for tensor, offer in zip(self._plan.outputs, into)]
            self._reports.wait_and_check()
            self._has_failed = False
        finally:
            if self._has_failed:
                self._device.wait()  # The caller's arrays are about to be let go.
            self._on_device, self._on_host = {}, {}
        return results

    def value_of(self, symbol: Symbol) -> int:
        return self._sizes[symbol.name]

    def _value(self, size: Size) -> int:
        return evaluate(size, self.value_of)

    def _shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self._value, shape))

    # ------------------------------------------------------------ steps

    def _walk(self, seconds: Mapping[Step, list[float]] | None) -> None:
        position = 0
        while position < len(self._steps):
            match step := self._steps[position]:
                case LaunchGroup():
                    self._reports.pending += step.deferred
                    if seconds is None:
                        self._launcher.issue(step)
                    else:
                        for launch in step.launches:
                            seconds[launch].append(self._launcher.timed(launch))
                case HostStep():
                    start = time.perf_counter()
                    self._host_step(step)
                    if seconds is not None:
                        seconds[step].append(time.perf_counter() - start)
                case ReadSizes(source=source, symbols=symbols):
                    values = self._read(source, (len(symbols),)).tolist()
                    self._sizes.update({symbol.name: value for symbol, value in zip(symbols, values)})
                    check_sizes(step, self.value_of)
                case Assign(sizes=sizes):
                    self._sizes.update({symbol.name: self._value(size) for symbol, size in sizes.items()})
                case Require():
                    check_sizes(step, self.value_of)
                case Reserve(buffer=buffer, count=count):
                    self._reserve(buffer, self._value(count) * buffer.dtype.itemsize)
                case Jump(target=target, unless=unless):
                    if isinstance(unless, Buffer):
                        goes_on = bool(self._read(unless, ()))
                    else:
                        goes_on = unless is not None and unless.holds(self.value_of)
                    position = position if goes_on else self._labels[target]
            position += 1

    def _host_step(self, step: HostStep) -> None:
        args = [self._fetch(buffer, self._shape(type_.shape)) for buffer, type_ in step.args]
        self._reports.wait_and_check()
        for buffer, result in zip(step.results, execute(step.instruction, args, self._sizes)):
            self._provide(buffer, for_kernels(result))

    # ------------------------------------------------------------ memory

    def arena_ranges(self) -> dict[Buffer, range]:
        """For the sizes of the latest call. Each buffer starts where the highest of those beneath it ends."""
        ranges, count_of = dict[Buffer, range](), cache(self._value)
        for buffer, beneath in self._plan.arena.items():
            start = max((ranges[other].stop for other in beneath), default=0)
            lines = -(-count_of(buffer.count) * buffer.dtype.itemsize // ALIGNMENT)
            ranges[buffer] = range(start, start + max(lines, 0) * ALIGNMENT)
        return ranges

    def _place_arena(self, sizes: Mapping[str, int]) -> None:
        self._placed_for, key = None, tuple(sizes.items())
        if key not in self._placements:
            placement = self._new_placement()
            if len(self._placements) == MAX_PLACEMENTS:
                del self._placements[next(iter(self._placements))]
            self._placements[key] = placement
        self._addresses.update(self._placements[key])
        self._placed_for = dict(sizes)

    def _new_placement(self) -> dict[Buffer, int]:
        ranges = self.arena_ranges()
        needed = max((place.stop for place in ranges.values()), default=0)
        if needed > self._arena.size:
            self._placements.clear()
            self._arena = self._device.allocate(0)  # The two need not fit side by side.
            self._arena = self._device.allocate(needed)
        self.arena_bytes = max(self.arena_bytes, needed)
        addresses = {buffer: self._arena.address + place.start for buffer, place in ranges.items()}
        return addresses | self._reports.addresses

    def _reserve(self, buffer: Buffer, count: int) -> None:
        number = self._plan.blocks[buffer]
        old = self._blocks.get(number)
        if old is None or old.size < count:
            # It at least doubles, so that all the copies of a growing buffer cost less than two.
            self._blocks[number] = new = self._device.allocate(max(count, 2 * old.size if old else 0))
            if old:
                self._device.copy(new.address, old.address, old.size)
            self._addresses.update({b: new.address for b, n in self._plan.blocks.items() if n == number})

    def _new_array(self, buffer: Buffer, shape: tuple[int, ...]) -> DeviceArray:
        """It takes the memory of a dead one if it can. Addresses then repeat, and so graphs can."""
        count, spares = math.prod(shape) * buffer.dtype.itemsize, self._spares[buffer]
        spares[:] = [(user, memory) for user, memory in spares if memory.size >= count][-MAX_SPARES:]
        position = next((n for n, (user, _) in enumerate(spares) if user() is None), len(spares))
        memory = spares[position][1] if spares[position:] else self._device.allocate(count)
        if memory.is_shared:
            self._device.wait_for_all_streams()
            memory.is_shared = False
        array = DeviceArray(shape, buffer.dtype, memory.address, self._device, memory)
        spares[position : position + 1] = [(weakref.ref(array), memory)]
        return array

    def _settle(self, buffer: Buffer, array: DeviceArray) -> None:
        self._on_device[buffer], self._addresses[buffer] = array, array.address

    def _provide(self, buffer: Buffer, array: Array | DeviceArray) -> None:
        """Make an input or the result of a host step ready for all that read it."""
        if isinstance(array, DeviceArray):
            is_aligned = array.address % KERNEL_ALIGNMENT == 0
            self._settle(buffer, array if is_aligned else self._clone(buffer, array.shape, array.address))
            return
        if buffer not in self._written:
            self._on_host[buffer] = array
        if buffer in self._slots:
            self._on_device.pop(buffer, None)
            self._settle(buffer, self._new_array(buffer, array.shape))
            self._device.upload(self._addresses[buffer], array)

    def _clone(self, buffer: Buffer, shape: tuple[int, ...], address: int) -> DeviceArray:
        array = self._new_array(buffer, shape)
        self._device.copy(array.address, address, array.nbytes)
        return array

    def _fetch(self, buffer: Buffer, shape: tuple[int, ...], into: Array | None = None) -> Array:
        """What a buffer holds, once the host has waited."""
        if buffer in self._binary.offsets:
            return np.ndarray(shape, buffer.dtype, self._weights, self._binary.offsets[buffer])
        if (array := self._on_host.get(buffer, buffer.contents)) is not None:
            return array.reshape(shape)
        return self._device.download(self._addresses[buffer], shape, buffer.dtype, into)

    def _read(self, buffer: Buffer, shape: tuple[int, ...]) -> Array:
        array = self._fetch(buffer, shape)
        self._reports.wait_and_check()
        return array

    def _result(self, tensor: Tensor, stays: bool, into: Array | None) -> Array | DeviceArray:
        buffer, stays = tensor[0], stays and into is None
        if stays and buffer in self._handed_over:
            return self._on_device[buffer]
        shape = self._shape(tensor[1].shape)
        if stays and buffer.dtype in NATIVE_TYPES:
            return self._clone(buffer, shape, self._addresses[buffer])
        array = self._fetch(buffer, shape, into)
        return array if array is into else owned(array)
