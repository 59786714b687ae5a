"""Where programs come from: ONNX models, and saved files."""

import functools
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphkiln.compat.migraphx.errors import InputError, ModelError, as_runtime_errors
from graphkiln.compat.migraphx.programs import Notes, program
from graphkiln.compat.migraphx.shapes import dynamic_dimension
from graphkiln.errors import needs_memory
from graphkiln.runtime import model
from graphkiln.runtime.model import dispatcher_of
from graphkiln.runtime.program import parse_source
from graphkiln.storage.files import SAVED_MAGIC, ExternalData, ModelFiles, open_file


@as_runtime_errors()
def parse_onnx(
    filename: str | os.PathLike[str] | bytes,
    default_dim_value: int = 0,
    default_dyn_dim_value: dynamic_dimension | None = None,
    dim_params: Mapping[str, dynamic_dimension | int] = {},
    map_input_dims: Mapping[str, Sequence[int]] = {},
    map_dyn_input_dims: Mapping[str, Sequence[dynamic_dimension]] = {},
    skip_unknown_operators: bool = False,
    print_program_on_error: bool = False,
    max_loop_iterations: int = 10,
    limit_max_iterations: int = 65535,
    external_data_path: str | os.PathLike[str] | bool = "",
    use_debug_symbols: bool = False,
) -> program:
    """A size that the model leaves open, and that no argument sets, becomes 1."""
    if isinstance(external_data_path, bool):  # MIGraphX has `use_debug_symbols` in its place.
        use_debug_symbols = external_data_path
    _check_sizes(dim_params, {**map_dyn_input_dims, **map_input_dims})
    files = ModelFiles.open(filename)
    if external_data_path and external_data_path is not True:
        files = replace(files, data=ExternalData(Path(external_data_path, "model").absolute()))
    source = parse_source(files)
    graph, shapes = source.proto.graph, {**map_dyn_input_dims, **map_input_dims}
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [
        info for info in graph.input if info.name not in constants and info.type.HasField("tensor_type")
    ]
    if unknown := sorted(shapes.keys() - {info.name for info in inputs}):
        warnings.warn(f"the model has no inputs {unknown}, so their sizes are ignored", stacklevel=2)

    def usual(dim: Any) -> dynamic_dimension | int:
        if dim.dim_value > 0:
            return int(dim.dim_value)
        return dim_params.get(dim.dim_param, default_dim_value or default_dyn_dim_value or 1)

    ranges = {}
    for info in inputs:
        dims = info.type.tensor_type.shape.dim
        sizes = shapes[info.name] if info.name in shapes else list(map(usual, dims))
        del dims[:]
        for axis, size in enumerate(sizes):
            if (allowed := _as_range(info.name, size)).is_fixed():
                dims.add(dim_value=allowed.min)
            else:
                ranges[dims.add(dim_param=f"{info.name}_{axis}").dim_param] = allowed
    parsed = program._of(source.serialized(), Notes(ranges, has_debug_symbols=bool(use_debug_symbols)))
    parsed.get_parameter_names()  # Imports the model, so that a faulty one fails here.
    return parsed


_BUFFER_ARGUMENTS = (
    "map_input_dims",
    "map_dyn_input_dims",
    "skip_unknown_operators",
    "print_program_on_error",
    "external_data_path",
    "use_debug_symbols",
)
"""Those of MIGraphX's `parse_onnx_buffer`, from the fourth on. It has no `dim_params` before them."""


@functools.wraps(parse_onnx, assigned=())
def parse_onnx_buffer(*args: Any, **keywords: Any) -> program:
    """Takes the model's bytes, and then its arguments in MIGraphX's order or in that of `parse_onnx`."""
    later = args[3:]
    named: dict[str, Any] = {}
    if len(later) <= len(_BUFFER_ARGUMENTS) and _is_in_buffer_order(*later):
        args, named = args[:3], dict(zip(_BUFFER_ARGUMENTS, later))
    parse: Callable[..., program] = parse_onnx
    return parse(*args, **named, **keywords)


def _is_in_buffer_order(fourth: Any = None, fifth: Any = None, sixth: Any = None, *others: Any) -> bool:
    """The two orders have another type in each of these places. Where all are empty, both mean the same."""
    has_shapes = any(isinstance(shape, Iterable) for shape in (fourth or {}).values())
    sizes = (size for shape in (fifth or {}).values() if isinstance(shape, Iterable) for size in shape)
    has_ranges = not fourth and any(isinstance(size, dynamic_dimension) for size in sizes)
    return has_shapes or has_ranges or not isinstance(sixth, Mapping | None)


def _check_sizes(dim_params: Mapping[str, object], shapes: Mapping[str, object]) -> None:
    """A name that the model lacks is ignored, so a dict that is passed in the other's place would be too."""
    for name, size in dim_params.items():
        if isinstance(size, Sequence):
            raise InputError(f"dim_params gives {name!r} the shape {size!r}. Pass that as map_input_dims")
    for name, shape in shapes.items():
        if not isinstance(shape, Iterable):
            raise InputError(f"the input {name!r} needs a list of sizes. Pass {shape!r} in dim_params")


def _as_range(name: str, size: Any) -> dynamic_dimension:
    low, high, best = (
        (size.min, size.max, size.optimals) if isinstance(size, dynamic_dimension) else (size, size, ())
    )
    if not (hasattr(low, "__index__") and hasattr(high, "__index__") and 0 <= low <= high):
        raise InputError(f"the input {name!r} cannot have the size {size!r}")
    return dynamic_dimension(int(low), int(high), set(map(int, best)))


@as_runtime_errors()
def save(p: program, filename: str | os.PathLike[str], format: str = "msgpack") -> None:
    """Writes graphkiln's format, whatever the file is called."""
    p._save(filename)


@as_runtime_errors()
def load(filename: str | os.PathLike[str], format: str = "msgpack") -> program:
    if open_file(Path(filename), f"'{filename}'").contents[: len(SAVED_MAGIC)] != SAVED_MAGIC:
        raise ModelError(
            f"'{filename}' was not saved by graphkiln, which cannot read MIGraphX's .mxr files. "
            "Parse the ONNX model, and save that"
        )
    loaded = model.load(filename)
    inner = dispatcher_of(loaded)
    notes = Notes.read(inner.files)
    return program._of(inner.files, notes, inner.options.precision, loaded if notes.is_compiled else None)


@as_runtime_errors()
@needs_memory("saving the model")
def save_buffer(p: program) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        save(p, path := Path(folder, "program"))
        return path.read_bytes()


def load_buffer(b: bytes) -> program:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "buffer")).write_bytes(b)
        return load(path)
