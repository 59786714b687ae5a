"""Turns launches into calls to the driver: the choice among versions, their arguments, and graphs."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from operator import itemgetter

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.size import Size, Symbol, evaluate
from graphkiln.ir.types import INT32
from graphkiln.planner.ir.expressions import Load, walk
from graphkiln.planner.ir.kernels import Kernel, ScatterUpdate, SideBySide
from graphkiln.planner.ir.overflow import launch_bounds
from graphkiln.planner.ir.plan import Buffer, Launch
from graphkiln.storage import cache as disk
from graphkiln.targets.execution import overflow_error
from graphkiln.targets.gpu.runtime.binary import Candidate
from graphkiln.targets.gpu.runtime.device import Device, Graph
from graphkiln.targets.gpu.runtime.drivers import Call
from graphkiln.targets.gpu.runtime.groups import LaunchGroup
from graphkiln.targets.gpu.runtime.resident import Resident
from graphkiln.targets.gpu.source import MAX_THREADS, SCRATCH_BYTES, SCRATCH_COUNTERS
from graphkiln.targets.gpu.target import ARCHS

MAX_RECORDED = 1 << 15
"""The launches in all the graphs of one group. It drops the graph that it has not needed for longest."""
MIN_GRAPHS, MAX_GRAPHS = 32, 1024
REPEATS, TRIALS = 20, 3

_Choice = tuple[Candidate, int, tuple[int, ...]]
"""A version of a kernel, the number of its programs, and the values of its symbols."""


def _is_repeatable(kernel: Kernel) -> bool:
    """Whether it does no harm to run it twice."""
    read = {node.slot for node in walk(*kernel.roots) if isinstance(node, Load)}
    members = kernel.members if isinstance(kernel, SideBySide) else [kernel]
    accumulates = any(isinstance(member, ScatterUpdate) and member.combine for member in members)
    return not accumulates and read.isdisjoint(store.slot for store in kernel.stores)


class _Recordings:
    """The calls of one group, by all the sizes and addresses that decide them. The latest comes last."""

    def __init__(self, group: LaunchGroup, constants: Mapping[Buffer, int]) -> None:
        firsts: dict[Kernel, Launch] = {}
        self.models = [firsts.setdefault(launch.kernel, launch) for launch in group.launches]
        """For each launch, the first one with the same kernel."""
        self.symbols = list({symbol.name for kernel in firsts for symbol in kernel.symbols})
        moving = {buffer for launch in group.launches for buffer in launch.slots if buffer not in constants}
        self.addresses_among = itemgetter(*moving)
        self.capacity = min(max(MAX_RECORDED // len(group.launches), MIN_GRAPHS), MAX_GRAPHS)
        self.recent: dict[object, list[Call] | Graph] = {}


class Launcher:
    """It reads a run's tables of sizes and addresses as they are at the time of each launch."""

    def __init__(
        self,
        device: Device,
        resident: Resident,
        sizes: Mapping[str, int],
        addresses: Mapping[Buffer, int],
        faults: Mapping[Launch, int],
    ) -> None:
        self._device, self._binary, self._functions = device, resident.binary, resident.functions
        self._arch = replace(ARCHS[self._binary.arch], sms=device.driver.sms)
        self._sizes, self._addresses, self._faults = sizes, addresses, faults
        self._checked = {k: [*k.symbols, *launch_bounds(k)] for k in self._binary.candidates}
        self._recordings = cache(lambda group: _Recordings(group, resident.addresses))
        self._tuned: dict[object, Candidate] = {}
        uses_scratch = any(candidate.code.uses_scratch for candidate in self._functions)
        self._scratch = device.allocate(SCRATCH_BYTES if uses_scratch else 0)
        if uses_scratch:
            device.upload(self._scratch.address, np.zeros(SCRATCH_COUNTERS, INT32))

    def issue(self, group: LaunchGroup) -> None:
        """Calls that come a second time are made into a graph, and from then on replayed."""
        if not group.launches:
            return
        recordings = self._recordings(group)
        key = *map(self._sizes.__getitem__, recordings.symbols), recordings.addresses_among(self._addresses)
        known = recordings.recent.pop(key, None)
        if known is None:
            known = self._launch_each(group.launches, recordings.models)
        elif known:
            known = known if isinstance(known, Graph) else self._device.make_graph(known)
            self._device.replay(known)
        recordings.recent[key] = known
        if len(recordings.recent) > recordings.capacity:
            del recordings.recent[next(iter(recordings.recent))]

    def timed(self, launch: Launch) -> float:
        """Run it, and return its seconds."""
        call = self._call(launch, self._choose(launch))
        return self._seconds(call, _is_repeatable(launch.kernel)) if call.programs else 0.0

    def _launch_each(self, launches: Sequence[Launch], models: Sequence[Launch]) -> list[Call]:
        calls, choices = [], dict[Launch, _Choice]()
        for launch, model in zip(launches, models):
            if launch is model:
                choices[model] = self._choose(model)
            if (call := self._call(launch, choices[model])).programs:
                self._device.driver.launch(call)
                calls.append(call)
        return calls

    def _value_of(self, symbol: Symbol) -> int:
        return self._sizes[symbol.name]

    def _value(self, size: Size) -> int:
        return evaluate(size, self._value_of)

    def _call(self, launch: Launch, choice: _Choice) -> Call:
        candidate, programs, sizes = choice
        addresses = [self._addresses[launch.slots[slot]] for slot in candidate.code.slots]
        arguments = *sizes, *addresses, self._scratch.address, self._faults.get(launch, 0)
        return Call(self._functions[candidate], candidate, programs, arguments)

    # ------------------------------------------------------------ versions

    def _choose(self, launch: Launch) -> _Choice:
        """The steps before this one must have been issued, since tuning runs it."""
        kernel, arch = launch.kernel, self._arch
        if any(abs(self._value(size)) >= 2**63 for size in self._checked[kernel]):
            raise overflow_error()
        candidates = self._binary.candidates[kernel]
        fit = [each for each in candidates if all(self._value(size) >= 0 for size in each.code.assumptions)]
        best = min(fit, key=lambda each: each.schedule.cycles(arch, self._value_of) if each.schedule else 0)
        choice = self._choice(kernel, best)
        if self._binary.tunes and best.schedule and fit[1:] and choice[1] and _is_repeatable(kernel):
            return self._choice(kernel, self._fastest(launch, fit))
        return choice

    def _choice(self, kernel: Kernel, candidate: Candidate) -> _Choice:
        count = max(self._value(candidate.code.programs), 0)
        if count * candidate.threads > MAX_THREADS:
            raise InputError(f"with these feeds, a kernel needs {count:,} programs, too many for one launch")
        return candidate, count, tuple(map(self._value_of, kernel.symbols))

    def _fastest(self, launch: Launch, candidates: Sequence[Candidate]) -> Candidate:
        """Sizes within a factor of two share a choice."""
        scale = tuple(self._value(loop.extent).bit_length() for loop in launch.kernel.loops)
        if (key := (*candidates, scale)) not in self._tuned:
            name = disk.name_for(
                "tuning", self._device.driver.name, [each.code for each in candidates], scale
            )
            if (entry := disk.read(name)) is None:
                calls = (self._call(launch, self._choice(launch.kernel, each)) for each in candidates)
                seconds = [self._seconds(call, True) for call in calls]
                disk.write(name, entry := b"%d" % seconds.index(min(seconds)))
            self._tuned[key] = candidates[int(entry)]
        return self._tuned[key]

    def _seconds(self, call: Call, is_repeatable: bool) -> float:
        """Most kernels take less time than it does to start one and wait, so a graph repeats them."""
        repeats, trials = (REPEATS, TRIALS) if is_repeatable else (1, 1)
        graph, times = self._device.make_graph([call] * repeats), []
        for _ in range(trials):
            self._device.wait()
            start = time.perf_counter()
            self._device.replay(graph)
            self._device.wait()
            times.append(time.perf_counter() - start)
        return min(times) / repeats
