"""Turns launches into calls to the driver: their arguments, the choice among tiles, and captured graphs."""

import itertools
import time
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from graphkiln.errors import InputError
from graphkiln.ir.size import Size, evaluate
from graphkiln.ir.types import Array
from graphkiln.planner.ir.expressions import Load, Store, walk
from graphkiln.planner.ir.kernels import Kernel, ScatterUpdate
from graphkiln.planner.ir.overflow import launch_bounds
from graphkiln.planner.ir.plan import Buffer, Launch, Step
from graphkiln.storage import cache
from graphkiln.targets.execution import overflow_error
from graphkiln.targets.gpu.runtime.binary import Candidate, GpuBinary
from graphkiln.targets.gpu.runtime.device import Device, Graph
from graphkiln.targets.gpu.runtime.drivers import Call

MAX_GRAPHS = 32
"""Of one launch group. It drops the one that it has not needed for longest."""
MAX_THREADS = 2**32 - 1
"""In one launch. This is AMD's limit, and within it NVIDIA's limit on programs holds too."""
REPEATS, TRIALS = 20, 3


def stored_slots(kernel: Kernel) -> set[int]:
    return {root.slot for root in kernel.roots if isinstance(root, Store)}


def _is_repeatable(kernel: Kernel) -> bool:
    """Whether it does no harm to run it twice."""
    read = {node.slot for node in walk(*kernel.roots) if isinstance(node, Load)}
    return not isinstance(kernel, ScatterUpdate) and read.isdisjoint(stored_slots(kernel))


class LaunchGroup:
    """Launches between which the host has nothing to do or to decide."""

    def __init__(self, launches: Sequence[Launch], binary: GpuBinary) -> None:
        self.launches = launches
        kernels = {launch.kernel for launch in launches}
        self.symbols = list({symbol.name for kernel in kernels for symbol in kernel.symbols})
        moving = {
            buffer: None for launch in launches for buffer in launch.slots if buffer not in binary.offsets
        }
        self.addresses_among = itemgetter(*moving)
        self.recent: dict[object, list[Call] | Graph] = {}
        """By all the sizes and addresses that decide the calls. The latest comes last."""


def group_launches(binary: GpuBinary) -> list[Step | LaunchGroup]:
    steps: list[Step | LaunchGroup] = []
    for _, run in itertools.groupby(binary.plan.steps, type):
        alike = list(run)
        launches = [step for step in alike if isinstance(step, Launch)]
        steps += [LaunchGroup(launches, binary)] if launches else alike
    return steps


class Launcher:
    """It reads a run's tables of sizes and addresses as they are at the time of each launch."""

    def __init__(
        self,
        device: Device,
        binary: GpuBinary,
        weights: Array,
        sizes: Mapping[str, int],
        addresses: Mapping[Buffer, int],
        faults: Mapping[Launch, int],
    ) -> None:
        self._device, self._binary = device, binary
        self._sizes, self._addresses, self._faults = sizes, addresses, faults
        self._checked = {kernel: [*kernel.symbols, *launch_bounds(kernel)] for kernel in binary.candidates}
        self._choices: dict[object, int] = {}
        self._functions: dict[Candidate, Any] = {}
        for candidate in dict.fromkeys(itertools.chain(*binary.candidates.values())):
            start, stop = binary.extents[candidate.code_object] if candidate.code_object else (0, 0)
            module, self._functions[candidate] = device.driver.load(candidate, weights[start:stop].tobytes())
            device.own(self, device.driver.unload, module)

    def issue(self, group: LaunchGroup) -> None:
        """Calls that come a second time are captured, and from then on replayed."""
        key = *map(self._sizes.__getitem__, group.symbols), group.addresses_among(self._addresses)
        known = group.recent.pop(key, None)
        if known is None:
            known = [call for launch in group.launches if (call := self._launch(launch))]
        elif known:
            known = known if isinstance(known, Graph) else Graph(self._device, known)
            known.replay()
        group.recent[key] = known
        if len(group.recent) > MAX_GRAPHS:
            del group.recent[next(iter(group.recent))]

    def timed(self, launch: Launch) -> float:
        """Run it, and return its seconds."""
        call = self._choose(launch)
        return self._seconds(call, _is_repeatable(launch.kernel)) if call.count else 0.0

    def _launch(self, launch: Launch) -> Call | None:
        call = self._choose(launch)
        if not call.count:
            return None
        self._device.driver.launch(call)
        return call

    def _value(self, size: Size) -> int:
        return evaluate(size, lambda symbol: self._sizes[symbol.name])

    def _call(self, launch: Launch, candidate: Candidate) -> Call:
        kernel, count = launch.kernel, max(self._value(candidate.code.programs), 0)
        if any(abs(self._value(size)) >= 2**63 for size in self._checked[kernel]):
            raise overflow_error()
        if count * candidate.threads > MAX_THREADS:
            raise InputError(f"with these feeds, a kernel needs {count:,} programs, too many for one launch")
        addresses = (self._addresses[launch.slots[slot]] for slot in candidate.code.slots)
        arguments = *map(self._value, kernel.symbols), *addresses, self._faults.get(launch, 0)
        return Call(self._functions[candidate], candidate, count, arguments)

    # ------------------------------------------------------------ tuning

    def _choose(self, launch: Launch) -> Call:
        """Sizes within a factor of two share a choice. The steps before this one must have been issued."""
        kernel, candidates = launch.kernel, self._binary.candidates[launch.kernel]
        default = self._call(launch, candidates[0])
        if len(candidates) == 1 or not default.count or not _is_repeatable(kernel):
            return default
        scale = tuple(self._value(loop.extent).bit_length() for loop in kernel.loops)
        if (kernel, scale) not in self._choices:
            codes = [candidate.code for candidate in candidates]
            name = cache.name_for("tuning", self._device.driver.name, codes, scale)
            if (entry := cache.read(name)) is None:
                seconds = [self._seconds(self._call(launch, candidate), True) for candidate in candidates]
                cache.write(name, entry := b"%d" % seconds.index(min(seconds)))
            self._choices[kernel, scale] = int(entry)
        return self._call(launch, candidates[self._choices[kernel, scale]])

    def _seconds(self, call: Call, is_repeatable: bool) -> float:
        """Most kernels take less time than it does to start one and wait, so a graph repeats them."""
        repeats, trials = (REPEATS, TRIALS) if is_repeatable else (1, 1)
        graph, times = Graph(self._device, [call] * repeats), []
        for _ in range(trials):
            self._device.wait()
            start = time.perf_counter()
            graph.replay()
            self._device.wait()
            times.append(time.perf_counter() - start)
        return min(times) / repeats
