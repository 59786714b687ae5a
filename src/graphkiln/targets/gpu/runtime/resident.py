"""What a binary keeps on the GPU between calls: its code and its weights."""

import itertools
import threading
import weakref
from collections import defaultdict
from typing import Any

import numpy as np

from graphkiln.ir.types import Array
from graphkiln.planner.ir.plan import Buffer
from graphkiln.targets.gpu.runtime.binary import Candidate, GpuBinary
from graphkiln.targets.gpu.runtime.device import ALIGNMENT, Device, Memory
from graphkiln.targets.memory import CACHE_LINE

SAMPLE_BYTES = 64
"""So many from each end tell most tensors apart."""


class SharedWeights:
    """The tensors that the variants of a model have uploaded. Most of them are the same in each variant."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._residents: weakref.WeakSet[Resident] = weakref.WeakSet()

    def load(self, device: Device, binary: GpuBinary, weights: Array) -> "Resident":
        with self._lock:
            self._residents.add(resident := Resident(device, binary, weights, list(self._residents)))
        return resident


class Resident:
    def __init__(self, device: Device, binary: GpuBinary, weights: Array, others: list["Resident"]) -> None:
        self.binary, self.weights = binary, weights
        self.functions: dict[Candidate, Any] = {}
        for candidate in dict.fromkeys(itertools.chain(*binary.candidates.values())):
            code_object = weights[slice(*binary.extents[candidate.code_object])].tobytes()
            module, self.functions[candidate] = device.driver.load(candidate, code_object)
            device.own(self, device.driver.unload, module)

        code_objects = {candidate.code_object for candidate in self.functions}
        extents = {buffer: extent for buffer, extent in binary.extents.items() if buffer not in code_objects}
        places = self._upload(device, sorted(set(extents.values())), others)
        self.addresses: dict[Buffer, int] = {
            buffer: places[extent] + binary.offsets[buffer] - extent[0] for buffer, extent in extents.items()
        }

    def _upload(
        self, device: Device, extents: list[tuple[int, int]], others: list["Resident"]
    ) -> dict[tuple[int, int], int]:
        """Only what no other variant has is sent, into one allocation. Each keeps its alignment."""
        self._tensors: dict[object, list[tuple[Array, Memory, int]]] = defaultdict(list)
        found: dict[tuple[int, int], tuple[Memory, int]] = {}
        missing, size = {}, 0
        for start, stop in extents:
            contents = self.weights[start:stop]
            likely = (entry for other in others for entry in other._tensors.get(self._key(start, stop), ()))
            if same := next((entry for entry in likely if np.array_equal(entry[0], contents)), None):
                found[start, stop] = same[1:]
            else:
                missing[start, stop] = size + start % CACHE_LINE
                size = -(-(missing[start, stop] + stop - start) // ALIGNMENT) * ALIGNMENT
        memory = device.allocate(size)
        for (start, stop), offset in missing.items():
            device.upload(memory.address + offset, self.weights[start:stop])
            found[start, stop] = memory, memory.address + offset
        device.wait()  # Other streams will read them.
        for (start, stop), place in found.items():
            self._tensors[self._key(start, stop)].append((self.weights[start:stop], *place))
        return {extent: address for extent, (_, address) in found.items()}

    def _key(self, start: int, stop: int) -> object:
        contents = self.weights[start:stop]
        return (
            start % CACHE_LINE,
            stop - start,
            contents[:SAMPLE_BYTES].tobytes(),
            contents[-SAMPLE_BYTES:].tobytes(),
        )
