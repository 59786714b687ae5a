"""Which generator writes each kind of kernel, and which kernels share a function."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from graphkiln.ir.size import substitute
from graphkiln.planner.ir.forms import Outline, form_of
from graphkiln.planner.ir.kernels import (
    AttentionMerge,
    Bands,
    ForestWalk,
    Gemm,
    Kernel,
    LoopNest,
    Scan,
    ScatterUpdate,
    Sort,
    Suppression,
    TiledAttention,
    TileTransform,
)
from graphkiln.targets.cpu.codegen.frame import EmittedKernel
from graphkiln.targets.cpu.kernels.attention import emit_attention
from graphkiln.targets.cpu.kernels.attention.decode import emit_merge
from graphkiln.targets.cpu.kernels.bands import emit_bands, stages_of
from graphkiln.targets.cpu.kernels.gemm import blocked, emit_gemm
from graphkiln.targets.cpu.kernels.loop_nest import emit_loop_nest, nest_strategy
from graphkiln.targets.cpu.kernels.scan import emit_scan
from graphkiln.targets.cpu.kernels.scatter import emit_scatter
from graphkiln.targets.cpu.kernels.sort import emit_sort
from graphkiln.targets.cpu.kernels.suppression import emit_suppression
from graphkiln.targets.cpu.kernels.tile_transform import emit_tile_transform, has_whole_vectors
from graphkiln.targets.cpu.kernels.trees import emit_forest_walk
from graphkiln.targets.cpu.target import CpuTarget

_GENERATORS: dict[type[Kernel], Callable[..., EmittedKernel]] = {
    LoopNest: emit_loop_nest,
    Gemm: emit_gemm,
    TileTransform: emit_tile_transform,
    TiledAttention: emit_attention,
    AttentionMerge: emit_merge,
    ScatterUpdate: emit_scatter,
    Scan: emit_scan,
    Sort: emit_sort,
    ForestWalk: emit_forest_walk,
    Suppression: emit_suppression,
}


def emit_all(kernels: Sequence[Kernel], target: CpuTarget) -> dict[Kernel, EmittedKernel]:
    stages: dict[Kernel, list[Kernel]] = {
        kernel: stages_of(kernel) for kernel in kernels if isinstance(kernel, Bands)
    }
    plain = dict.fromkeys(part for kernel in kernels for part in stages.get(kernel, [kernel]))
    codes = _emit_forms(plain, target)
    for kernel in kernels:
        if isinstance(kernel, Bands):
            codes[kernel] = emit_bands(kernel, [codes[stage] for stage in stages[kernel]], target)
    return {kernel: codes[kernel] for kernel in kernels}


def _emit_forms(kernels: Iterable[Kernel], target: CpuTarget) -> dict[Kernel, EmittedKernel]:
    families: dict[tuple[object, tuple[Hashable, ...]], dict[Kernel, Outline]] = {}
    for kernel in kernels:
        ready, *strategy = _with_strategy(kernel, target)
        outline = Outline(ready)
        families.setdefault((tuple(outline.rows), tuple(strategy)), {})[kernel] = outline
    codes = {}
    for (_, shared), family in families.items():
        form, arguments = form_of([*family.values()])
        code = _GENERATORS[type(next(iter(family)))](form, target, *shared)
        for kernel, values in zip(family, arguments):
            units, work, *sizes = (
                substitute(size, values) for size in (code.units, code.work, *form.symbols)
            )
            codes[kernel] = EmittedKernel(
                code.function, units, work, tuple(sizes), tuple(family[kernel].slots)
            )
    return codes


def _with_strategy(kernel: Kernel, target: CpuTarget) -> tuple[Kernel, *tuple[Hashable, ...]]:
    """A form hides the sizes from which some generators decide things, so they are told the outcome."""
    match kernel:
        case Gemm():
            return blocked(kernel, target)
        case LoopNest():
            return kernel, nest_strategy(kernel, target)
        case TileTransform():
            return kernel, has_whole_vectors(kernel, target)
    return (kernel,)
