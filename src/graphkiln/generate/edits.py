"""Changes to a language model's graph that suit it to generating one sequence."""

from collections.abc import Sequence

import onnx
from onnx import helper

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.generate.folder import CONFIG, Config
from graphkiln.importer.order import in_order, names_read

LAST_POSITION = "graphkiln/last_position"
"""An input that `share_buffers` adds: int32[1], the position of the last new token."""

_LAST_LOGITS = "graphkiln/last_logits"
_PAST_KEY, _PAST_VALUE, _SEQLENS_K, _TOTAL_LENGTH = 3, 4, 5, 6
"""Inputs of GroupQueryAttention."""


def find_cache(graph: onnx.GraphProto, config: Config) -> dict[str, str]:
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


def fix_shapes(graph: onnx.GraphProto, config: Config) -> None:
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


def keep_last_logits(graph: onnx.GraphProto, logits: str, presents: Sequence[str]) -> None:
    """A pass moves this choice of a row before the last product, so the other rows are never computed."""
    graph.initializer.append(helper.make_tensor("graphkiln/last", onnx.TensorProto.INT64, [], [-1]))
    graph.node.append(helper.make_node("Gather", [logits, "graphkiln/last"], [_LAST_LOGITS], axis=1))
    del graph.output[:]
    graph.output.extend(map(helper.make_empty_tensor_value_info, [_LAST_LOGITS, *presents]))


def share_buffers(graph: onnx.GraphProto, pasts: Sequence[str]) -> bool:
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
    graph.input.append(helper.make_tensor_value_info(LAST_POSITION, onnx.TensorProto.INT32, [1]))
    for node in layers:
        node.input[_SEQLENS_K], node.input[_TOTAL_LENGTH] = LAST_POSITION, "graphkiln/capacity"
        for attribute in node.attribute:
            if attribute.name == "sliding_window_cache":
                attribute.i = 0  # Evicting tokens moves the others. The window still hides the old ones.
    return True


def drop_unused_mask(graph: onnx.GraphProto, mask: str) -> None:
    """Most models read their mask only for its length. Without it, no shape changes from token to token."""
    needed, kept = {info.name for info in graph.output}, []
    for node in reversed(in_order(graph.node)):
        if not needed.isdisjoint(node.output):
            needed |= names_read(node)
            kept.append(node)
    inputs = [info for info in graph.input if info.name in needed or info.name != mask]
    del graph.node[:], graph.input[:]
    graph.node.extend(reversed(kept))
    graph.input.extend(inputs)
