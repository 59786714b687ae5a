"""From a module to a binary. Nothing that only runs a binary imports this file, or the generators."""

from collections.abc import Mapping, Sequence
from functools import cache, partial

from graphkiln.ir.module import Module
from graphkiln.ir.shape_env import Guard
from graphkiln.ir.size import Shape
from graphkiln.passes import image_norms, integers, lowering, optimisations, precision, winograd
from graphkiln.passes.driver import Pass, run_passes
from graphkiln.planner.ir.plan import Plan
from graphkiln.planner.scheduler import make_plan
from graphkiln.system.parallel import in_parallel
from graphkiln.targets.base import CompileJob, NativeCode
from graphkiln.targets.cpu.assembler import assemble, named_shapes
from graphkiln.targets.cpu.kernels import emit_all
from graphkiln.targets.cpu.llvm.function import Function
from graphkiln.targets.cpu.llvm.machine_code import MachineCode
from graphkiln.targets.cpu.llvm.object_code import compile_functions
from graphkiln.targets.cpu.microkernels.table import CpuMachine
from graphkiln.targets.cpu.runtime.binary import CpuBinary
from graphkiln.targets.cpu.runtime.bytecode import Bytecode
from graphkiln.targets.cpu.runtime.entry_points import entry_points
from graphkiln.targets.cpu.target import CpuTarget
from graphkiln.targets.weights import Weights


def lowerings(target: CpuTarget, precision_name: str, compact_weights: bool = False) -> tuple[Pass, ...]:
    machine = CpuMachine(target)
    decompositions = lowering.decompose, lowering.thin_matmul, lowering.one_row, lowering.thin_convolution
    rounding = Pass("bfloat16", survey=precision.bfloat16_gemms, repeat=False)
    return (
        Pass("groups", (image_norms.group_norm,), repeat=False),
        Pass("instances", (image_norms.instance_norm,), repeat=False),
        # Afterwards, the only composites, MatMuls and Convs left are those that have a kernel.
        Pass("decompose", decompositions, optional=False),
        Pass("narrow", (lowering.small_groups(target.lanes),), repeat=False),
        Pass("bytes", integers.with_codes(machine.activation_codes, integers.two_activations), repeat=False),
        Pass("int16", (integers.byte_widener(machine.checks_bytes),), repeat=False),
        *([rounding] if precision_name == "bf16" else []),
        Pass("winograd", (winograd.tile_chooser(machine.multiply_cost, target.lanes),), repeat=False),
        Pass("halves", survey=precision.half_weights(may_round=precision_name == "fp16"), repeat=False),
        *([Pass("compact", (precision.exact_halves,), repeat=False)] if compact_weights else []),
        Pass("split", (lowering.split_reduction,), repeat=False),
    )


def lower(
    module: Module, target: CpuTarget, precision_name: str = "fp32", compact_weights: bool = False
) -> Module:
    portable = optimisations(CpuMachine(target).activation_codes)
    return run_passes(module, portable + lowerings(target, precision_name, compact_weights))


def plan_for(lowered: Module, target: CpuTarget, donations: Mapping[int, int]) -> tuple[Plan, Weights]:
    plan = make_plan(lowered, CpuMachine(target), donations)
    plan.detach()
    return plan, Weights(plan.buffers)


def generate(
    plan: Plan,
    weights: Weights,
    target: CpuTarget,
    inputs: Sequence[tuple[str, Shape]],
    guards: Sequence[Guard],
) -> tuple[list[Function], Bytecode]:
    emitted = emit_all(plan.kernels, target)
    bytecode = assemble(plan, emitted, inputs, guards)
    return [each.function for each in emitted.values()], bytecode.with_weights_at(weights.offsets)


def compile_module(lowered: Module, target: CpuTarget, job: CompileJob) -> NativeCode:
    """If there are threads for it, the weights are packed and the VM is compiled beside the kernels."""
    (plan, weights), inputs = plan_for(lowered, target, job.donations), named_shapes(lowered, job.shapes)

    def compile_kernels() -> tuple[MachineCode, Bytecode]:
        functions, bytecode = generate(plan, weights, target, inputs, job.guards)
        return compile_functions(functions, target, job.threads, job.progress), bytecode

    jobs = compile_kernels, partial(job.weight_sink, weights), partial(_vm_code, target.baseline)
    (kernels, bytecode), stored, vm_code = in_parallel(jobs, job.threads)
    binary = CpuBinary(target, plan, bytecode, kernels, vm_code, weights.offsets, weights.extents)
    return NativeCode(binary, stored, list(job.donations))


@cache
def _vm_code(target: CpuTarget) -> MachineCode:
    return compile_functions(entry_points(target), target, bundled=True)
