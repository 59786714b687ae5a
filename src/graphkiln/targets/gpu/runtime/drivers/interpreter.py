"""A GPU made of host memory and Triton's interpreter, for checking all the rest where there is none."""

import ctypes
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from graphkiln.errors import InputError, needs_extra
from graphkiln.ir.types import Array
from graphkiln.system.memory import require_memory
from graphkiln.targets.gpu.runtime.binary import Candidate
from graphkiln.targets.gpu.runtime.drivers import Call, Driver, OutOfMemory
from graphkiln.targets.gpu.target import ARCHS
from graphkiln.targets.memory import address_of, aligned_bytes


class Interpreter(Driver):
    name, arch, sms = "Triton's interpreter", "sm_90", ARCHS["sm_90"].sms
    dlpack_stream = None

    def __init__(self, ordinal: int) -> None:
        self.dlpack_device = 1, ordinal
        with needs_extra("gpu", "Triton's interpreter"):
            from graphkiln.targets.gpu.toolchain.interpret import interpreted
        self._interpreted = interpreted
        self._blocks: dict[int, Array] = {}

    def current(self) -> AbstractContextManager[object]:
        return nullcontext()

    def allocate(self, count: int) -> int:
        """Every bit is set, so that a float which is read before it is written shows as NaN."""
        try:
            require_memory(count)
            block = aligned_bytes(count)
        except InputError as error:
            raise OutOfMemory(error) from None
        block[:] = 0xFF
        self._blocks[address_of(block)] = block
        return address_of(block)

    def free(self, address: int) -> None:
        del self._blocks[address]

    def copy(self, destination: int, source: int, count: int) -> None:
        ctypes.memmove(destination, source, count)

    def wait(self, all_streams: bool = False) -> None:
        """All is done as soon as it is asked for."""

    def load(self, candidate: Candidate, code_object: bytes) -> tuple[Any, Any]:
        return None, self._interpreted(candidate.code)

    def unload(self, module: Any) -> None:
        """There is no module."""

    def launch(self, call: Call) -> None:
        call.function(call.programs, call.arguments)

    def make_graph(self, calls: Sequence[Call]) -> Any:
        return list(calls)

    def replay(self, graph: Any) -> None:
        for call in graph:
            self.launch(call)

    def discard(self, graph: Any) -> None:
        graph.clear()
