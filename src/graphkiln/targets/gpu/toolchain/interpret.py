"""Runs a kernel in Triton's interpreter, on host memory.

Triton's own launcher wants PyTorch's tensors, so this one takes its place. It also mends what the interpreter
lacks or gets wrong: bfloat16, the vendors' libraries, the complement of an unsigned integer, the types of
comparisons and of loop counters, the single rounding of a fused multiply-add, and the speed of reductions.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc
from triton.runtime import interpreter

from graphkiln.ir.narrow import BFLOAT16
from graphkiln.ir.types import FLOAT32, Array
from graphkiln.ops.elementwise import FUNCTIONS
from graphkiln.targets.gpu.source import TritonSource
from graphkiln.targets.gpu.toolchain.build import define

_builder = interpreter.interpreter_builder
_lock = threading.Lock()
"""The interpreter works by patching Triton's modules, for the whole process."""

_LIBRARY: dict[str, Callable[..., Any]] = {
    **{name: meaning for name, (_, meaning) in FUNCTIONS.items() if hasattr(libdevice, name)},
    "nearbyint": np.rint,
    "fmod": np.fmod,
    "erfc": np.vectorize(math.erfc, otypes=[float]),
}


def interpreted(code: TritonSource) -> Callable[[int, Sequence[int]], None]:
    """A function of the number of programs and of the arguments, which are sizes and addresses."""
    function = define(code, range=_range)

    def launch(programs: int, arguments: Sequence[int]) -> None:
        values = [
            _tensor(np.array([number], np.uint64 if "*" in type_ else np.int64), tl.str_to_ty(type_, None))
            for number, type_ in zip(arguments, code.parameters, strict=True)
        ]
        with _lock, _patched(function), np.errstate(all="ignore"):
            _builder.set_grid_dim(programs, 1, 1)
            for program in range(programs):
                _builder.set_grid_idx(program, 0, 0)
                function(*values)

    return launch


@contextmanager
def _patched(function: Any) -> Iterator[None]:
    patches = interpreter._patch_lang(function)
    try:
        patches.set_attr(triton.JITFunction, "__call__", lambda self, *args: self.fn(*args))
        patches.set_attr(_builder, "options", replace(_builder.options, sanitize_overflow=False))
        patches.set_attr(_builder, "cast_impl", _cast)
        patches.set_attr(_builder, "create_dot", partial(_dot, _builder.create_dot))
        patches.set_attr(_builder, "create_fma", _fma)
        patches.set_attr(_builder, "binary_op", partial(_binary, _builder.binary_op))
        patches.set_attr(_builder, "get_all_ones_value", _all_ones)
        patches.set_attr(gdc, "gdc_wait", _nothing)
        patches.set_attr(gdc, "gdc_launch_dependents", _nothing)
        patches.set_attr(tl, "reduce", _reduce)
        patches.set_attr(tl, "associative_scan", _scan)
        for name, meaning in _LIBRARY.items():
            patches.set_attr(libdevice, name, partial(_call, meaning))
        yield
    finally:
        patches.restore()


def _nothing() -> None:
    """Here a launch has ended before the next one starts."""


def _tensor(array: Array, dtype: Any, shape: Sequence[int] = ()) -> Any:
    return tl.tensor(
        interpreter.TensorHandle(array, dtype), tl.block_type(dtype, list(shape)) if shape else dtype
    )


def _range(first: Any, stop: Any) -> Iterator[Any]:
    first, stop = tl.broadcast(*map(interpreter.interpreter_semantic.to_tensor, (first, stop)))
    for number in range(first.handle.data.item(), stop.handle.data.item()):
        yield tl.full([], number, (first + stop).dtype)


def _numbers(handle: Any) -> Any:
    """The interpreter holds a bfloat16 as an integer."""
    return handle.data.view(BFLOAT16).astype(FLOAT32) if handle.dtype.scalar == tl.bfloat16 else handle.data


def _cast(handle: Any, type_: Any) -> Any:
    held = interpreter._get_np_dtype(type_.scalar)
    result = _numbers(handle).astype(BFLOAT16 if type_.scalar == tl.bfloat16 else held)
    return interpreter.TensorHandle(result.view(held), type_.scalar)


def _binary(original: Any, *args: Any) -> Any:
    result = original(*args)
    return replace(result, dtype=tl.int1) if result.data.dtype == bool else result


def _all_ones(type_: Any) -> Any:
    return interpreter.TensorHandle(~np.zeros(1, interpreter._get_np_dtype(type_)), type_.scalar)


def _dot(original: Any, left: Any, right: Any, sums: Any, *options: Any) -> Any:
    return original(_cast(left, sums.dtype), _cast(right, sums.dtype), sums, *options)


def _fma(x: Any, y: Any, addend: Any) -> Any:
    _, meaning = FUNCTIONS["fma"]
    return replace(addend, data=meaning(x.data, y.data, addend.data).astype(addend.data.dtype))


def _call(meaning: Callable[..., Any], *args: Any) -> Any:
    x, *others = tl.broadcast(*args) if len(args) == 2 else args
    result = meaning(*(arg.handle.data for arg in (x, *others)))
    return _tensor(result.astype(x.handle.data.dtype), x.dtype, x.shape)


def _combined(combine: Any, dtype: Any, *arrays: Array) -> Any:
    return combine(*(_tensor(array, dtype, array.shape) for array in arrays)).handle.data


def _reduce(x: Any, axis: int | None, combine: Any, keep_dims: bool = False) -> Any:
    array = x.handle.data.ravel() if axis is None else x.handle.data
    while array.shape[axis or 0] > 1:
        array = _combined(combine, x.dtype, *np.split(array, 2, axis or 0))
    assert keep_dims == (axis is not None)
    return _tensor(array, x.dtype, array.shape if keep_dims else ())


def _scan(x: Any, axis: int, combine: Any) -> Any:
    array = x.handle.data
    positions = np.indices(array.shape)[axis]
    for gap in 1 << np.arange((array.shape[axis] - 1).bit_length()):
        array = np.where(
            positions >= gap, _combined(combine, x.dtype, np.roll(array, gap, axis), array), array
        )
    return _tensor(array, x.dtype, x.shape)
