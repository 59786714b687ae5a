"""MIGraphX's operations, each written in ONNX nodes. A function's keywords are the operation's attributes.

Unlike ONNX's operators they never broadcast, they keep the axes that they reduce, and a comparison gives the
type of its operands.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, TypeAlias, TypeVar

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphkiln.compat.migraphx.errors import ModelError, UnsupportedError
from graphkiln.compat.migraphx.shapes import shape, type_name, type_t
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.types import BOOL, FLOAT64, INT64, DType, is_float, is_integer, show

Ints: TypeAlias = Sequence[int]
Operation: TypeAlias = Callable[..., str | list[str]]
F = TypeVar("F", bound=Operation)

OPSET = 21
OPERATIONS: dict[str, Operation] = {}


class pooling_mode(IntEnum):
    average = 0
    max = 1
    lpnorm = 2


class Nodes:
    """Those of one instruction."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.protos: list[onnx.NodeProto] = []

    def add(self, op_type: str, *inputs: TensorSpec | str, **attributes: Any) -> str:
        return self.add_many(1, op_type, *inputs, **attributes)[0]

    def add_many(self, count: int, op_type: str, *inputs: TensorSpec | str, **attributes: Any) -> list[str]:
        outputs = [f"{self._name}.{len(self.protos)}.{number}" for number in range(count)]
        names = [x if isinstance(x, str) else x.name for x in inputs]
        self.protos.append(helper.make_node(op_type, names, outputs, self._name, **attributes))
        return outputs

    def constant(self, contents: object, dtype: DType | None) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(contents, dtype)))

    def ints(self, numbers: Ints) -> str:
        return self.constant([number.__index__() for number in numbers], INT64)

    def cast(self, x: TensorSpec | str, dtype: DType | None) -> str:
        return self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _named(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATIONS.update(dict.fromkeys(names, function))
        return function

    return register


def lens_of(x: TensorSpec) -> tuple[int | str | None, ...]:
    """A scalar has rank 0 here, but one axis to the caller."""
    return x.shape or (1,)


def _expect_same(*all_lens: Sequence[int | str | None]) -> None:
    """Sizes that vary are checked when the program runs."""
    fixed = ({size for size in sizes if isinstance(size, int)} for sizes in zip(*all_lens))
    if len({*map(len, all_lens)}) > 1 or any(len(sizes) > 1 for sizes in fixed):
        raise ModelError(f"the lengths {' and '.join(map(show, all_lens))} differ. Use multibroadcast")


# ---------------------------------------------------------------- pointwise


def _unary(op_type: str) -> Operation:
    return lambda n, x: n.add(op_type, x)


def _binary(op_type: str, **attributes: int) -> Callable[..., str]:
    def binary(n: Nodes, x: TensorSpec, y: TensorSpec) -> str:
        _expect_same(lens_of(x), lens_of(y))
        if x.dtype != y.dtype:
            raise ModelError(f"the types {x.dtype} and {y.dtype} differ. Use convert")
        return n.add(op_type, x, y, **attributes)

    return binary


def _comparison(op_type: str) -> Operation:
    return lambda n, x, y: n.cast(_binary(op_type)(n, x, y), x.dtype)


def _logical(op_type: str) -> Operation:
    def logical(n: Nodes, x: TensorSpec, y: TensorSpec) -> str:
        _expect_same(lens_of(x), lens_of(y))
        return n.cast(n.add(op_type, n.cast(x, BOOL), n.cast(y, BOOL)), x.dtype)

    return logical


_ALIKE = "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp floor identity log neg relu sigmoid sign"
_RENAMED = {"contiguous": "Identity", "isinf": "IsInf", "isnan": "IsNaN", "nearbyint": "Round"}
OPERATIONS |= {name: _unary(name.title()) for name in f"{_ALIKE} sin sinh sqrt tan tanh".split()}
OPERATIONS |= {name: _unary(op_type) for name, op_type in {**_RENAMED, "recip": "Reciprocal"}.items()}
OPERATIONS |= {name: _binary(name.title()) for name in ("add", "div", "max", "min", "mul", "pow", "sub")}
OPERATIONS |= {
    "fmod": _binary("Mod", fmod=1),
    "prelu": _binary("PRelu"),
    "bitwise_and": _binary("BitwiseAnd"),
}
OPERATIONS |= {name: _comparison(name.title()) for name in ("equal", "greater", "less")}
OPERATIONS |= {f"logical_{name}": _logical(name.title()) for name in ("and", "or", "xor")}


@_named("not")
def _not(n: Nodes, x: TensorSpec) -> str:
    return n.cast(n.add("Not", n.cast(x, BOOL)), x.dtype)


@_named("rsqrt")
def _rsqrt(n: Nodes, x: TensorSpec) -> str:
    return n.add("Reciprocal", n.add("Sqrt", x))


@_named("sqdiff")
def _sqdiff(n: Nodes, x: TensorSpec, y: TensorSpec) -> str:
    difference = _binary("Sub")(n, x, y)
    return n.add("Mul", difference, difference)


@_named("leaky_relu")
def _leaky_relu(n: Nodes, x: TensorSpec, *, alpha: float = 0.01) -> str:
    return n.add("LeakyRelu", x, alpha=float(alpha))


@_named("elu")
def _elu(n: Nodes, x: TensorSpec, *, alpha: float = 1.0) -> str:
    return n.add("Elu", x, alpha=float(alpha))


@_named("clip")
def _clip(n: Nodes, x: TensorSpec, low: TensorSpec, high: TensorSpec) -> str:
    _expect_same(lens_of(x), lens_of(low), lens_of(high))
    return n.add("Min", n.add("Max", x, low), high)


@_named("where")
def _where(n: Nodes, condition: TensorSpec, x: TensorSpec, y: TensorSpec) -> str:
    _expect_same(lens_of(condition), lens_of(x), lens_of(y))
    return n.add("Where", n.cast(condition, BOOL), x, y)


@_named("convert")
def _convert(n: Nodes, x: TensorSpec, *, target_type: Any = type_t["half_type"]) -> str:
    """A float that does not fit becomes the nearest number that does. As an integer, NaN is 0."""
    dtype = shape(target_type)._dtype
    if is_float(dtype) and dtype.itemsize > 1:  # ONNX's casts to fp8 saturate by themselves.
        most = ml_dtypes.finfo(dtype).max
        return n.add("Clip", n.cast(x, dtype), n.constant(-most, dtype), n.constant(most, dtype))
    if not (is_integer(dtype) and is_float(np.dtype(x.dtype))):
        return n.cast(x, dtype)
    wide, limits = n.cast(x, FLOAT64), np.iinfo(dtype)
    above = n.add("GreaterOrEqual", wide, n.constant(limits.max, FLOAT64))
    unsafe = n.add("Or", above, n.add("IsNaN", wide))
    safe = n.add("Where", unsafe, n.constant(0, FLOAT64), n.add("Max", wide, n.constant(limits.min, FLOAT64)))
    return n.add("Where", above, n.constant(limits.max, dtype), n.cast(safe, dtype))


# ---------------------------------------------------------------- along axes


def _reduction(op_type: str) -> Operation:
    def reduction(n: Nodes, x: TensorSpec, *, axes: Ints = ()) -> str:
        if not len(axes):
            raise ModelError("it needs 'axes'")
        return n.add(op_type, x, n.ints(axes))

    return reduction


def _search(op_type: str) -> Operation:
    def search(n: Nodes, x: TensorSpec, *, axis: int = 0, select_last_index: bool = False) -> str:
        return n.add(op_type, x, axis=axis, select_last_index=int(select_last_index))

    return search


def _softmax(op_type: str) -> Operation:
    return lambda n, x, *, axis=1: n.add(op_type, x, axis=axis)


OPERATIONS |= {f"reduce_{n}": _reduction(f"Reduce{n.title()}") for n in ("max", "mean", "min", "prod", "sum")}
OPERATIONS |= {"argmax": _search("ArgMax"), "argmin": _search("ArgMin")}
OPERATIONS |= {"softmax": _softmax("Softmax"), "logsoftmax": _softmax("LogSoftmax")}


@_named("prefix_scan_sum")
def _scan(n: Nodes, x: TensorSpec, *, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> str:
    return n.add("CumSum", x, n.constant(axis, INT64), exclusive=int(exclusive), reverse=int(reverse))


@_named("topk")
def _topk(n: Nodes, x: TensorSpec, *, k: int = 1, axis: int = 0, largest: bool = True) -> list[str]:
    return n.add_many(2, "TopK", x, n.ints([k]), axis=axis, largest=int(largest))


# ---------------------------------------------------------------- views and copies


@_named("reshape", "reshape_lazy")
def _reshape(n: Nodes, x: TensorSpec, *, dims: Ints = ()) -> str:
    return n.add("Reshape", x, n.ints(dims))


@_named("flatten")
def _flatten(n: Nodes, x: TensorSpec, *, axis: int = 1) -> str:
    return n.add("Flatten", x, axis=axis)


@_named("transpose")
def _transpose(n: Nodes, x: TensorSpec, *, permutation: Ints = ()) -> str:
    return n.add("Transpose", x, perm=list(permutation))


@_named("squeeze")
def _squeeze(n: Nodes, x: TensorSpec, *, axes: Ints = ()) -> str:
    return n.add("Squeeze", x, n.ints(axes)) if len(axes) else n.add("Squeeze", x)


@_named("unsqueeze")
def _unsqueeze(n: Nodes, x: TensorSpec, *, axes: Ints = ()) -> str:
    """A scalar gets one axis, however many are named."""
    return n.add("Unsqueeze", x, n.ints(axes if x.shape else [0]))


@_named("multibroadcast")
def _multibroadcast(n: Nodes, x: TensorSpec, *, out_lens: Ints = ()) -> str:
    return _broadcast(n, x, axis=len(out_lens) - len(lens_of(x)), out_lens=out_lens, stretches=True)


@_named("broadcast")
def _along_axis(n: Nodes, x: TensorSpec, *, axis: int = 0, out_lens: Ints = ()) -> str:
    return _broadcast(n, x, axis=axis, out_lens=out_lens, stretches=False)


def _broadcast(n: Nodes, x: TensorSpec, *, axis: int, out_lens: Ints, stretches: bool) -> str:
    lens = lens_of(x)
    fits = all(size == wanted or (stretches and size == 1) for size, wanted in zip(lens, out_lens[axis:]))
    if not (fits and 0 <= axis <= len(out_lens) - len(lens)):
        raise ModelError(f"{show(lens)} cannot be broadcast to {show(out_lens)}")
    after = [1] * (len(out_lens) - axis - len(lens))
    aligned = n.add("Reshape", x, n.constant([*lens, *after], INT64), allowzero=1)
    return n.add("Expand", aligned, n.ints(out_lens))


@_named("slice")
def _slice(n: Nodes, x: TensorSpec, *, axes: Ints = (), starts: Ints = (), ends: Ints = ()) -> str:
    return n.add("Slice", x, n.ints(starts), n.ints(ends), n.ints(axes))


@_named("step")
def _step(n: Nodes, x: TensorSpec, *, axes: Ints = (), steps: Ints = ()) -> str:
    if min(steps, default=1) < 1:
        raise ModelError(f"the steps {show(steps)} must be positive")
    starts, ends = [0] * len(axes), [2**62] * len(axes)
    return n.add("Slice", x, *map(n.ints, (starts, ends, axes, steps)))


@_named("reverse")
def _reverse(n: Nodes, x: TensorSpec, *, axes: Ints = ()) -> str:
    back, ends = [-1] * len(axes), [-(2**62)] * len(axes)
    return n.add("Slice", x, *map(n.ints, (back, ends, axes, back)))


@_named("concat")
def _concat(n: Nodes, *xs: TensorSpec, axis: int = 0) -> str:
    return n.add("Concat", *(x if x.shape else _unsqueeze(n, x) for x in xs), axis=axis)


@_named("pad")
def _pad(n: Nodes, x: TensorSpec, *, pads: Ints = (), value: float = 0.0, mode: int = 0) -> str:
    if mode:
        raise UnsupportedError("it can only pad with a constant, which is the mode 0")
    return n.add("Pad", x, n.ints(pads), _padding(n, value, np.dtype(x.dtype)))


def _padding(n: Nodes, value: float, dtype: DType) -> str:
    """The value is a float32, which may not fit in the type."""
    wide = TensorSpec(n.constant(value, np.dtype(np.float32)), np.dtype(np.float32), ())
    return _convert(n, wide, target_type=type_name(dtype))


@_named("gather")
def _gather(n: Nodes, x: TensorSpec, indices: TensorSpec, *, axis: int = 0) -> str:
    return n.add("Gather", x, n.cast(indices, INT64), axis=axis)


@_named("gathernd")
def _gathernd(n: Nodes, x: TensorSpec, indices: TensorSpec, *, batch_dims: int = 0) -> str:
    return n.add("GatherND", x, n.cast(indices, INT64), batch_dims=batch_dims)


def _scatter(reduction: str) -> Operation:
    def scatter(n: Nodes, x: TensorSpec, indices: TensorSpec, updates: TensorSpec, *, axis: int = 0) -> str:
        return n.add("ScatterElements", x, n.cast(indices, INT64), updates, axis=axis, reduction=reduction)

    return scatter


OPERATIONS |= {f"scatter_{name}": _scatter(name) for name in ("none", "add", "mul", "min", "max")}


# ---------------------------------------------------------------- products and windows


def _product(op_type: str) -> Operation:
    def product(n: Nodes, x: TensorSpec, y: TensorSpec) -> str:
        if min(len(lens_of(x)), len(lens_of(y))) < 2:
            raise ModelError("each operand needs two axes or more")
        _expect_same(lens_of(x)[:-2], lens_of(y)[:-2])
        return n.add(op_type, x, y)

    return product


def _pads(padding: Ints, stride: Ints, padding_mode: int) -> list[int]:
    """One number for an axis serves both of its ends."""
    if padding_mode:
        raise UnsupportedError("'padding_mode' must be 0. Give 'padding' instead")
    return list(padding) * (2 if len(padding) == len(stride) else 1)


def _convolution(op_type: str) -> Operation:
    def convolution(
        n: Nodes,
        x: TensorSpec,
        weights: TensorSpec,
        *,
        padding: Ints = (0, 0),
        stride: Ints = (1, 1),
        dilation: Ints = (1, 1),
        group: int = 1,
        padding_mode: int = 0,
    ) -> str:
        pads = _pads(padding, stride, padding_mode)
        return n.add(op_type, x, weights, pads=pads, strides=stride, dilations=dilation, group=group)

    return convolution


OPERATIONS |= {"dot": _product("MatMul"), "quant_dot": _product("MatMulInteger")}
OPERATIONS |= {"convolution": _convolution("Conv"), "quant_convolution": _convolution("ConvInteger")}
OPERATIONS |= {"convolution_backwards": _convolution("ConvTranspose")}


@_named("pooling")
def _pooling(
    n: Nodes,
    x: TensorSpec,
    *,
    mode: int = pooling_mode.average,
    padding: Ints = (0, 0),
    padding_mode: int = 0,
    stride: Ints = (1, 1),
    lengths: Ints = (1, 1),
    dilations: Ints = (1, 1),
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    lp_order: int = 2,
    dyn_global: bool = False,
) -> str:
    op_type = ("AveragePool", "MaxPool", "LpPool")[pooling_mode(mode)]
    own: dict[str, Any] = {"p": lp_order} if op_type == "LpPool" else {}
    if dyn_global:
        return n.add(f"Global{op_type}", x, **own)
    pads = _pads(padding, stride, padding_mode)
    if op_type == "AveragePool" and count_include_pad:
        if pads[: len(stride)] != pads[len(stride) :]:
            raise UnsupportedError("'count_include_pad' needs the same padding at both ends")
        own["count_include_pad"] = 1
    if ceil_mode:
        _expect_no_window_after(lens_of(x)[2:], pads, stride, lengths, dilations)
    windows = {"kernel_shape": lengths, "strides": stride, "dilations": dilations, "pads": pads}
    return n.add(op_type, x, ceil_mode=int(ceil_mode), **windows, **own)


def _expect_no_window_after(
    lens: Sequence[int | str | None], pads: Ints, stride: Ints, lengths: Ints, dilations: Ints
) -> None:
    """ONNX leaves out a window that starts after the input's end, and MIGraphX does not."""
    for size, before, after, step, length, gap in zip(
        lens, pads, pads[len(lens) :], stride, lengths, dilations
    ):
        overhang = after - (length - 1) * gap - 1
        slack = -(size + before + overhang) % max(step, 1) if isinstance(size, int) else step - 1
        if overhang + slack >= 0:
            raise UnsupportedError("with 'ceil_mode', no window may start after the end of the input")
