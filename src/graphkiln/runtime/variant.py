"""One compilation of a model, and the guards that say which calls it serves."""

from collections.abc import Sequence
from typing import Any

import loky
import numpy as np

from graphkiln.errors import InputError
from graphkiln.importer import Imported, Signature, Source, TensorSpec, import_model
from graphkiln.importer.model import sizes_of
from graphkiln.ir.size import Symbol
from graphkiln.ir.types import Array
from graphkiln.ops.interpreter import interpret
from graphkiln.passes import lower, optimize
from graphkiln.runtime.feeds import from_box
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import inferred_outputs
from graphkiln.targets import Executable
from graphkiln.targets.cpu import CpuExecutable
from graphkiln.targets.cpu.compiler import compile_module
from graphkiln.targets.cpu.weights import join
from graphkiln.targets.ref import Reference


class Variant:
    def __init__(
        self,
        source: Source,
        signature: Signature,
        options: Options,
        specs: Sequence[TensorSpec],
        feeds: Sequence[Array] | None,
    ) -> None:
        imported = import_model(source, specs, feeds)
        self.outputs = inferred_outputs(signature.outputs, imported)
        self._boxed_outputs = [position for position, spec in enumerate(self.outputs) if spec.containers]
        self.is_random = imported.is_random
        self.guards = imported.facts.guards
        self._probes = imported.facts.probes
        self._shapes = imported.shapes
        self.executable = _build(imported, signature, options)

    def run(self, feeds: Sequence[Array], sizes: dict[str, int], into: Sequence[Array | None]) -> list[Any]:
        results = self.executable.run(feeds, sizes, into)
        for position in self._boxed_outputs:
            results[position] = from_box(self.outputs[position], results[position])
        return results

    def bind(self, specs: Sequence[TensorSpec], feeds: Sequence[Array]) -> dict[str, int] | None:
        """The value of each input symbol, or None if feeds of these shapes need another variant."""
        fed = [(spec.name, feed.ndim) for spec, feed in zip(specs, feeds)]
        if fed != [(name, len(shape)) for name, shape in self._shapes.items()]:
            return None
        sizes = sizes_of(self._shapes, feeds)

        def value_of(symbol: Symbol) -> int:
            return sizes[symbol.name]

        for guard in self.guards:
            if not guard.condition.holds(value_of):
                # A complaint counts only if all that was assumed before it holds, contents included.
                if guard.complaint is None or self._probes:
                    return None
                raise InputError(guard.condition.explain(guard.complaint, value_of))
        return sizes

    def accepts_contents(self, feeds: Sequence[Array], sizes: dict[str, int]) -> bool:
        return not self._probes or all(
            np.array_equal(interpret(probe.module, feeds, dict(sizes))[0], probe.expected)
            for probe in self._probes
        )


def _build(imported: Imported, signature: Signature, options: Options) -> Executable:
    if options.target == "ref":
        return Reference(imported.module)
    inputs, outputs = list(imported.shapes), [spec.name for spec in signature.outputs]
    donations = {outputs.index(output): inputs.index(input_) for output, input_ in options.donations.items()}
    threads = int(options.threads or loky.cpu_count())
    module = lower(optimize(imported.module))
    image, weights = compile_module(module, donations, lambda w: join(w.size, w.pieces()), options.progress)
    return CpuExecutable(image, weights, threads, donations)
