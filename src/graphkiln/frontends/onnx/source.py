"""An ONNX model as it was given to us, and the tensors inside and beside it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from graphkiln.errors import InputError, ModelError, UnsupportedError, needs_memory
from graphkiln.frontends.onnx.flatbuffer import Damaged
from graphkiln.frontends.onnx.ort_format import is_ort_format, parse_ort_format
from graphkiln.frontends.onnx.parsing import OWN_FILE, parse_without_weights
from graphkiln.ir.immutable import unique
from graphkiln.ir.types import Array, DType, shape_problem, show
from graphkiln.storage.files import Blob, ExternalData, ModelFiles
from graphkiln.system.memory import require_memory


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


@unique
class Source:
    proto: onnx.ModelProto
    data: ExternalData
    own_file: Blob | None = None
    """If the proto has left its weights there. It is then good only for reading."""

    @classmethod
    @needs_memory("reading the model")
    def parse(cls, files: ModelFiles, with_weights: bool = True) -> Source:
        files.check_unchanged()
        parse: Callable[..., onnx.ModelProto] = (
            onnx.ModelProto.FromString if with_weights else parse_without_weights
        )
        contents = memoryview(files.model.contents)
        try:
            proto = parse_ort_format(contents, with_weights) if is_ort_format(contents) else parse(contents)
        except Damaged as error:
            raise ModelError(
                f"{files.description} is a damaged .ort file, or is cut short: {error}"
            ) from None
        except DecodeError as error:
            if "depth" in str(error).lower():
                raise ModelError(f"{files.description} nests its graphs deeper than protobuf reads") from None
            raise ModelError(f"{files.description} is not an ONNX model, or is cut short") from None
        files.release()
        if not proto.HasField("graph"):
            raise ModelError(f"{files.description} holds no ONNX graph")
        return cls(proto, files.data, None if with_weights else files.model)

    @needs_memory("copying the model")
    def serialized(self) -> ModelFiles:
        """The model with whatever has been done to the proto."""
        return ModelFiles(Blob(self.proto.SerializeToString()), self.data)

    def referring_to(self, location: str) -> Source:
        """Make the weights that were left in its own file external data, at that file's location."""
        for tensor in self.proto.graph.initializer:
            for entry in tensor.external_data:
                if (entry.key, entry.value) == ("location", OWN_FILE):
                    entry.value = location
        return Source(self.proto, self.data)

    def data_locations(self) -> list[str]:
        return sorted({_location(tensor) for tensor in _external_tensors(self.proto)})

    def open_data(self) -> None:
        """Open every file that the model refers to."""
        for tensor in _external_tensors(self.proto):
            self._data_file(tensor)

    def embed_data(self) -> None:
        """Copy all external data into the proto."""
        for tensor in _external_tensors(self.proto):
            tensor.raw_data = self._map(tensor).tobytes()
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")

    def array(self, tensor: onnx.TensorProto) -> Array:
        """The contents of a tensor. External data is mapped, not read."""
        dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
        _check_shape(tensor.name, shape)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            contents = self._map(tensor)
            if _location(tensor) == OWN_FILE:  # A model goes on working if its own file is overwritten.
                contents = contents.copy()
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
        _check_shape(sparse.values.name, sparse.dims)
        try:
            require_memory(math.prod(sparse.dims) * values.itemsize)
            dense = np.full(tuple(sparse.dims), "" if values.dtype.kind == "O" else 0, values.dtype)
            coordinates = np.unravel_index(indices, dense.shape) if indices.ndim == 1 else tuple(indices.T)
            flat = np.ravel_multi_index(coordinates, dense.shape)
            dense.reshape(-1)[flat] = values.reshape(flat.shape)
        except (InputError, MemoryError) as error:
            raise ModelError(f"the sparse tensor {sparse.values.name!r} is too large: {error}") from None
        except (ValueError, TypeError) as error:
            raise ModelError(f"the sparse tensor {sparse.values.name!r} is damaged: {error}") from None
        return dense

    def _map(self, tensor: onnx.TensorProto) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        contents = self._data_file(tensor).contents
        try:
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", len(contents) - offset))
            if "length" not in entries and not _is_packed(dtype := dtype_of(tensor.data_type)):
                length = min(length, math.prod(tensor.dims) * dtype.itemsize)
            if length < 0:
                raise ValueError("it starts after it ends")
            return np.frombuffer(contents, np.uint8, length, offset)
        except (ValueError, OverflowError) as error:
            where = f"{tensor.name!r} from {_location(tensor)!r}"
            raise ModelError(f"cannot read the data of {where}: {error}") from None

    def _data_file(self, tensor: onnx.TensorProto) -> Blob:
        if self.own_file is not None and _location(tensor) == OWN_FILE:
            return self.own_file
        try:
            return self.data[_location(tensor)]
        except ModelError as error:
            raise ModelError(f"the tensor {tensor.name!r}: {error}") from None


def _check_shape(name: str, shape: Sequence[int]) -> None:
    if min(shape, default=0) < 0:
        raise ModelError(f"the tensor {name!r} has the negative shape {show(shape)}")
    if problem := shape_problem(shape):
        raise ModelError(f"the tensor {name!r}: {problem}")


def _is_packed(dtype: DType) -> bool:
    """Whether files hold several elements of this type in a byte, or parts of them."""
    return dtype.name.removeprefix("u").startswith(("int4", "int2", "float4_", "float6_"))


def _location(tensor: onnx.TensorProto) -> str:
    return str({entry.key: entry.value for entry in tensor.external_data}.get("location", ""))


def _external_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """All within a message, those of attributes and sub-graphs included."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None and field.name not in ("value_info", "metadata_props"):
            for inner in [value] if isinstance(value, Message) else value:
                yield from _external_tensors(inner)
