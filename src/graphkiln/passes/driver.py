"""Applies rewrites. A rewrite looks at one value and returns a replacement, or None; only this file mutates.

These environment variables help to find a faulty rewrite:

- `GRAPHKILN_DUMP=1` prints the module after each pass, and each rewrite as it fires.
- `GRAPHKILN_VERIFY=1` verifies the module after each pass. The tests set it.
- `GRAPHKILN_REWRITES=N` stops optimising after N rewrites.
- `GRAPHKILN_SKIP=batching,siblings` leaves out the passes named.
"""

from __future__ import annotations

import itertools
import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence

from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Instruction, Module, Value, symbols_in
from graphkiln.ir.printer import print_module
from graphkiln.ir.verifier import verify
from graphkiln.ops import Builder, Constant, Sizes, View, beneath_views
from graphkiln.ops.folding import fold
from graphkiln.ops.recorder import Context

MAX_SWEEPS = 20
"""Every sweep leaves a right module, so rewrites that undo each other cost only time, and not all of it."""
_LEAVES = Constant, Sizes


class Rewriter(Builder):
    """A builder that also knows how the values of the module being rebuilt are used."""

    uses: Counter[Value]
    renamed: dict[Value, Value]
    """What each value of the old module has become."""
    original: Value
    """The value of the old module that is on offer."""

    def used_once(self, *values: Value) -> bool:
        return all(self.uses[value] <= 1 for value in values)


Rewrite = Callable[[Rewriter, Value], Value | None]


@immutable
class Pass:
    name: str
    rewrites: tuple[Rewrite, ...] = ()
    survey: Callable[[Module], Rewrite] | None = None
    """Makes a rewrite that has to know the whole module first."""
    repeat: bool = True
    """Whether to sweep again until nothing changes."""
    optional: bool = True


def run_passes(module: Module, passes: Sequence[Pass]) -> Module:
    driver = _Driver()
    for pass_ in passes:
        if pass_.optional and pass_.name in os.environ.get("GRAPHKILN_SKIP", "").split(","):
            continue
        for _ in range(MAX_SWEEPS):
            fired = driver.fired
            if driver.may_change(module, pass_):
                module = driver.sweep(module, pass_)
            if driver.fired == fired or not pass_.repeat:
                break
        else:
            assert not os.environ.get("GRAPHKILN_VERIFY"), f"the pass {pass_.name!r} does not settle"
        if driver.dumping:
            print(f"---- after {pass_.name}\n{print_module(module)}", file=sys.stderr)
        if os.environ.get("GRAPHKILN_VERIFY"):
            verify(module)
    return module


class _Driver:
    def __init__(self) -> None:
        self.fired = 0
        self.limit = float(os.environ.get("GRAPHKILN_REWRITES", math.inf))
        self.dumping = bool(os.environ.get("GRAPHKILN_DUMP"))
        self.symbol_names = map("$p{}".format, itertools.count())
        """Unlike the importer's."""
        self._settled: Rewriter | None = None
        """That of the last sweep, if it left every instruction as it was."""

    def may_change(self, module: Module, pass_: Pass) -> bool:
        """Most passes find nothing to do, and it takes far less to offer each value than to rebuild it."""
        if (b := self._settled) is None:
            return True
        rewrites = (pass_.survey(module),) if pass_.survey else pass_.rewrites
        for instruction in module.instructions:
            if len(instruction.results) == 1:
                b.context.origins, b.original = instruction.origins, instruction.results[0]
                for rewrite in rewrites:
                    if rewrite(b, b.original) is not None:
                        return True
        return False

    def sweep(self, module: Module, pass_: Pass) -> Module:
        """Rebuild the module in order, offering each value to the rewrites once its operands are final."""
        b = Rewriter(Context(symbol_names=self.symbol_names))
        b.inputs, b.uses, b.renamed = module.inputs, Counter(), {}
        rewrites = (pass_.survey(module),) if pass_.survey else pass_.rewrites
        uses = module.uses()
        heirs: dict[Instruction, Instruction] = {}

        def rename(old: Value, new: Value) -> None:
            b.renamed[old] = new
            b.uses[new] += uses[old]

        for value in module.inputs:
            rename(value, value)
        for instruction in module.instructions:
            b.context.origins = instruction.origins
            results = self._copy(b, instruction, [b.renamed[arg] for arg in instruction.args], pass_)
            if len(results) == 1 and not (pass_.optional and self.fired >= self.limit):
                b.original = instruction.results[0]
                if better := self._rewrite(b, results[0], rewrites):
                    heirs[results[0].instruction] = beneath_views(better).instruction
                    results = (better,)
            for old, new in zip(instruction.results, results):
                rename(old, new)
        rebuilt = b.finish([b.renamed[value] for value in module.outputs])
        _bequeath_origins(b.instructions, set(rebuilt.instructions), heirs)
        is_same = (rebuilt.instructions, rebuilt.outputs) == (module.instructions, module.outputs)
        self._settled = b if is_same and not any(each.op.modules for each in module.instructions) else None
        return rebuilt

    def _copy(self, b: Rewriter, old: Instruction, args: list[Value], pass_: Pass) -> tuple[Value, ...]:
        op = old.op
        if op.modules:
            op = op.with_modules([self.sweep(inner, pass_) for inner in op.modules])
        elif tuple(args) == old.args and not _folds(old):
            return b.append(old).results
        return b.emit_all(op, *args)

    def _rewrite(self, b: Rewriter, value: Value, rewrites: Sequence[Rewrite]) -> Value | None:
        for rewrite in rewrites:
            better = rewrite(b, value)
            if better is not None and better is not value:
                assert better.type == value.type, f"{rewrite.__name__} made {better} of {value}"
                self.fired += 1
                if self.dumping:
                    print(
                        value.instruction.blame(f"rewrite {self.fired}, {rewrite.__name__}"), file=sys.stderr
                    )
                return better
        return None


def _folds(instruction: Instruction) -> bool:
    """Sizes may have become integers since the instruction was emitted."""
    op, args = instruction.op, instruction.args
    if isinstance(op, Constant) or not all(isinstance(arg.op, _LEAVES) for arg in args):
        return False
    types = [result.type for result in instruction.results]
    return not symbols_in((op, *types)) and (isinstance(op, Sizes) or fold(op, args, types) is not None)


def _bequeath_origins(
    instructions: list[Instruction], alive: set[Instruction], heirs: dict[Instruction, Instruction]
) -> None:
    """Hand the ONNX nodes of the instructions that a rewrite made dead to what replaced them.

    A view does no work, and may be shared with distant nodes, so it has nothing to hand on.
    """
    for instruction in reversed(instructions):
        heir = heirs.get(instruction)
        if heir is not None and instruction not in alive and instruction.args:
            if not isinstance(instruction.op, View):
                heir.origins = tuple(dict.fromkeys((*heir.origins, *instruction.origins)))
            for arg in instruction.args:
                heirs.setdefault(arg.instruction, heir)
