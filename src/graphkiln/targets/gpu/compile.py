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
from graphkiln.targets.gpu.runtime.binary import GpuImage, Program
from graphkiln.targets.gpu.runtime.drivers import is_interpreted
from graphkiln.targets.gpu.source import Binary, Code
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
) -> tuple[GpuImage, Home]:
    """`house` puts the weights somewhere."""
    plan = make_plan(module, arch, donations)
    detach(plan)
    kernels = dict.fromkeys(step.kernel for step in plan.steps if isinstance(step, Launch))
    candidates = {kernel: tuple(emit(kernel, arch, precision)) for kernel in kernels}
    distinct, built = set(candidates.values()), {}

    def build(codes: tuple[Code, ...]) -> None:
        built[codes] = _programs(codes, arch, tune)
        if progress:
            progress(len(built), len(distinct))

    in_parallel([partial(build, codes) for codes in distinct], threads)
    programs = {kernel: built[codes] for kernel, codes in candidates.items()}
    buffers = [*(b for step in plan.steps for b in step.buffers), *(b for b, _ in plan.outputs)]
    buffers += [each.code_object for found in programs.values() for each in found if each.code_object]
    weights = Weights(buffers)
    return GpuImage(arch.name, plan, programs, weights.offsets, weights.extents), house(weights)


def _programs(codes: Sequence[Code], arch: Arch, tune: bool) -> list[Program]:
    if is_interpreted():
        return [Program(code) for code in (codes if tune else codes[:1])]
    with needs_extra("gpu", "compiling for a GPU"):
        from graphkiln.targets.gpu.toolchain.build import best, build
    default, binary = best(codes, arch)
    others = [(code, build(code, arch)) for code in codes if tune and code != default]
    fitting = [pair for pair in others if pair[1].shared_bytes <= arch.shared_bytes]
    return [_program(*pair) for pair in ((default, binary), *fitting)]


def _program(code: Code, binary: Binary) -> Program:
    code_object = Buffer("constant", UINT8, len(binary.image), np.frombuffer(binary.image, UINT8))
    return Program(code, binary.name, binary.threads, binary.shared_bytes, code_object)
