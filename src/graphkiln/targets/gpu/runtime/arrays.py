"""Arrays in the GPU's memory, and their way in and out through DLPack."""

from __future__ import annotations

import ctypes
import math
from dataclasses import field, replace
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.immutable import unique
from graphkiln.ir.types import Array, DType
from graphkiln.planner.native import NATIVE_TYPES
from graphkiln.targets.gpu.runtime.device import Device, Memory, open_device

_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "V": 4, "b": 6}
"""DLPack's, by NumPy's kind. The only void among the types that kernels take is bfloat16."""
_TYPES = {(_TYPE_CODES[dtype.kind], 8 * dtype.itemsize, 1): dtype for dtype in NATIVE_TYPES}


class _Tensor(ctypes.Structure):
    """A `DLTensor`, which is the start of what a capsule points to."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@unique
class DeviceArray:
    """A tensor in row-major order. `np.asarray` copies it to the host, and a `from_dlpack` shares it."""

    shape: tuple[int, ...]
    dtype: DType
    address: int = field(repr=False)
    device: Device = field(repr=False)
    owner: object = field(repr=False)
    """What keeps the memory alive: ours, or another library's capsule."""

    flags: ClassVar[Any] = np.empty(1).flags

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on the GPU cannot come to the host without a copy")
        with self.device.entered():
            array = self.device.download(self.address, self.shape, self.dtype)
            self.device.wait()
        return np.asarray(array, dtype)

    def fill_from(self, source: Array | DeviceArray) -> None:
        assert source.nbytes == self.nbytes
        with self.device.entered():
            if isinstance(source, DeviceArray):
                self.device.copy(self.address, source.address, self.nbytes)
            else:
                self.device.upload(self.address, np.require(source, requirements="C"))
            self.device.wait()

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.driver.dlpack_device

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: object = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """A run has waited for its results, so the consumer's stream has nothing to wait for.

        NumPy makes the capsule, for an array that it believes to be at our address and never reads. Its
        deleter is written in C, so it works where one in Python would not: during an exception, or at exit.
        """
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this array can only be shared where it is. `np.asarray` copies it to the host")
        if isinstance(self.owner, Memory):
            self.owner.is_shared = True
        layout = {"shape": self.shape, "typestr": f"<u{self.dtype.itemsize}", "data": (self.address, False)}
        capsule = np.asarray(SimpleNamespace(__array_interface__=layout, owner=self)).__dlpack__()
        tensor = _open_capsule(capsule, b"dltensor").contents
        tensor.device, tensor.code = self.__dlpack_device__(), _TYPE_CODES[self.dtype.kind]
        return capsule


def to_device(array: Array, ordinal: int = 0) -> DeviceArray:
    device = open_device(ordinal)
    with device.entered():
        memory = device.allocate(array.nbytes)
    placed = DeviceArray(array.shape, array.dtype, memory.address, device, memory)
    placed.fill_from(array)
    return placed


def row_ranges(matrices: DeviceArray, start: int, stop: int) -> list[DeviceArray]:
    """`matrices[n, start:stop]` for each n. They share its memory."""
    count, rows, columns = matrices.shape
    assert 0 <= start <= stop <= rows
    offsets = ((n * rows + start) * columns * matrices.dtype.itemsize for n in range(count))
    return [replace(matrices, shape=(stop - start, columns), address=matrices.address + at) for at in offsets]


def borrow(name: str, feed: Any, ordinal: int = 0) -> Any:
    """Another library's array on the GPU as one of ours. Any other feed is returned as it is."""
    if isinstance(feed, np.ndarray) or not hasattr(feed, "__dlpack_device__"):
        return feed
    device = open_device(ordinal)
    if isinstance(feed, DeviceArray) and feed.device is device:
        return feed
    where, driver = tuple(map(int, feed.__dlpack_device__())), device.driver
    if where != driver.dlpack_device:
        if where[0] == driver.dlpack_device[0]:
            raise InputError(f"the input {name!r} is on GPU {where[1]}, but the model runs on GPU {ordinal}")
        return feed
    try:
        with device.entered():  # The other library makes our stream wait for the work that fills the array.
            capsule = feed.__dlpack__(stream=driver.dlpack_stream)
    except (BufferError, RuntimeError) as error:
        raise InputError(f"the input {name!r} cannot be shared through DLPack: {error}") from None
    # The capsule is never marked as used, so it frees the tensor when it dies.
    tensor = _open_capsule(capsule, b"dltensor").contents
    shape, dtype = tuple(tensor.shape[: tensor.rank]), _TYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise InputError(f"the input {name!r} is on the GPU, in a type that must be fed from the host")
    steps = enumerate(tensor.strides[: tensor.rank] if tensor.strides and 0 not in shape else ())
    if any(shape[axis] > 1 and step != math.prod(shape[axis + 1 :]) for axis, step in steps):
        raise InputError(f"the input {name!r} is on the GPU, so it must be contiguous")
    return DeviceArray(shape, dtype, tensor.data + tensor.byte_offset, device, capsule)
