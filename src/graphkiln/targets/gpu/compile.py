"""From a module to a binary."""

from functools import cache, partial

import numpy as np

from graphkiln.errors import needs_extra
from graphkiln.ir.module import Module
from graphkiln.ir.types import UINT8
from graphkiln.passes import gpu, integers, lowering, optimisations
from graphkiln.passes.driver import Pass, run_passes
from graphkiln.passes.precision import HALVES, half_weights, narrow_operands
from graphkiln.planner.ir.kernels import Kernel
from graphkiln.planner.ir.plan import Buffer
from graphkiln.planner.scheduler import make_plan
from graphkiln.system.parallel import in_parallel
from graphkiln.targets.base import CompileJob, NativeCode
from graphkiln.targets.gpu.codegen.scope import Flavour
from graphkiln.targets.gpu.merging import merge_launches
from graphkiln.targets.gpu.runtime.binary import Candidate, GpuBinary
from graphkiln.targets.gpu.runtime.drivers import is_interpreted
from graphkiln.targets.gpu.source import CodeObject, TritonSource
from graphkiln.targets.gpu.target import Arch
from graphkiln.targets.gpu.versions import Version, versions_of
from graphkiln.targets.weights import Weights


def lower(module: Module, precision_name: str = "fp32") -> Module:
    """Matrix units leave Winograd's method nothing to gain, and take both of their operands narrow."""
    decompositions = (
        lowering.decompose,
        gpu.large_heads,
        gpu.searches,
        gpu.unrounded_blocks,
        lowering.thin_matmul,
        lowering.thin_convolution,
    )
    dtype = HALVES.get(precision_name)
    narrowing = half_weights(may_round=False) if dtype is None else narrow_operands(dtype)
    lowerings = (
        Pass("decompose", decompositions, optional=False),
        Pass("bytes", (integers.two_activations,), repeat=False),
        Pass("halves", survey=narrowing, repeat=False),
        Pass("channels", (gpu.whole_pixels,), repeat=False),
        Pass("split", (lowering.split_reduction, gpu.tournament), repeat=False),
    )
    return run_passes(module, optimisations() + lowerings)


def compile_module(lowered: Module, arch: Arch, job: CompileJob, precision: str, tune: bool) -> NativeCode:
    plan = make_plan(lowered, arch, job.donations)
    merge_launches(plan)
    plan.detach()
    kernels, build = plan.kernels, cache(partial(_build, arch=arch))
    versions: dict[Kernel, list[Version]] = {}

    def compile_kernel(kernel: Kernel) -> None:
        versions[kernel] = versions_of(kernel, Flavour(arch, precision), build, tune)
        if job.progress:
            job.progress(len(versions), len(kernels))

    in_parallel([partial(compile_kernel, kernel) for kernel in kernels], job.threads)
    candidate = cache(_candidate)
    candidates = {kernel: [*map(candidate, versions[kernel])] for kernel in kernels}
    code_objects = [each.code_object for found in candidates.values() for each in found]
    weights = Weights([*plan.buffers, *code_objects])
    binary = GpuBinary(arch.name, plan, candidates, weights.offsets, weights.extents, tune)
    return NativeCode(binary, job.weight_sink(weights), list(job.donations))


def _build(code: TritonSource, arch: Arch) -> CodeObject:
    if is_interpreted():
        return CodeObject(code.name, b"", threads=code.warps * arch.warp_size, shared_bytes=0, stack_bytes=0)
    with needs_extra("gpu", "compiling for a GPU"):
        from graphkiln.targets.gpu.toolchain import build
    return build.build(code, arch)


def _candidate(version: Version) -> Candidate:
    schedule, code, built = version
    code_object = Buffer("constant", UINT8, len(built.contents), np.frombuffer(built.contents, UINT8))
    return Candidate(code, schedule, built.name, built.threads, built.shared_bytes, code_object)
