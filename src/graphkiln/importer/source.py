"""An ONNX model as it was given to us, and the tensors inside and beside it."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.ir.types import Array, DType, show


def dtype_of(element_type: int) -> DType:
    if element_type == onnx.TensorProto.UNDEFINED:
        raise ModelError("an element type is missing")
    try:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    except KeyError:
        raise UnsupportedError(f"the element type {element_type} is not known") from None
    if dtype.kind == "c":
        raise UnsupportedError("complex numbers are not supported")
    return dtype


@dataclass(frozen=True, eq=False)
class Source:
    proto: onnx.ModelProto
    path: Path | None = None
    """The file, beside which external data is looked for."""

    @classmethod
    def open(cls, model: str | os.PathLike[str] | bytes | onnx.ModelProto) -> Source:
        if isinstance(model, onnx.ModelProto):
            model = model.SerializeToString()  # A copy, since the caller may go on to change theirs.
        if isinstance(model, bytes | bytearray | memoryview):
            return cls(_parse(bytes(model), "the model"))
        if not isinstance(model, str | os.PathLike):
            raise ModelError(f"a model must be a path, bytes or a ModelProto, not {type(model).__name__}")
        path = Path(model).absolute()
        try:
            contents = path.read_bytes()
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read '{model}': {_reason(error)}") from None
        return cls(_parse(contents, f"'{model}'"), path)

    def array(self, tensor: onnx.TensorProto) -> Array:
        """The contents of a tensor. External data is mapped, not read."""
        dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise ModelError(f"the tensor {tensor.name!r} has the negative shape {show(shape)}")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            contents = self._map(tensor)
            if (
                dtype.kind != "O"
                and contents.size == math.prod(shape) * dtype.itemsize
                and not _is_packed(dtype)
            ):
                return np.require(contents.view(dtype).reshape(shape), requirements="A")
            tensor = onnx.TensorProto(name=tensor.name, dims=shape, data_type=tensor.data_type)
            tensor.raw_data = contents.tobytes()
        try:
            return onnx.numpy_helper.to_array(tensor).astype(dtype, copy=False)
        except ValueError as error:
            problem = f"does not hold the {dtype.name}{show(shape)} that it declares"
            raise ModelError(f"the tensor {tensor.name!r} {problem}: {error}") from None

    def dense_array(self, sparse: onnx.SparseTensorProto) -> Array:
        values, indices = self.array(sparse.values), self.array(sparse.indices)
        try:
            dense = np.full(tuple(sparse.dims), "" if values.dtype.kind == "O" else 0, values.dtype)
            coordinates = np.unravel_index(indices, dense.shape) if indices.ndim == 1 else tuple(indices.T)
            flat = np.ravel_multi_index(coordinates, dense.shape)
            dense.reshape(-1)[flat] = values.reshape(flat.shape)
        except (ValueError, TypeError) as error:
            raise ModelError(f"the sparse tensor {sparse.values.name!r} is damaged: {error}") from None
        return dense

    def _map(self, tensor: onnx.TensorProto) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file = self._locate(entries.get("location", ""))
        try:
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", file.stat().st_size - offset))
            if "length" not in entries and not _is_packed(dtype := dtype_of(tensor.data_type)):
                length = min(length, math.prod(tensor.dims) * dtype.itemsize)
            if length == 0:
                return np.empty(0, np.uint8)
            return np.asarray(np.memmap(file, np.uint8, "r", offset, length))
        except (OSError, ValueError, OverflowError) as error:
            raise ModelError(
                f"cannot read the data of {tensor.name!r} from '{file}': {_reason(error)}"
            ) from None

    def _locate(self, location: str) -> Path:
        if self.path is None:
            raise ModelError(f"the model keeps data in {location!r}, so it must be given by its path")
        if "\0" in location or Path(location).is_absolute() or ".." in Path(location).parts:
            raise ModelError(f"the external data {location!r} is not inside the model's folder")
        file = self.path.parent / location
        # In a Hugging Face cache both files are links into one folder of blobs.
        homes = os.path.realpath(self.path.parent), Path(os.path.realpath(self.path)).parent
        if not any(Path(os.path.realpath(file)).is_relative_to(home) for home in homes):
            raise ModelError(f"the external data {location!r} is a link that leads out of the model's folder")
        return file


def _reason(error: Exception) -> object:
    return error.strerror if isinstance(error, OSError) else error


def _is_packed(dtype: DType) -> bool:
    """Whether files hold several elements of this type in a byte, or parts of them."""
    return dtype.name.removeprefix("u").startswith(("int4", "int2", "float4_", "float6_"))


def _parse(contents: bytes, name: str) -> onnx.ModelProto:
    try:
        proto = onnx.ModelProto.FromString(contents)
    except DecodeError:
        raise ModelError(f"{name} is not an ONNX model, or is cut short") from None
    if not proto.HasField("graph"):
        raise ModelError(f"{name} holds no ONNX graph")
    return proto
