"""`OrtValue` and `IOBinding`. On the CPU they are only other ways to pass NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkiln.compat.onnxruntime import errors
from graphkiln.compat.onnxruntime.descriptions import tensor_type
from graphkiln.compat.onnxruntime.options import ignore
from graphkiln.compat.pointers import bytes_at
from graphkiln.ir.types import Array, DType, show


def _check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise errors.NotImplemented(f"graphkiln keeps values on the device 'cpu', not on {device_type!r}")


def _dtype(element_type: Any) -> DType:
    """From a NumPy type, or from ONNX's number for one."""
    if not isinstance(element_type, int):
        return np.dtype(element_type)  # type: ignore[no-any-return]
    from graphkiln.frontends.onnx.source import dtype_of

    return dtype_of(element_type)


def _array_at(address: int, element_type: Any, shape: Sequence[int] | None) -> Array:
    if element_type is None or shape is None or (dtype := _dtype(element_type)).hasobject:
        raise errors.InvalidArgument("a buffer that is bound by its address needs a numeric type and a shape")
    return bytes_at(address, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


class OrtValue:
    """Holds what `Model.run` takes and gives: an array, a list or None. It shares the array's memory."""

    def __init__(self, contents: Any) -> None:
        self._contents = contents

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        _check_device(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        """Takes the bits of the array as that type."""
        return cls.ortvalue_from_numpy(data.view(_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Array:
        if not isinstance(self._contents, np.ndarray):
            raise errors.InvalidArgument("this OrtValue is not a tensor")
        return self._contents

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> object:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> object:
        return self.numpy().__dlpack_device__()

    def update_inplace(self, data: Array | OrtValue) -> None:
        old, new = self.numpy(), np.asarray(data)
        if (new.dtype, new.size) != (old.dtype, old.size):
            raise errors.InvalidArgument(
                f"{new.dtype}{show(new.shape)} cannot replace the contents of {old.dtype}{show(old.shape)}"
            )
        old[...] = new.reshape(old.shape)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return tensor_type(self.numpy().dtype)

    def element_type(self) -> int:
        import onnx

        return onnx.helper.np_dtype_to_tensor_dtype(self.numpy().dtype)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._contents is not None

    def is_tensor(self) -> bool:
        return isinstance(self._contents, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._contents, list)

    def is_sparse_tensor(self) -> bool:
        return False


class IOBinding:
    def __init__(self, session: object) -> None:
        self._feeds: dict[str, Any] = {}
        self._buffers: dict[str, Array | None] = {}
        """For each output that is wanted, the caller's array or None."""
        self._results: list[Any] = []

    synchronize_inputs = synchronize_outputs = ignore

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._feeds[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._feeds[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _check_device(device_type)
        self._feeds[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._buffers[name] = ortvalue.numpy()

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(device_type)
        self._buffers[name] = None if buffer_ptr is None else _array_at(buffer_ptr, element_type, shape)

    def get_outputs(self) -> list[OrtValue]:
        return [OrtValue(result) for result in self._results]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [None if result is None else result.copy() for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._feeds = {}

    def clear_binding_outputs(self) -> None:
        self._buffers, self._results = {}, []
