"""Weights that are given beside a model, and those of the copy that a session saves."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphkiln.compat.onnxruntime import errors
from graphkiln.ir.types import show
from graphkiln.storage.files import Blob, ModelFiles, replacing

if TYPE_CHECKING:
    from graphkiln.frontends.onnx import Source

MOST_IN_ONE_FILE = 2**31 - 2**20
"""Protobuf's limit, less some room."""


def with_initializers(source: Source, values: Mapping[str, Any]) -> ModelFiles:
    """The values become external data that is in memory, so together they may pass protobuf's limit."""
    from onnx import numpy_helper

    tensors = {tensor.name: tensor for tensor in source.proto.graph.initializer}
    for name, value in values.items():
        tensor, given = tensors.get(name), numpy_helper.from_array(np.asarray(value))
        if tensor is None or tensor.data_location != tensor.EXTERNAL or not given.HasField("raw_data"):
            raise errors.Fail(f"the model has no initializer {name!r} of numbers whose data is external")
        if (given.data_type, given.dims) != (tensor.data_type, tensor.dims):
            raise errors.Fail(f"the value for {name!r} must have its type, and the shape {show(tensor.dims)}")
        del tensor.external_data[:]
        location = tensor.external_data.add(key="location", value=f"the value of {name}").value
        source.data.opened[location] = Blob(given.raw_data)
    return source.serialized()


def save_with_data(source: Source, path: Path, data_name: str | None) -> None:
    """The data goes into the model itself, unless it is too large or a file is named for it."""
    import onnx

    size = source.serialized().size
    source.embed_data()
    if data_name is not None or size > MOST_IN_ONE_FILE:
        data_name = data_name or f"{path.name}.data"
        with replacing(path.parent / data_name) as file:
            for tensor in source.proto.graph.initializer:
                if len(data := tensor.raw_data) >= 1024:
                    onnx.external_data_helper.set_external_data(tensor, data_name, file.tell(), len(data))
                    tensor.ClearField("raw_data")
                    file.write(data)
    with replacing(path) as file:
        file.write(source.proto.SerializeToString())
