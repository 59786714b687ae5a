"""Takes a float model through a scheme of quantisation."""

from collections.abc import Iterable, Mapping
from typing import Literal, TypeAlias

import onnx

from graphkiln.errors import InputError, UnsupportedError, needs_memory
from graphkiln.frontends.onnx import Source
from graphkiln.frontends.onnx.support import node_name
from graphkiln.quantizer import uncalibrated
from graphkiln.quantizer.calibration import Feeds, Samples
from graphkiln.quantizer.editing import Draft, DraftGraph, all_graphs, subgraphs
from graphkiln.quantizer.layers import as_layer
from graphkiln.quantizer.static import StaticInt8
from graphkiln.quantizer.upgrade import upgraded
from graphkiln.runtime.program import OnnxSource, Program, open_source

Scheme: TypeAlias = Literal["int8", "int8-dynamic", "int4"]

LEAST_OPSETS = {"int8": 13, "int8-dynamic": 11, "int4": 7}
OTHER_FLOATS = onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE


def quantize(
    source: OnnxSource | Program,
    scheme: Scheme,
    calibration: Iterable[Feeds] | None = None,
    *,
    exclude: Iterable[str] = (),
) -> onnx.ModelProto:
    """A quantised copy of a float32 model, which holds all its own data.

    "int8" needs `calibration`: typical feeds. `exclude` names nodes to leave in float.
    """
    if scheme != "int8":
        calibration = ()
    if isinstance(calibration, str | Mapping) or not isinstance(calibration, Iterable):
        raise InputError("int8 needs calibration data: a list, or another iterable, of dicts of feeds")
    samples = ((f"calibration sample {number}", feeds) for number, feeds in enumerate(calibration, 1))
    with needs_memory("quantising the model"):
        return Quantizer(open_source(source), scheme, samples, exclude).model()


class Quantizer:
    def __init__(self, source: Source, scheme: Scheme, samples: Samples, exclude: Iterable[str]) -> None:
        if scheme not in list(LEAST_OPSETS):
            raise UnsupportedError(
                f"the scheme {scheme!r:.40} is not known; choose from {list(LEAST_OPSETS)}"
            )
        Program(source.serialized())  # All that follows takes the model to be valid.
        self._source = upgraded(source, LEAST_OPSETS[scheme])
        graphs = list(all_graphs(self._source.proto.graph))
        _expect_float32(graphs)
        self._exclude = _known_nodes(graphs, exclude)
        self._uncalibrated = uncalibrated.int4 if scheme == "int4" else uncalibrated.dynamic_int8
        self._static = StaticInt8(self._main_scope(), self._exclude, samples) if scheme == "int8" else None

    def model(self) -> onnx.ModelProto:
        scope = self._main_scope()
        self._rewrite(scope)
        scope.draft.drop_unused()
        scope.draft.source.embed_data()
        # A message gives back the memory of what was deleted from it only when all of it goes.
        return Draft(scope.draft.source).source.proto

    def twinned(self) -> tuple[Source, list[tuple[onnx.NodeProto, str]]]:
        """The float model with a quantised twin beside each layer of its main graph, and their outputs."""
        scope, twins = self._main_scope(), []
        for node in scope.old_nodes:
            scope.keep(node)
            if twin := self._add_quantized(scope, node, as_twin=True):
                twins.append((node, twin))
        scope.commit()
        return scope.draft.source, twins

    def _main_scope(self) -> DraftGraph:
        draft = Draft(self._source)
        return DraftGraph(draft, draft.graph)

    def _rewrite(self, scope: DraftGraph) -> None:
        for node in scope.old_nodes:
            for graph in subgraphs(node) if node_name(node) not in self._exclude else ():
                self._rewrite(DraftGraph(scope.draft, graph, scope))
            if self._add_quantized(scope, node):
                scope.stand_in_for(node)
            else:
                scope.keep(node)
        scope.commit()

    def _add_quantized(self, scope: DraftGraph, node: onnx.NodeProto, as_twin: bool = False) -> str | None:
        """Add the quantised form of a node, if it has one, and return its output.

        Calibration cannot see into a sub-graph, so the layers there take a form that needs none.
        """
        layer = None if node_name(node) in self._exclude else as_layer(scope, node)
        if self._static is None or scope.outer or not self._static.covers(node):
            return self._uncalibrated(scope, layer) if layer else None
        if layer:
            return self._static.layer(scope, layer, among_floats=as_twin)
        return None if as_twin else self._static.link(scope, node)


def _expect_float32(graphs: Iterable[onnx.GraphProto]) -> None:
    types = {tensor.data_type for graph in graphs for tensor in graph.initializer if len(tensor.dims) > 1}
    if onnx.TensorProto.FLOAT not in types and not types.isdisjoint(OTHER_FLOATS):
        raise UnsupportedError("the model's weights are not float32, and only those can be quantised")


def _known_nodes(graphs: Iterable[onnx.GraphProto], names: Iterable[str]) -> set[str]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise InputError("'exclude' must be a list of the names of nodes")
    known, names = [node_name(node) for graph in graphs for node in graph.node], list(names)
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"the model has no node {unknown[0]!r} to exclude")
    return set(names)
