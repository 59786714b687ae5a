"""TensorFlow's frozen graphs, which tf2onnx converts."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from graphkiln.compat.calls import any_arguments
from graphkiln.compat.migraphx.errors import InputError, ModelError, as_runtime_errors
from graphkiln.compat.migraphx.loading import parse_onnx
from graphkiln.compat.migraphx.programs import program
from graphkiln.errors import needs_extra
from graphkiln.quantizer.editing import rename_reads
from graphkiln.runtime.program import Program
from graphkiln.storage.files import ModelFiles, open_file

OPSET = 18
TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


@any_arguments(InputError)
@as_runtime_errors()
def parse_tf(
    filename: str | os.PathLike[str],
    is_nhwc: bool = True,
    batch_size: int = 1,
    map_input_dims: Mapping[str, Sequence[int]] = {},
    output_names: Sequence[str] = (),
) -> program:
    """With `is_nhwc`, parameters and results of four axes have their channels second, and not last."""
    contents = open_file(Path(filename), f"'{filename}'").contents
    with needs_extra("tensorflow", "reading a TensorFlow graph"):
        import tensorflow
        import tf2onnx
    try:
        graph = tensorflow.compat.v1.GraphDef.FromString(bytes(contents))
    except DecodeError:
        raise ModelError(f"'{filename}' is not a frozen TensorFlow graph") from None
    inputs = [node for node in graph.node if node.op == "Placeholder"]
    if unknown := sorted(map_input_dims.keys() - {node.name for node in inputs}):
        raise InputError(f"the graph has no placeholders {unknown}")
    for node in inputs:
        _fix_shape(node, is_nhwc, batch_size, map_input_dims.get(node.name))
    outputs = [name if ":" in name else f"{name}:0" for name in output_names or _unread(graph)]
    if not outputs:
        raise ModelError(f"'{filename}' has no outputs, or is not a frozen TensorFlow graph")
    names = {f"{node.name}:0": node.name for node in inputs}
    try:
        proto, _ = tf2onnx.convert.from_graph_def(
            graph, input_names=list(names), output_names=outputs, opset=OPSET, tensors_to_rename=names
        )
    except Exception as error:  # Neither package keeps to a type of its own.
        raise ModelError(f"tf2onnx cannot convert '{filename}': {error}") from None
    if is_nhwc:
        _put_channels_second(proto)
    return parse_onnx(proto.SerializeToString())


def _fix_shape(placeholder: Any, is_nhwc: bool, batch_size: int, given: Sequence[int] | None) -> None:
    declared = placeholder.attr["shape"].shape
    if given is None and declared.unknown_rank:
        raise InputError(f"the placeholder {placeholder.name!r} has no shape. Give one in map_input_dims")
    sizes = [dim.size if dim.size > 0 else batch_size for dim in declared.dim] if given is None else given
    if is_nhwc and len(sizes) == 4 and given is not None:
        sizes = [given[axis] for axis in TO_NHWC]
    if not all(hasattr(size, "__index__") and size >= 0 for size in sizes):
        raise InputError(f"the placeholder {placeholder.name!r} cannot have the shape {list(sizes)}")
    declared.Clear()
    declared.SetInParent()
    for size in sizes:
        declared.dim.add(size=size)


def _unread(graph: Any) -> list[str]:
    read = {name.lstrip("^").partition(":")[0] for node in graph.node for name in node.input}
    return sorted({node.name for node in graph.node if node.op not in ("Assert", "Const", "NoOp")} - read)


def _put_channels_second(proto: onnx.ModelProto) -> None:
    graph, results = proto.graph, Program(ModelFiles.open(proto)).outputs
    for info in graph.input:
        if len(dims := info.type.tensor_type.shape.dim) == 4:
            rename_reads(graph, {info.name: (inner := f"{info.name}:nhwc")})
            graph.node.insert(0, helper.make_node("Transpose", [info.name], [inner], perm=TO_NHWC))
            for dim, size in zip(dims, [dims[axis].dim_value for axis in TO_NCHW]):
                dim.dim_value = size
    for number, (info, spec) in enumerate(zip(graph.output, results)):
        if len(spec.shape or ()) == 4:
            outer = f"{info.name}:nchw{number}"
            graph.node.append(helper.make_node("Transpose", [info.name], [outer], perm=TO_NCHW))
            info.CopyFrom(onnx.ValueInfoProto(name=outer))
