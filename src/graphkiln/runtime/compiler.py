"""The whole pipeline, from a model's files to a blueprint. A warm start never imports it."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from graphkiln.importer import import_model, read_signature
from graphkiln.ir.module import Module
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.types import Array
from graphkiln.ops import Attention, Conv, Loop, MatMul
from graphkiln.passes import lower
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import inferred_outputs, parse_source
from graphkiln.runtime.variant import Blueprint, Code, NativeCode
from graphkiln.storage.cache import Block
from graphkiln.storage.files import ModelFiles
from graphkiln.targets.cpu.compile import compile_module
from graphkiln.targets.cpu.host import host_target
from graphkiln.targets.weights import Weights


class Compiler:
    """It holds the parsed model, which may be as large as the weights, so nothing keeps it for long."""

    def __init__(
        self, files: ModelFiles, options: Options, house: Callable[[Weights], Block | Array]
    ) -> None:
        self._files, self._options, self._house = files, options, house
        self._source = parse_source(files)
        self._source.open_data()
        self.signature = read_signature(self._source.proto.graph, options.dims)

    def compile(self, specs: Sequence[TensorSpec], feeds: Sequence[Array] | None) -> Blueprint:
        """For these inputs in general, or for calls like the one with these feeds. It can be called once."""
        with self._files.releasing():
            imported = import_model(self._source, specs, feeds and [*map(np.asarray, feeds)])
        del self._source
        outputs = inferred_outputs(self.signature.outputs, imported)
        donations = {
            number: list(imported.shapes).index(self._options.donations[spec.name])
            for number, spec in enumerate(outputs)
            if spec.name in self._options.donations
        }
        probes = [
            (self._translate(probe.module, {}) if _is_heavy(probe.module) else probe.module, probe.expected)
            for probe in imported.facts.probes
        ]
        code = self._translate(imported.module, donations)
        return Blueprint(
            dict(imported.shapes), imported.facts.guards, probes, code, outputs, imported.is_random
        )

    def _translate(self, module: Module, donations: Mapping[int, int]) -> Code:
        options = self._options
        if options.target == "ref":
            return module
        with self._files.releasing():
            module = lower(module, options.precision, options.target)
        job = module, donations, self._house, options.thread_count, options.progress
        if options.target == "cpu":
            return NativeCode(*compile_module(module, host_target(), *job[1:]), list(donations))
        from graphkiln.runtime.gpu import arch_for
        from graphkiln.targets.gpu import compile as gpu

        made = gpu.compile_module(*job, arch_for(options), options.precision, options.tune)
        return NativeCode(*made, list(donations))


def _is_heavy(probe: Module) -> bool:
    """Most probes read a few numbers, which is not worth a compilation. Some run half the model."""
    return any(isinstance(instruction.op, MatMul | Conv | Attention | Loop) for instruction in probe.walk())
