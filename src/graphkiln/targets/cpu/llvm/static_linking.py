"""Links functions into one object file for a system's own linker."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import llvmlite.binding as llvm

from graphkiln.system.forks import delaying_forks
from graphkiln.system.parallel import in_parallel
from graphkiln.targets.cpu.llvm.function import Function
from graphkiln.targets.cpu.llvm.machine_code import ZERO_BYTES
from graphkiln.targets.cpu.llvm.object_code import initialize, machine_for, optimized, with_callees
from graphkiln.targets.cpu.target import CpuTarget


def link_object(
    exported: Mapping[str, Function],
    kernels: Sequence[Function],
    data: str,
    target: CpuTarget,
    threads: int = 1,
    progress: Callable[[int, int], None] | None = None,
) -> bytes:
    """Only the `exported` functions are visible, so that two such files can go into one program.

    They and their callees run on any processor of the architecture. Each kernel is optimised by itself, as it
    is for this process, and so has the same instructions. `data` is LLVM assembly for what they refer to.
    """
    targets = dict.fromkeys(with_callees(kernels), target)
    targets |= dict.fromkeys(with_callees([*exported.values()]), target.baseline)
    done = itertools.count(1)

    def prepare(function: Function, its_target: CpuTarget) -> str:
        with optimized(function, its_target) as (module, _):
            text = str(module)
        if progress:
            progress(next(done), len(targets))
        features = ",".join(f"+{feature}" for feature in its_target.extensions)
        settings = f'"target-cpu"="{its_target.isa.llvm_cpu}" "target-features"="{features}"'
        return re.sub(r"(?m)^(define .*) \{$", rf"\1 {settings} {{", text)

    with delaying_forks():
        initialize(target.triple)
        texts = in_parallel([partial(prepare, *pair) for pair in targets.items()], threads)
        zeros = f"@zeros = global [{ZERO_BYTES} x i8] zeroinitializer, align 64"
        with (
            machine_for(target.baseline) as machine,
            llvm.create_context() as context,
            llvm.parse_assembly(f"{zeros}\n{data}", context) as whole,
        ):
            whole.triple, whole.data_layout = machine.triple, str(machine.target_data)
            for text in texts:
                whole.link_in(llvm.parse_assembly(text, context))
            _hide_all_but(whole, {function.name: name for name, function in exported.items()})
            whole.verify()
            return bytes(machine.emit_object(whole))


def _hide_all_but(module: llvm.ModuleRef, new_names: Mapping[str, str]) -> None:
    for symbol in *module.functions, *module.global_variables:
        if symbol.name in new_names:
            symbol.name = new_names[symbol.name]
        elif not symbol.is_declaration and symbol.linkage != llvm.Linkage.private:
            symbol.linkage = "internal"
