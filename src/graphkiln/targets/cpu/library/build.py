"""Compiles a module, and links its kernels with the runtime and the C API into one object file."""

import hashlib
from collections.abc import Callable, Sequence
from typing import BinaryIO

from graphkiln.errors import UnsupportedError
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Module
from graphkiln.ir.shape_env import Guard
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.size import Shape
from graphkiln.planner.ir.plan import HostStep, Plan
from graphkiln.targets.cpu.assembler import named_shapes
from graphkiln.targets.cpu.compile import generate, plan_for
from graphkiln.targets.cpu.library.calls import calls
from graphkiln.targets.cpu.library.layout import HEADER_BYTES, MAGIC, Interface, Port, tables
from graphkiln.targets.cpu.library.lifecycle import lifecycle
from graphkiln.targets.cpu.library.processor import stubs
from graphkiln.targets.cpu.llvm.static_linking import link_object
from graphkiln.targets.cpu.runtime.bytecode import Bytecode
from graphkiln.targets.cpu.runtime.entry_points import entry_points
from graphkiln.targets.cpu.target import CpuTarget
from graphkiln.targets.weights import Weights


@immutable
class LibraryJob:
    prefix: str
    """Of every symbol that the object file shows."""
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    shapes: Sequence[Shape]
    guards: Sequence[Guard]
    """These two are those of a `CompileJob`."""
    threads: int = 1
    progress: Callable[[int, int], None] | None = None


def build_library(lowered: Module, target: CpuTarget, job: LibraryJob, weights_file: BinaryIO) -> bytes:
    """Write the weights, and return the object file."""
    plan, weights = plan_for(lowered, target, {})
    if step := next((step for step in plan.steps if isinstance(step, HostStep)), None):
        raise UnsupportedError(step.instruction.blame("it runs in Python, so the model cannot be exported"))
    kernels, bytecode = generate(plan, weights, target, named_shapes(lowered, job.shapes), job.guards)
    code = "".join(kernel.name for kernel in kernels).encode() + bytecode.words.tobytes()
    header = _write_weights(weights, code, weights_file)
    interface = _interface(plan, bytecode, job, HEADER_BYTES + weights.size)
    runtime = entry_points(target.baseline)
    api = lifecycle(interface, runtime, target) | calls(interface, runtime, target.baseline)
    return link_object(
        {f"{job.prefix}_{name}": function for name, function in api.items()},
        kernels,
        f"{tables(interface, bytecode.words, kernels, header)}\n{stubs(target)}",
        target,
        job.threads,
        job.progress,
    )


def _write_weights(weights: Weights, code: bytes, file: BinaryIO) -> bytes:
    """Returns the file's header, whose hash also covers the code."""
    digest = hashlib.sha256(code)
    file.seek(HEADER_BYTES)
    for piece in weights.pieces():
        digest.update(piece)
        file.write(piece)
    header = MAGIC.ljust(HEADER_BYTES - digest.digest_size, b"\0") + digest.digest()
    file.seek(0)
    file.write(header)
    return header


def _interface(plan: Plan, bytecode: Bytecode, job: LibraryJob, file_bytes: int) -> Interface:
    registers = [bytecode.tensors[buffer] for buffer in plan.inputs]
    outputs = [
        Port(spec, bytecode.tensors.get(buffer, -1), bytecode.addresses[buffer], shape.start)
        for spec, (buffer, _), shape in zip(job.outputs, plan.outputs, bytecode.shapes, strict=True)
    ]
    entropy = registers[-1] if len(registers) > len(job.inputs) else None
    return Interface([*map(Port, job.inputs, registers)], outputs, entropy, file_bytes)
