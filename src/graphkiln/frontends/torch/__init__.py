"""From a program that `torch.export` has traced to an ONNX model in memory, by PyTorch's own translation."""

import json
import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx_ir
import torch
from torch.export import ExportedProgram

from graphkiln.errors import UnsupportedError
from graphkiln.frontends.onnx import check_supported, requirements
from graphkiln.frontends.torch.blame import blame, refuse_complex, refuse_mutation, user_line
from graphkiln.frontends.torch.exporter import export
from graphkiln.frontends.torch.guards import conditions_on_sizes
from graphkiln.storage.files import Blob, ExternalData, ModelFiles


def translate(program: ExportedProgram) -> ModelFiles:
    """The weights are copied, so the model does not change if they do."""
    refuse_mutation(program)
    refuse_complex(program)
    try:
        with quietly():
            translated = export(program)
    except UnsupportedError:
        raise
    except Exception as error:
        raise _refusal(program, error) from error

    blobs = {}
    for number, (name, value) in enumerate(translated.model.graph.initializers.items()):
        tensor, location = value.const_value, f"weights{number}"
        assert tensor is not None
        blobs[location] = blob = Blob(tensor.tobytes())
        value.const_value = onnx_ir.ExternalTensor(
            location, 0, blob.size, tensor.dtype, shape=tensor.shape, name=name
        )
    proto: onnx.ModelProto = onnx_ir.to_proto(translated.model)
    _check_operators(proto)
    for node in proto.graph.node:
        del node.metadata_props[:]  # It holds paths and addresses, which would keep the cache from hitting.
    del proto.graph.metadata_props[:], proto.graph.value_info[:]
    conditions = conditions_on_sizes(translated.exported_program, {info.name for info in proto.graph.input})
    proto.metadata_props.add(key=requirements.KEY, value=json.dumps(conditions))
    return ModelFiles(Blob(proto.SerializeToString()), ExternalData(None, blobs), "the exported program")


@contextmanager
def quietly() -> Iterator[None]:
    """The exporters warn of their own internals, and of libraries that the model does not use."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _refusal(program: ExportedProgram, error: BaseException) -> UnsupportedError:
    """The node that the exporter failed at is in its frames. It may be a part of one of the program's."""
    failed = None
    while True:
        held = (frame.f_locals.get("node") for frame, _ in traceback.walk_tb(error.__traceback__))
        failed = next((node for node in held if isinstance(node, torch.fx.Node)), failed)
        if error.__cause__ is None:
            break
        error = error.__cause__
    reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
    if failed is None:
        return UnsupportedError(f"PyTorch cannot translate this program: {reason}")
    sources = {source.name for source in failed.meta.get("from_node", ())}
    node = next((node for node in program.graph.nodes if node.name in sources), failed)
    return UnsupportedError(f"{blame(node)} is not supported: {reason}")


def _check_operators(proto: onnx.ModelProto) -> None:
    try:
        check_supported(proto)
    except UnsupportedError as error:
        node = next((node for node in proto.graph.node if f"node {node.name!r}" in str(error)), None)
        notes = {entry.key: entry.value for entry in node.metadata_props} if node else {}
        raise UnsupportedError(f"{error}{user_line(notes.get('pkg.torch.onnx.stack_trace'))}") from None
