"""Reads inputs from files, and writes outputs to one."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from urllib.parse import quote

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from graphkiln.errors import InputError, ModelError
from graphkiln.frontends.onnx import Source
from graphkiln.ir.types import FLOAT32, INT8, STRING, Array, is_float
from graphkiln.storage.files import ExternalData, replacing


def read_inputs(arguments: Sequence[str], names: Sequence[str]) -> dict[str, list[Array]]:
    """The tensors in files given as FILE or NAME=FILE. One without a name takes the next of `names` left."""
    found = [pair for argument in arguments for pair in _read(argument, names)]
    taken = {name for name, _ in found}
    left = (name for name in names if name not in taken)
    tensors: dict[str, list[Array]] = {}
    for name, array in found:
        name = name or next(left, "")
        if not name:
            raise InputError(f"the files hold {len(found)} tensors, but the model takes {len(names)}")
        tensors.setdefault(name, []).append(array)
    return tensors


def _read(argument: str, names: Sequence[str]) -> list[tuple[str, Array]]:
    name, _, file = ("", "", argument) if Path(argument).exists() else argument.rpartition("=")
    path = Path(file)
    try:
        tensors = list(_tensors(path, names))
    except OSError as error:
        raise InputError(f"cannot read '{path}': {error.strerror or error}") from None
    except (ValueError, EOFError, DecodeError, ModelError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"'{path}' is not a {path.suffix} file of numbers or text: {error}") from None
    if name and len(tensors) != 1:
        raise InputError(f"'{path}' holds {len(tensors)} tensors, so it cannot be the input {name!r}")
    return [(name or own, array) for own, array in tensors]


def _tensors(path: Path, names: Sequence[str]) -> Iterator[tuple[str, Array]]:
    match path.suffix.lower():
        case ".npy":
            with path.open("rb") as file:
                yield path.stem if path.stem in names else "", np.lib.format.read_array(file)
        case ".npz":
            with zipfile.ZipFile(path) as archive:
                for member in archive.namelist():
                    yield member.removesuffix(".npy"), np.lib.format.read_array(archive.open(member))
        case ".pb":
            tensor = onnx.TensorProto.FromString(path.read_bytes())
            yield tensor.name, Source(onnx.ModelProto(), ExternalData(path)).array(tensor)
        case _:
            raise InputError(f"'{path}' must be a .npy, .npz or .pb file")


def check_destination(path: Path | None, suffix: str) -> None:
    """Before any long work. Asking for a suffix also keeps a slip of the hand from overwriting the model."""
    if path is not None and path.suffix != suffix:
        raise InputError(f"'{path}' must end in {suffix}")
    if path is not None and not path.parent.is_dir():
        raise InputError(f"cannot write '{path}': there is no such folder")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    """Write an .npz file. `np.savez` will not do, as it takes some names for its own arguments."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in outputs.items():
            with archive.open(_key(name) + ".npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, _storable(array), allow_pickle=False)


def _key(name: str) -> str:
    """The name, quoted if unpacking the archive could otherwise write outside a folder."""
    path = PureWindowsPath(name)  # This kind of path knows both separators.
    return quote(name, safe="") if path.anchor or ".." in path.parts or not name.isprintable() else name


def _storable(array: Array) -> Array:
    """NumPy's files know neither the narrow number types, nor objects except as pickles."""
    if array.dtype == STRING:
        return array.astype(str)
    is_narrow = array.dtype.type.__module__ == "ml_dtypes"
    return array.astype(FLOAT32 if is_float(array.dtype) else INT8) if is_narrow else array
