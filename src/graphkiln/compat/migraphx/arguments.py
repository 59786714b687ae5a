"""MIGraphX's tensors, and the functions that make them."""

from __future__ import annotations

import io
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.compat.migraphx import shapes
from graphkiln.compat.migraphx.errors import InputError, ModelError, as_runtime_errors
from graphkiln.compat.pointers import bytes_at
from graphkiln.ir.types import UINT8, Array, is_float
from graphkiln.storage.files import open_file, replacing


class argument(np.ndarray[Any, Any]):
    """A view of a buffer. It is an array, since no other class of Python's can be a shaped buffer in 3.11."""

    def __new__(cls, buffer: Any) -> argument:
        array = np.asarray(buffer)
        if array.ndim == 0:
            array = np.lib.stride_tricks.as_strided(array, (1,), (0,)).view(array.dtype)
        return array.view(cls)

    def get_shape(self) -> shapes.shape:
        strides = [stride // self.itemsize for stride in self.strides]
        return shapes.shape(shapes.type_name(self.dtype), self.shape, strides)

    def data_ptr(self) -> int:
        return self.ctypes.data

    def tolist(self) -> list[Any]:
        """It is flat."""
        return list(np.asarray(self).ravel().tolist())

    @staticmethod
    @as_runtime_errors()
    def save(arg: Any, filename: str | os.PathLike[str]) -> None:
        """Writes an archive of NumPy's, whatever the file is called."""
        s = (given := argument(arg)).get_shape()
        _laid_over(s, memory := np.zeros(s.bytes(), UINT8))[...] = given
        with replacing(Path(filename)) as file:
            np.savez(file, type=s.type_string(), lens=s.lens(), strides=s.strides(), memory=memory)

    @staticmethod
    @as_runtime_errors()
    def load(filename: str | os.PathLike[str]) -> argument:
        contents = open_file(Path(filename), f"'{filename}'").contents
        try:
            saved = np.lib.npyio.NpzFile(io.BytesIO(contents))
            s = shapes.shape(str(saved["type"]), saved["lens"].tolist(), saved["strides"].tolist())
            return argument(_laid_over(s, saved["memory"].astype(UINT8, casting="no")))
        except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError):
            raise ModelError(f"'{filename}' is not an argument that graphkiln saved") from None

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, argument):
            return self.dtype == other.dtype and np.array_equal(self, other)
        return np.asarray(self) == other

    def __ne__(self, other: Any) -> Any:
        return not self == other if isinstance(other, argument) else np.asarray(self) != other

    def __repr__(self) -> str:
        return ", ".join(map(str, np.asarray(self).flat))

    __str__ = __repr__

    # What NumPy makes from an argument is a plain array, as it would be from any other buffer.

    def __array_wrap__(self, array: Any, context: object = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __array_function__(self, function: Any, types: object, arguments: Any, keywords: Any) -> Any:
        return function(*_plain(arguments), **{name: _plain(value) for name, value in keywords.items()})


def _plain(item: Any) -> Any:
    if type(item) in (list, tuple):
        return type(item)(map(_plain, item))
    return np.asarray(item) if isinstance(item, argument) else item


def _laid_over(s: shapes.shape, memory: Array) -> Array:
    return np.ndarray(s.lens(), s._dtype, memory, strides=[stride * s.type_size() for stride in s.strides()])


@as_runtime_errors()
def argument_from_pointer(shape: shapes.shape, address: int) -> argument:
    return argument(_laid_over(shape, bytes_at(address, shape.bytes())))


def fill_argument(s: shapes.shape, value: Any) -> argument:
    array = _laid_over(s, np.zeros(s.bytes(), UINT8))
    array[...] = value
    return argument(array)


def create_argument(shape: shapes.shape, values: Sequence[float]) -> argument:
    if np.size(values) != shape.elements():
        raise InputError(f"the shape {shape} takes {shape.elements()} values, not {np.size(values)}")
    return fill_argument(shape, np.reshape(values, shape.lens()))


def generate_argument(s: shapes.shape, seed: int = 0) -> argument:
    """Floats lie between -1 and 1. Integers are 0 or 1, which serve as indices and as masks."""
    generator = np.random.default_rng(seed)
    draws = generator.uniform(-1, 1, s.lens()) if is_float(s._dtype) else generator.integers(2, size=s.lens())
    return fill_argument(s, draws)


# An argument is always in the host's memory, and a run on a GPU copies it.


def allocate_gpu(s: shapes.shape, host: bool = False) -> argument:
    return fill_argument(s, 0)


def to_gpu(arg: Any, host: bool = False) -> argument:
    return argument(np.array(arg))


from_gpu = to_gpu


def gpu_sync() -> None:
    """A run has finished when it returns."""
