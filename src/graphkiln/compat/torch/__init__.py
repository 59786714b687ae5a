"""The back end of `torch.compile(model, backend="graphkiln")`. PyTorch finds it by its entry point."""

import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.fx import GraphModule

from graphkiln.compat.torch.graph import TracedGraph
from graphkiln.compat.torch.translation import Mismatch, Translation
from graphkiln.errors import InputError, ModelError, UnsupportedError
from graphkiln.frontends.torch.blame import refuse_mutation
from graphkiln.runtime.options import Options

MAX_TRANSLATIONS = 8
OPTIONS = "threads", "precision"

_tracing = threading.RLock()
"""PyTorch's exporters keep state for the whole process."""


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are arguments of `gk.compile`."""
    if mode is not None or not set(options or ()) <= set(OPTIONS):
        raise UnsupportedError(f"graphkiln takes no mode, and only the options {list(OPTIONS)}")
    settings = Options(**{"threads": torch.get_num_threads()} | (options or {}))
    try:
        return CompiledGraph(module, TracedGraph(module, example_inputs), settings)
    except UnsupportedError as error:
        _warn(error)
        eager: Callable[..., Any] = module.forward
        return eager


class CompiledGraph:
    """It is translated at its first call, which has real tensors and comes after Dynamo's own tracing."""

    def __init__(self, module: GraphModule, graph: TracedGraph, options: Options) -> None:
        self._module, self._graph, self._options = module, graph, options
        self._translations: list[tuple[list[float], Translation]] = []
        self._has_given_up = self._has_warned = False

    def __call__(self, *args: Any) -> Sequence[Any]:
        try:
            results = self._run(args)
        except InputError as error:
            refusal = error
        else:
            return self._module(*args) if results is None else self._graph.results_from(results, args)
        outputs: Sequence[Any] = self._module(*args)  # For a bad index, PyTorch has an exception of its own.
        self._warn_once(refusal)
        return outputs

    def _warn_once(self, cause: Exception) -> None:
        has_warned, self._has_warned = self._has_warned, True
        if not has_warned:
            _warn(cause)

    def _run(self, args: Sequence[Any]) -> list[torch.Tensor] | None:
        """None if PyTorch is to do it."""
        tensors, floats = self._graph.tensors_for(args), self._graph.floats_of(args)
        try:
            for its_floats, translation in self._translations:
                if its_floats == floats:
                    with suppress(Mismatch):
                        return translation.run(tensors)
            with _tracing:
                return None if self._has_given_up else self._translate_and_run(tensors, floats)
        except (Mismatch, ModelError, UnsupportedError) as error:
            self._has_given_up = True
            self._warn_once(error)
            return None

    def _translate_and_run(
        self, tensors: list[torch.Tensor], floats: list[float]
    ) -> list[torch.Tensor] | None:
        if len(self._translations) >= MAX_TRANSLATIONS:
            raise UnsupportedError(f"its sizes and floats have needed {MAX_TRANSLATIONS} translations")
        program = self._graph.export(tensors, floats)
        if self._graph.computes_nothing:
            refuse_mutation(program)
            self._has_given_up = True
            return None
        translation = Translation(program, self._graph.frozen, self._options)
        del program  # Its example inputs would count as other users of the parameters' memory.
        self._translations.append((floats, translation))
        try:
            self._graph.check_results(results := translation.run(tensors))
        except (Mismatch, ModelError, UnsupportedError):
            self._translations.pop()
            raise
        return results


def _warn(cause: Exception) -> None:
    warnings.warn(f"graphkiln leaves a graph to PyTorch: {cause}", stacklevel=1)
