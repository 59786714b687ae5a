"""`OrtValue` and `IOBinding`. They are other ways to pass arrays, on the host or on a GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkiln.compat.onnxruntime import errors
from graphkiln.compat.onnxruntime.descriptions import tensor_type
from graphkiln.compat.onnxruntime.devices import OrtDevice, gpu_of
from graphkiln.compat.onnxruntime.native import SessionIOBinding
from graphkiln.compat.onnxruntime.options import ignore
from graphkiln.compat.pointers import bytes_at
from graphkiln.ir.types import Array, DType, show
from graphkiln.planner.native import NATIVE_TYPES
from graphkiln.targets.gpu.runtime.arrays import DeviceArray, borrow, to_device
from graphkiln.targets.gpu.runtime.device import open_device

Tensor = Array | DeviceArray
DLPACK_GPUS = 2, 10


def to_host(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, DeviceArray) else value


def _moved(value: Any, gpu: int | None) -> Any:
    """Only what kernels can read goes to a GPU."""
    if isinstance(value, DeviceArray) and value.__dlpack_device__()[1] == gpu:
        return value
    value = to_host(value)
    can_move = isinstance(value, np.ndarray) and value.dtype in NATIVE_TYPES
    return to_device(value, gpu) if gpu is not None and can_move else value


def _dtype(element_type: Any) -> DType:
    """From a NumPy type, or from ONNX's number for one."""
    if not isinstance(element_type, int):
        return np.dtype(element_type)  # type: ignore[no-any-return]
    from graphkiln.frontends.onnx.source import dtype_of

    return dtype_of(element_type)


def _array_at(address: int, gpu: int | None, element_type: Any, shape: Sequence[int] | None) -> Tensor:
    if element_type is None or shape is None or (dtype := _dtype(element_type)).hasobject:
        raise errors.InvalidArgument("a buffer that is bound by its address needs a numeric type and a shape")
    if gpu is not None:
        return DeviceArray(tuple(map(int, shape)), dtype, address, open_device(gpu), None)
    return bytes_at(address, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


class OrtValue:
    """Holds what `Model.run` takes and gives: an array, a list or None. It shares the array's memory."""

    def __init__(self, contents: Any) -> None:
        self._contents = contents

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str | OrtDevice = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        return cls(_moved(np.asarray(numpy_obj, order="C"), gpu_of(device_type, device_id)))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        """Takes the bits of the array as that type."""
        return cls.ortvalue_from_numpy(data.view(_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str | OrtDevice = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type, device_id)

    @classmethod
    def from_dlpack(cls, data: Any) -> OrtValue:
        kind, number = data.__dlpack_device__()
        if kind in DLPACK_GPUS:
            return cls(borrow("data", data, number))
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def _get_c_value(self) -> OrtValue:
        """ONNX Runtime wraps a native value with the same methods, for which clients ask."""
        return self

    _ortvalue = property(_get_c_value)

    @property
    def _tensor(self) -> Tensor:
        if not isinstance(self._contents, np.ndarray | DeviceArray):
            raise errors.InvalidArgument("this OrtValue is not a tensor")
        return self._contents

    def numpy(self) -> Array:
        """From a GPU, it is a copy."""
        return np.asarray(self._tensor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._tensor, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> object:
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> object:
        return self._tensor.__dlpack_device__()

    def update_inplace(self, data: Array | OrtValue) -> None:
        old, new = self._tensor, np.asarray(data)
        if (new.dtype, new.size) != (old.dtype, math.prod(old.shape)):
            raise errors.InvalidArgument(
                f"{new.dtype}{show(new.shape)} cannot replace the contents of {old.dtype}{show(old.shape)}"
            )
        if isinstance(old, DeviceArray):
            old.fill_from(new)
        else:
            old[...] = new.reshape(old.shape)

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_type(self) -> str:
        return tensor_type(self._tensor.dtype)

    def element_type(self) -> int:
        import onnx

        return onnx.helper.np_dtype_to_tensor_dtype(self._tensor.dtype)

    def data_ptr(self) -> int:
        return self._tensor.address if isinstance(self._tensor, DeviceArray) else self._tensor.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._tensor.nbytes

    def device_name(self) -> str:
        return "cuda" if isinstance(self._contents, DeviceArray) else "cpu"

    def has_value(self) -> bool:
        return self._contents is not None

    def is_tensor(self) -> bool:
        return isinstance(self._contents, np.ndarray | DeviceArray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._contents, list)

    def is_sparse_tensor(self) -> bool:
        return False


class IOBinding:
    def __init__(self, session: object) -> None:
        self._feeds: dict[str, Any] = {}
        self._buffers: dict[str, Tensor | int | None] = {}
        """For each output that is wanted, the caller's array, or else the GPU to put it on, if any."""
        self._results: list[Any] = []

    synchronize_outputs = ignore

    @property
    def _iobinding(self) -> SessionIOBinding:
        return SessionIOBinding._beneath(self)

    def synchronize_inputs(self, *arguments: object, **keywords: object) -> None:
        """Another library's stream may still be filling what was bound by its address."""
        feeds = (x._contents if isinstance(x, OrtValue) else x for x in self._feeds.values())
        for device in {x.device for x in feeds if isinstance(x, DeviceArray)}:
            with device.entered():
                device.wait_for_all_streams()

    def _deliver(self, results: Sequence[Any]) -> None:
        """The run has filled the buffers on the host already."""
        for (name, buffer), result in zip(self._buffers.items(), results):
            if isinstance(buffer, DeviceArray):
                if (getattr(result, "dtype", None), np.shape(result)) != (buffer.dtype, buffer.shape):
                    wanted = f"{buffer.dtype}{show(buffer.shape)}"
                    raise errors.InvalidArgument(f"the output {name!r} is not {wanted}, as its buffer is")
                buffer.fill_from(result)
        self._results = [
            buffer if isinstance(buffer, np.ndarray | DeviceArray) else _moved(result, buffer)
            for buffer, result in zip(self._buffers.values(), results)
        ]

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._feeds[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._feeds[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str | OrtDevice,
        device_id: int,
        element_type: Any,
        shape: Sequence[int] | None,
        buffer_ptr: int,
    ) -> None:
        self._feeds[name] = _array_at(buffer_ptr, gpu_of(device_type, device_id), element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._buffers[name] = ortvalue._tensor

    def bind_output(
        self,
        name: str,
        device_type: str | OrtDevice = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        gpu = gpu_of(device_type, device_id)
        self._buffers[name] = gpu if buffer_ptr is None else _array_at(buffer_ptr, gpu, element_type, shape)

    def get_outputs(self) -> list[OrtValue]:
        return [OrtValue(result) for result in self._results]

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [None if result is None else to_host(result).copy() for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._feeds = {}

    def clear_binding_outputs(self) -> None:
        self._buffers, self._results = {}, []
