"""The language model, compiled so that its key-value cache grows in place."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.generate.folder import CONFIG, Config
from graphkiln.importer import Source
from graphkiln.ir.types import INT64, Array
from graphkiln.runtime.model import Model
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import open_source

CHUNK = 256
"""A prompt is read this many tokens at a time, which bounds the memory for activations."""
LEAST_CAPACITY = 256

_LAST_LOGITS = "graphkiln/last_logits"
_PAST_KEY, _PAST_VALUE, _TOTAL_LENGTH = 3, 4, 6
"""Inputs of GroupQueryAttention."""


@dataclass
class Cache:
    """The keys and values of one sequence, by input name. Each is [1, heads, capacity, size]."""

    tensors: dict[str, Array]
    length: int = 0

    def reserve(self, length: int, limit: int) -> None:
        """Make room. The capacity doubles, so that all the copies of a sequence cost less than two."""
        if length <= next(iter(self.tensors.values())).shape[2]:
            return
        capacity = min(max(1 << (length - 1).bit_length(), LEAST_CAPACITY), limit)
        for name, old in self.tensors.items():
            self.tensors[name] = new = np.zeros((*old.shape[:2], capacity, old.shape[3]), old.dtype)
            new[:, :, : self.length] = old[:, :, : self.length]


class Decoder:
    def __init__(self, config: Config, options: Options) -> None:
        source = open_source(config.model_path)
        graph = source.proto.graph
        self._config = config
        self._pasts = _find_cache(graph, config)
        _fix_shapes(graph, config)
        _keep_last_logits(graph, config.logits, list(self._pasts))
        self._in_place = _share_buffers(graph, list(self._pasts.values()))
        donations = self._pasts if self._in_place else {}
        self.model = Model(Source(source.proto, source.path), replace(options, donations=donations))
        self._inputs = {spec.name: spec for spec in self.model.inputs}

    def empty_cache(self) -> Cache:
        specs = [self._inputs[name] for name in self._pasts.values()]
        shapes = [[size if isinstance(size, int) else 0 for size in spec.shape or ()] for spec in specs]
        return Cache({spec.name: np.empty(shape, spec.dtype) for spec, shape in zip(specs, shapes)})

    def extend(self, cache: Cache, tokens: Sequence[int]) -> Array:
        """Add one or more tokens to the cache, and return the logits of the token after them."""
        if self._in_place:
            cache.reserve(cache.length + len(tokens), self._config.context_length)
        for start in range(0, len(tokens), CHUNK):
            logits = self._run(cache, tokens[start : start + CHUNK])
        return logits

    def _run(self, cache: Cache, tokens: Sequence[int]) -> Array:
        config, length = self._config, cache.length + len(tokens)
        feeds = cache.tensors | {config.input_ids: np.array([tokens], INT64)}
        if config.attention_mask in self._inputs:
            feeds[config.attention_mask] = np.ones((1, length), INT64)
        if config.position_ids in self._inputs:
            feeds[config.position_ids] = np.arange(cache.length, length, dtype=INT64)[None]
        logits, *presents = self.model.run(feeds).values()
        cache.tensors, cache.length = dict(zip(cache.tensors, presents)), length
        return logits.reshape(-1)


# ---------------------------------------------------------------- edits to the graph


def _find_cache(graph: onnx.GraphProto, config: Config) -> dict[str, str]:
    """For each output of the cache, the input that it becomes in the next run."""
    inputs = [info.name for info in graph.input]
    pasts = {present: name for name in inputs if (present := config.present_of(name))}
    declared = {*inputs, *(info.name for info in graph.output)}
    for name in config.input_ids, config.logits, *pasts:
        if name not in declared:
            raise ModelError(f"{CONFIG} names {name!r}, which '{config.model_path}' does not have")
    known = {config.input_ids, config.attention_mask, config.position_ids, *pasts.values()}
    known |= {tensor.name for tensor in graph.initializer}
    if unknown := [name for name in inputs if name not in known]:
        raise UnsupportedError(
            f"'{config.model_path}' has the input {unknown[0]!r}, but a generator feeds only token ids, "
            "a mask, positions, and past keys and values"
        )
    if not pasts:
        raise UnsupportedError(f"'{config.model_path}' has no inputs for past keys and values")
    return pasts


def _fix_shapes(graph: onnx.GraphProto, config: Config) -> None:
    """Leave open only the number of new tokens, the length of the sequence, and the capacity of the cache."""
    lengths = {config.input_ids: "tokens", config.position_ids: "tokens", config.attention_mask: "length"}
    for info in graph.input:
        tensor = info.type.tensor_type
        declared = [dim.dim_value for dim in tensor.shape.dim]
        shape: list[int | str]
        if info.name in lengths:
            shape = [1, lengths[info.name]]
        elif config.present_of(info.name):
            if len(declared) != 4 or declared[1] < 1:
                raise UnsupportedError(
                    f"{info.name!r} must be [batch, a fixed number of heads, tokens, size]"
                )
            shape = [1, declared[1], "capacity", declared[3] if declared[3] > 0 else config.head_size]
        else:
            continue
        info.type.CopyFrom(helper.make_tensor_type_proto(tensor.elem_type, shape))


def _keep_last_logits(graph: onnx.GraphProto, logits: str, presents: Sequence[str]) -> None:
    """A pass moves this choice of a row before the last product, so the other rows are never computed."""
    graph.initializer.append(helper.make_tensor("graphkiln/last", onnx.TensorProto.INT64, [], [-1]))
    graph.node.append(helper.make_node("Gather", [logits, "graphkiln/last"], [_LAST_LOGITS], axis=1))
    del graph.output[:]
    graph.output.extend(map(helper.make_empty_tensor_value_info, [_LAST_LOGITS, *presents]))


def _share_buffers(graph: onnx.GraphProto, pasts: Sequence[str]) -> bool:
    """Make each present as long as its past, if the model can leave the end of a cache unused.

    GroupQueryAttention can. Its present is as long as its past or as its `total_sequence_length`,
    whichever is more, so the compiler knows the two to be one size once both are the capacity.
    """
    layers = [
        node for node in graph.node if node.op_type == "GroupQueryAttention" and node.input[_TOTAL_LENGTH:]
    ]
    if {node.input[position] for node in layers for position in (_PAST_KEY, _PAST_VALUE)} != set(pasts):
        return False
    graph.initializer.append(helper.make_tensor("graphkiln/axis", onnx.TensorProto.INT64, [], [2]))
    graph.node.append(helper.make_node("Shape", pasts[:1], ["graphkiln/shape"]))
    graph.node.append(
        helper.make_node("Gather", ["graphkiln/shape", "graphkiln/axis"], ["graphkiln/capacity"])
    )
    for node in layers:
        node.input[_TOTAL_LENGTH] = "graphkiln/capacity"
        for attribute in node.attribute:
            if attribute.name == "sliding_window_cache":
                attribute.i = 0  # Evicting tokens moves the others. The window still hides the old ones.
    return True
