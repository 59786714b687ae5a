"""From a model's files to an artifact. It knows no cache, and a warm start never imports it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from graphkiln.frontends.onnx import import_model, read_signature
from graphkiln.ir.module import Module
from graphkiln.ir.shape_env import ValueGuard
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.types import Array
from graphkiln.ops import Attention, Conv, Loop, MatMul
from graphkiln.runtime.artifact import Artifact
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import inferred_outputs, parse_source
from graphkiln.storage.files import ModelFiles
from graphkiln.targets.base import Backend, Compiled, CompileJob
from graphkiln.targets.weights import Weights


class Pipeline:
    """It holds the parsed model, which may be as large as the weights, so nothing keeps it for long."""

    def __init__(
        self, files: ModelFiles, options: Options, backend: Backend, weight_sink: Callable[[Weights], object]
    ) -> None:
        self._files, self._options, self._backend, self._weight_sink = files, options, backend, weight_sink
        self._source = parse_source(files, with_weights=False)
        self._source.open_data()
        self.signature = read_signature(self._source.proto.graph, options.dims)

    def compile(
        self, specs: Sequence[TensorSpec], feeds: Sequence[Array] | None, broadcasts_at_run_time: bool
    ) -> Artifact:
        """For these inputs in general, or for calls like the one with these feeds. It can be called once."""
        with self._files.releasing():
            imported = import_model(
                self._source, specs, feeds and [*map(np.asarray, feeds)], broadcasts_at_run_time
            )
        del self._source
        outputs = inferred_outputs(self.signature.outputs, imported)
        donations = {
            number: list(imported.shapes).index(self._options.donations[spec.name])
            for number, spec in enumerate(outputs)
            if spec.name in self._options.donations
        }
        job = CompileJob(
            self._weight_sink,
            {},
            self._options.thread_count,
            self._options.progress,
            [*imported.shapes.values()],
        )
        value_guards = [
            [self._compile_guard(each, job) for each in (*value_guard.entry, value_guard)]
            for value_guard in imported.shape_env.value_guards
        ]
        lowered, is_random = self._lower(imported.module), imported.is_random

        def weight_sink(weights: Weights) -> object:
            """By now the plan is made, and the modules would only keep the weights' sources in memory."""
            for module in imported.module, lowered:
                module.inputs, module.instructions, module.outputs = [], [], []
            imported.shape_env.value_guards = []
            return self._weight_sink(weights)

        last = replace(job, weight_sink=weight_sink, donations=donations, guards=imported.shape_env.guards)
        code = self._backend.compile(lowered, last)
        return Artifact(
            shapes=dict(imported.shapes),
            guards=imported.shape_env.guards,
            value_guards=value_guards,
            code=code,
            outputs=outputs,
            is_random=is_random,
            broadcast_pattern=frozenset(map(str, imported.shape_env.broadcast_sizes)),
        )

    def _compile_guard(self, guard: ValueGuard, job: CompileJob) -> tuple[Compiled, Array]:
        if not _is_heavy(guard.module):
            return guard.module, guard.expected
        return self._backend.compile(self._lower(guard.module), job), guard.expected

    def _lower(self, module: Module) -> Module:
        with self._files.releasing():
            return self._backend.lower(module)


def _is_heavy(module: Module) -> bool:
    """Most value guards read a few numbers, which is not worth a compilation. Some run half the model."""
    return any(isinstance(instruction.op, MatMul | Conv | Attention | Loop) for instruction in module.walk())
