"""`InferenceSession`, on top of `Model`."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphkiln.compat.onnxruntime import errors
from graphkiln.compat.onnxruntime.descriptions import ModelMetadata, NodeArg, key_types, merged
from graphkiln.compat.onnxruntime.initializers import save_with_data, with_initializers
from graphkiln.compat.onnxruntime.native import NativeSession, SessionIOBinding
from graphkiln.compat.onnxruntime.options import (
    DATA_FOLDER,
    SAVED_DATA,
    RunOptions,
    SessionOptions,
    ignore,
)
from graphkiln.compat.onnxruntime.providers import CPU, Provider, choose_provider
from graphkiln.compat.onnxruntime.values import IOBinding, OrtValue, to_host
from graphkiln.errors import Error, InputError, ModelError
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.types import Array
from graphkiln.runtime.feeds import check_shape, fed_inputs, to_array
from graphkiln.runtime.model import Model, dispatcher_of
from graphkiln.runtime.options import Options
from graphkiln.storage.files import ExternalData, ModelFiles, replacing

if TYPE_CHECKING:
    from graphkiln.frontends.onnx import Source

_seed: int | None = None


def set_seed(seed: int) -> None:
    """For the random operators of the sessions that are made from now on."""
    global _seed
    _seed = seed


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **tuning: object,
    ) -> None:
        # These, and the two about providers, are private in ONNX Runtime too, but its clients read them.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._sess_options = options = sess_options or SessionOptions()

        provider = choose_provider(providers or options._providers, provider_options)
        self._files = _with_fixed_sizes(_open(path_or_bytes, options), options)
        if options._initializers:
            self._files = with_initializers(_parse(self._files), options._initializers)
        self._compile(provider)
        self._signature, self._inferred = dispatcher_of(self._compiled).signature, self._compiled.outputs
        self._scalars = [spec.name for spec in self._signature.inputs if spec.shape == ()]
        if options.optimized_model_filepath:
            _save(self._files, Path(options.optimized_model_filepath), options)

    def _compile(self, provider: Provider) -> None:
        # Clients often ask for as many threads as the host has cores, whatever their container's quota.
        threads = self._sess_options.intra_op_num_threads
        threads = min(threads, Options().thread_count) if threads > 1 else threads
        target = "cpu" if provider.name == CPU else "gpu"
        options = Options(
            target, threads if threads > 0 else None, provider.precision, seed=_seed, device=provider.device
        )
        try:
            self._compiled = Model(self._files, options)
        except Error as error:
            _parse(self._files)
            raise errors.translated(error) from None
        self._provider, self._compile_options = provider, options
        self._provider_options: dict[str, dict[str, str]] = {provider.name: dict(provider.options), CPU: {}}
        self._providers = list(self._provider_options)
        vars(self).pop("_with_open_scalars", None)

    @property
    def _sess(self) -> NativeSession:
        return NativeSession(self)

    # ------------------------------------------------------------ running

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        results = self._run(output_names, input_feed, run_options, None)
        return results if self._provider.name == CPU else list(map(to_host, results))

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self._run(output_names, input_dict_ort_values, run_options, None)))

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        def work(feeds: Mapping[str, Any]) -> None:
            try:
                results, problem = self.run(output_names, feeds, run_options), ""
            except Exception as error:  # The caller waits for the callback, and can hear in no other way.
                results, problem = [], str(error) or repr(error)
            callback(results, user_data, problem)

        threading.Thread(target=work, args=[dict(input_feed)]).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding | SessionIOBinding, run_options: RunOptions | None = None
    ) -> None:
        if isinstance(iobinding, SessionIOBinding):
            iobinding = iobinding._binding
        if not iobinding._buffers:
            raise errors.InvalidArgument("no output is bound")
        into = {name: buffer for name, buffer in iobinding._buffers.items() if isinstance(buffer, np.ndarray)}
        iobinding._deliver(self._run(list(iobinding._buffers), iobinding._feeds, run_options, into))

    def _run(
        self,
        names: Iterable[str] | None,
        given: Mapping[str, Any],
        options: RunOptions | None,
        into: Mapping[str, Array] | None,
    ) -> list[Any]:
        if options is not None and options.terminate:
            raise errors.Fail("the run was not started, since its options say to terminate")
        feeds = {
            name: x._contents if type(x) is OrtValue else x for name, x in given.items() if x is not None
        }
        wanted = names if names is None or isinstance(names, str) else list(names)
        try:
            has_ranked_scalar = any(np.ndim(feeds.get(name, 0)) for name in self._scalars)
            model = self._with_open_scalars if has_ranked_scalar else self._compiled
            results = model.run(feeds, wanted or None, into)
        except Error as error:
            if isinstance(error, InputError) and self._is_as_declared(feeds, wanted or ()):
                raise errors.NodeFailure(*error.args) from None
            raise errors.translated(error) from None
        return [results[name] for name in wanted] if wanted else list(results.values())

    def _is_as_declared(self, feeds: Mapping[str, Any], wanted: Iterable[str]) -> bool:
        """Whether ONNX Runtime would have begun this run."""
        try:
            for spec in fed_inputs(self._signature, feeds):
                array = to_array(spec, to_host(feeds.get(spec.name)))
                if spec.name not in self._scalars:
                    check_shape(spec, array.shape)
        except InputError:
            return False
        outputs = [spec.name for spec in self._signature.outputs]
        return all(name in outputs for name in wanted)

    @cached_property
    def _with_open_scalars(self) -> Model:
        """ONNX Runtime checks no shape for an input that is declared a scalar, and clients count on it."""
        source = _parse(self._files)
        for info in source.proto.graph.input:
            if info.name in self._scalars and info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")
        return Model(source.serialized(), self._compile_options)

    # ------------------------------------------------------------ descriptions

    def get_inputs(self) -> list[NodeArg]:
        return self._describe(self._signature.inputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._describe(self._signature.defaulted)

    def get_outputs(self) -> list[NodeArg]:
        symbols = {size for spec in self._signature.inputs for size in spec.shape or ()}
        return self._describe(
            [merged(*pair, symbols) for pair in zip(self._signature.outputs, self._inferred)]
        )

    def get_modelmeta(self) -> ModelMetadata:
        return self._details[0]

    def _describe(self, specs: Sequence[TensorSpec]) -> list[NodeArg]:
        return [NodeArg.of(spec, self._details[1] if "map" in spec.containers else {}) for spec in specs]

    @cached_property
    def _details(self) -> tuple[ModelMetadata, dict[str, str]]:
        """They are read on demand, since a model that comes from the cache is never parsed."""
        proto = _parse(self._files).proto
        return ModelMetadata.of(proto), key_types(proto.graph)

    # ------------------------------------------------------------ settings

    disable_fallback = enable_fallback = set_ep_dynamic_options = ignore

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        if (provider := choose_provider(providers, provider_options)) != self._provider:
            self._compile(provider)

    def end_profiling(self) -> str:
        """The name of the profile's file, which is empty if there is none."""
        if self._sess_options.enable_profiling:
            warnings.warn("no profile was written; `graphkiln perf` makes one", stacklevel=2)
        return ""


def _open(model: object, options: SessionOptions) -> ModelFiles:
    try:
        files = ModelFiles.open(model)
    except ModelError as error:
        is_missing = isinstance(model, str | os.PathLike) and not os.path.exists(model)
        raise (errors.NoSuchFile if is_missing else errors.InvalidProtobuf)(*error.args) from None
    if files.data.model_path is None and DATA_FOLDER in options._entries:
        return ModelFiles(files.model, ExternalData(Path(options._entries[DATA_FOLDER], "model").absolute()))
    return files


def _parse(files: ModelFiles) -> Source:
    from graphkiln.frontends.onnx import Source

    try:
        return Source.parse(files)
    except ModelError as error:
        raise errors.InvalidProtobuf(*error.args) from None


def _with_fixed_sizes(files: ModelFiles, options: SessionOptions) -> ModelFiles:
    by_name, by_denotation = options._sizes_by_name, options._sizes_by_denotation
    if not by_name and not by_denotation:
        return files
    source = _parse(files)
    for info in (*source.proto.graph.input, *source.proto.graph.output):
        for dim in info.type.tensor_type.shape.dim:
            size = by_name.get(dim.dim_param, by_denotation.get(dim.denotation.lower()))
            if size is not None and not dim.HasField("dim_value"):
                dim.dim_value = size
    return source.serialized()


def _save(files: ModelFiles, path: Path, options: SessionOptions) -> None:
    """Clients load this file in place of the original, so the original will do."""
    if path.suffix == ".ort":
        raise errors.NotImplemented(f"'{path}' must be an ONNX file")
    home, data_name = files.data.model_path, options._entries.get(SAVED_DATA)
    keeps_data = home and path.absolute().parent == home.parent and not options._initializers
    if data_name or (files.data.opened and not keeps_data):
        save_with_data(_parse(files), path, data_name or None)
    else:
        with replacing(path) as file:
            file.writelines(files.model.pieces())
