"""The CPU as the runtime sees it."""

import os
from dataclasses import replace
from functools import cached_property
from threading import Thread

from graphkiln.ir.module import Module
from graphkiln.targets.base import Backend, CompileJob, NativeCode, Settings
from graphkiln.targets.cpu.host import host_target
from graphkiln.targets.cpu.runtime.context import CpuContext
from graphkiln.targets.cpu.runtime.executable import CpuExecutable
from graphkiln.targets.cpu.target import Blocking
from graphkiln.targets.cpu.tuning import default_blocking, kept_blocking


class CpuBackend(Backend):
    def __init__(self, settings: Settings) -> None:
        self._settings, self.target = settings, host_target()

    def describe(self) -> str:
        return str(self.target)

    def tuning(self) -> object:
        return self._tuned

    @cached_property
    def _tuned(self) -> Blocking | None:
        """None if the machine has not been tuned, or if the default won."""
        blocking = kept_blocking(self.target)
        if blocking is None and self._settings.tune:
            from graphkiln.targets.cpu.tuner import tune

            blocking, _ = tune(self.target, self._settings.thread_count)
        return None if blocking == default_blocking() else blocking

    def warm_up(self) -> Thread | None:
        from graphkiln.targets.cpu.warm_up import warm_up

        return warm_up(self.target)

    def lower(self, module: Module) -> Module:
        from graphkiln.targets.cpu.compile import lower

        return lower(module, self.target, self._settings.precision, self._settings.compact_weights)

    def compile(self, lowered: Module, job: CompileJob) -> NativeCode:
        from graphkiln.targets.cpu.compile import compile_module

        target = replace(self.target, blocking=self._tuned or default_blocking())
        return compile_module(lowered, target, job)

    def load(self, code: NativeCode) -> CpuExecutable:
        context_type = CpuContext
        if os.environ.get("GRAPHKILN_GUARD"):
            from graphkiln.targets.cpu.tools.guard_pages import GuardedContext

            context_type = GuardedContext
        return CpuExecutable(
            code.binary, code.weights, self._settings.thread_count, code.donated, context_type
        )
