"""What kernels leave for the host to check. It comes back in one copy, whenever the host waits."""

from collections.abc import Callable, MutableMapping, Sequence

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.size import Symbol
from graphkiln.ir.types import INT64
from graphkiln.planner.ir.plan import Buffer, Launch, Plan, ReadSizes, Require, Step
from graphkiln.targets.gpu.runtime.device import Device
from graphkiln.targets.gpu.runtime.groups import LaunchGroup

FAULT_WORDS = 4
"""A check's number plus 1, the index, the length, and padding."""


class Reports:
    """Nothing stops at a fault, so each launch reports in a row of its own, and the first is to blame."""

    def __init__(
        self, device: Device, plan: Plan, steps: Sequence[Step], sizes: MutableMapping[str, int]
    ) -> None:
        self._device, self._sizes = device, sizes
        self._checking = [step for step in plan.steps if isinstance(step, Launch) and step.checks]
        self._starts: dict[Buffer, int] = {}
        words = FAULT_WORDS * len(self._checking)
        for step in (step for group in steps if isinstance(group, LaunchGroup) for step in group.deferred):
            if isinstance(step, ReadSizes) and step.source not in self._starts:
                self._starts[step.source] = words
                words += len(step.symbols) + len(step.symbols) % 2  # Pointers are multiples of 16.
        self._zeros = np.zeros(words, INT64)
        self._memory = device.allocate(self._zeros.nbytes)
        self.rows = {
            launch: self._memory.address + 8 * FAULT_WORDS * n for n, launch in enumerate(self._checking)
        }
        self.addresses = {buffer: self._memory.address + 8 * start for buffer, start in self._starts.items()}
        """The buffers of deferred checks lie here, and not in the arena."""
        self.pending: list[ReadSizes | Require] = []

    def clear(self) -> None:
        self._device.upload(self._memory.address, self._zeros)
        self.pending.clear()

    def wait_and_check(self) -> None:
        """What comes from the device is believed only after this. A failed check may explain a fault."""
        words = self._device.download(self._memory.address, self._zeros.shape, INT64).data
        self._device.wait()
        for step in self.pending:
            if isinstance(step, ReadSizes):
                values = words[self._starts[step.source] :]
                self._sizes.update({symbol.name: value for symbol, value in zip(step.symbols, values)})
            check_sizes(step, lambda symbol: self._sizes[symbol.name])
        self.pending.clear()
        for launch, start in zip(self._checking, range(0, len(words), FAULT_WORDS)):
            if words[start]:
                raise InputError(launch.complaint(*words[start : start + 3].tolist()))


def check_sizes(step: ReadSizes | Require, value_of: Callable[[Symbol], int]) -> None:
    """Raises the step's complaint, unless the sizes are as it needs them."""
    if isinstance(step, Require):
        if not step.condition.holds(value_of):
            raise InputError(step.condition.explain(step.complaint, value_of))
        return
    for symbol in step.symbols:
        if not symbol.low <= value_of(symbol) <= symbol.high:
            from graphkiln.ops.control import range_complaint  # A warm start imports no op.

            raise InputError(step.instruction.blame(range_complaint(value_of(symbol), symbol)))
