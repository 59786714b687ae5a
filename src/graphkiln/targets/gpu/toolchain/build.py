"""From Triton source to a code object. That needs no GPU, and Triton keeps what it compiles in its cache."""

import hashlib
import linecache
import re
import subprocess
import tempfile
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from graphkiln.targets.gpu.source import CodeObject, TritonSource
from graphkiln.targets.gpu.target import Arch

MAX_REGISTERS = 255
EXACT = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}
"""Each operation rounds as it does on the CPU, subnormal numbers are kept, and integers wrap around."""


def define(code: TritonSource, **names: Any) -> Any:
    """The source as a Python function. Triton will ask `linecache` for its text."""
    path = f"<graphkiln {hashlib.sha256(code.source.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = len(code.source), None, code.source.splitlines(keepends=True), path
    names["__name__"] = "graphkiln_kernel"
    exec(compile(code.source, path, "exec"), names)
    return names[code.name]


def _compiled(code: TritonSource, arch: Arch, **options: Any) -> Any:
    function = triton.JITFunction(define(code))
    aligned = {(n,): [["tt.divisibility", 16]] for n, type_ in enumerate(code.parameters) if "*" in type_}
    source = ASTSource(function, dict(zip(function.arg_names, code.parameters)), attrs=aligned)
    model = int(arch.name.removeprefix("sm_")) if arch.backend == "cuda" else arch.name
    options |= {"num_warps": code.warps, "num_stages": code.stages, **EXACT}
    return triton.compile(source, GPUTarget(arch.backend, model, arch.warp_size), options)


def build(code: TritonSource, arch: Arch) -> CodeObject:
    kernel = _compiled(code, arch)
    if (
        stack := _stack(kernel)
    ) and arch.backend == "cuda":  # Unless given a limit, ptxas aims at a lower one.
        kernel = _compiled(code, arch, maxnreg=MAX_REGISTERS)
        stack = _stack(kernel)
    facts = kernel.metadata
    assert not getattr(facts, "global_scratch_size", 0) and not facts.profile_scratch_size
    return CodeObject(facts.name, kernel.kernel, facts.num_warps * arch.warp_size, facts.shared, stack)


def assembly(code: TritonSource, arch: Arch) -> str:
    return str(_compiled(code, arch).asm["ptx" if arch.backend == "cuda" else "amdgcn"])


def _stack(kernel: Any) -> int:
    if "amdgcn" in kernel.asm:
        return max(map(int, re.findall(r"\.private_segment_fixed_size: *(\d+)", kernel.asm["amdgcn"])))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.kernel)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return max(map(int, re.findall(rb"STACK:(\d+)", subprocess.check_output(command))))
