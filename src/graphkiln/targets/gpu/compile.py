"""From a module to an image."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from graphkiln.errors import needs_extra
from graphkiln.ir.module import Module
from graphkiln.ir.types import UINT8
from graphkiln.planner.ir.plan import Buffer, Launch
from graphkiln.planner.scheduler import make_plan
from graphkiln.system.parallel import in_parallel
from graphkiln.targets.gpu.kernels import emit
from graphkiln.targets.gpu.runtime.binary import Candidate, GpuBinary
from graphkiln.targets.gpu.runtime.drivers import is_interpreted
from graphkiln.targets.gpu.source import CodeObject, TritonSource
from graphkiln.targets.gpu.target import Arch
from graphkiln.targets.steps import detach
from graphkiln.targets.weights import Weights

Home = TypeVar("Home")


def compile_module(
    module: Module,
    donations: Mapping[int, int],
    house: Callable[[Weights], Home],
    threads: int,
    progress: Callable[[int, int], None] | None,
    arch: Arch,
    precision: str,
    tune: bool,
) -> tuple[GpuBinary, Home]:
    """`house` puts the weights somewhere."""
    plan = make_plan(module, arch, donations)
    detach(plan)
    kernels = dict.fromkeys(step.kernel for step in plan.steps if isinstance(step, Launch))
    candidates = {kernel: tuple(emit(kernel, arch, precision)) for kernel in kernels}
    distinct, built = set(candidates.values()), {}

    def build(codes: tuple[TritonSource, ...]) -> None:
        built[codes] = _candidates(codes, arch, tune)
        if progress:
            progress(len(built), len(distinct))

    in_parallel([partial(build, codes) for codes in distinct], threads)
    programs = {kernel: built[codes] for kernel, codes in candidates.items()}
    buffers = [*(b for step in plan.steps for b in step.buffers), *(b for b, _ in plan.outputs)]
    buffers += [each.code_object for found in programs.values() for each in found if each.code_object]
    weights = Weights(buffers)
    return GpuBinary(arch.name, plan, programs, weights.offsets, weights.extents), house(weights)


def _candidates(codes: Sequence[TritonSource], arch: Arch, tune: bool) -> list[Candidate]:
    if is_interpreted():
        return [Candidate(code) for code in (codes if tune else codes[:1])]
    with needs_extra("gpu", "compiling for a GPU"):
        from graphkiln.targets.gpu.toolchain.build import best, build
    default, built = best(codes, arch)
    others = [(code, build(code, arch)) for code in codes if tune and code != default]
    fitting = [pair for pair in others if pair[1].shared_bytes <= arch.shared_bytes]
    return [_candidate(*pair) for pair in ((default, built), *fitting)]


def _candidate(code: TritonSource, built: CodeObject) -> Candidate:
    code_object = Buffer("constant", UINT8, len(built.contents), np.frombuffer(built.contents, UINT8))
    return Candidate(code, built.name, built.threads, built.shared_bytes, code_object)
