import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from support import Const, assert_close, assert_native, node_model, normal, parse, run, run_node

import graphkiln as gk


def log(x):
    return math.log(x) if x else -math.inf


REDUCTIONS = {
    "Sum": sum,
    "Mean": lambda values: sum(values) / len(values) if values else math.nan,
    "Max": lambda values: max(values, default=-math.inf),
    "Min": lambda values: min(values, default=math.inf),
    "Prod": math.prod,
    "L1": lambda values: sum(map(abs, values)),
    "L2": lambda values: math.hypot(*values),
    "LogSum": lambda values: log(sum(values)) if sum(values) >= 0 else math.nan,
    "LogSumExp": lambda values: log(sum(map(math.exp, values))),
    "SumSquare": lambda values: sum(value * value for value in values),
}


def naive_reduce(name, x, axes, keepdims=True):
    axes = [axis % x.ndim for axis in axes]
    out = np.zeros([1 if axis in axes else size for axis, size in enumerate(x.shape)], x.dtype)
    for index in np.ndindex(out.shape):
        selected = x[*(slice(None) if axis in axes else at for axis, at in enumerate(index))]
        out[index] = REDUCTIONS[name](np.ravel(selected).tolist())
    return out if keepdims else out.squeeze(tuple(axes))


def reductions_model(names, inputs, attributes="", **constants):
    """Each reduction of `x` along `axes`, with the output named after it."""
    nodes = "\n".join(f"{name} = Reduce{name} {attributes} (x, axes)" for name in names)
    return parse(f"({inputs}) => ({', '.join(names)}) {{ {nodes} }}", **constants)


def subsets(rank):
    return [list(axes) for count in range(rank + 1) for axes in itertools.combinations(range(rank), count)]


@pytest.mark.parametrize("axes", [[-1], [0], [2, 0], []], ids=str)
def test_fixed_axes_compile_once_for_every_shape(target, axes):
    proto = reductions_model(REDUCTIONS, "float[A, B, C] x", "<keepdims = 0>", axes=np.int64(axes))
    model = gk.compile(proto, target=target)
    for shape in (2, 3, 5), (1, 1, 1), (0, 2, 3), (2, 3, 0), (3, 2, 37), (35, 1, 2):
        x = normal(*shape) + 0.5
        for name, result in model.run({"x": x}).items():
            assert_close(result, naive_reduce(name, x, axes or range(3), keepdims=False))
    assert_native(model, target)


@pytest.mark.parametrize(("names", "noop"), [(["Sum", "Mean", "LogSumExp"], 0), (["Min", "L2"], 1)])
def test_run_time_axes_of_any_length_compile_once(target, names, noop):
    proto = reductions_model(names, "float[A, B, C] x, int64[N] axes", f"<noop_with_empty_axes = {noop}>")
    model = gk.compile(proto, target=target)
    for shape, axes in itertools.product([(3, 4, 19), (2, 0, 3), (1, 5, 1)], [*subsets(3), [-1, 0], [-2]]):
        x = normal(*shape)
        for name, result in model.run({"x": x, "axes": np.int64(axes)}).items():
            assert_close(result, naive_reduce(name, x, axes if axes or noop else range(3)))
    assert_native(model, target)


def test_run_time_axes_that_are_dropped_compile_once(target):
    proto = reductions_model(["Max"], "float[A, B, C, D] x, int64[2] axes", "<keepdims = 0>")
    model, x = gk.compile(proto, target=target), normal(2, 3, 4, 5)
    for axes in itertools.permutations([0, 1, -2, 3], 2):
        assert_close(model.run({"x": x, "axes": list(axes)})["Max"], x.max(axes))
    assert_native(model, target)


def test_run_time_axes_that_change_the_rank_compile_once_for_each_rank(target):
    proto = reductions_model(["Sum"], "float[A, B, C] x, int64[N] axes", "<keepdims = 0>")
    model, x = gk.compile(proto, target=target), normal(2, 3, 4)
    for axes in subsets(3):
        assert_close(model.run({"x": x, "axes": np.int64(axes)})["Sum"], x.sum(tuple(axes) or None))
    assert model.stats.compilations == 4


@pytest.mark.parametrize("keepdims", [0, 1])
def test_bad_run_time_axes_are_refused(target, keepdims):
    proto = reductions_model(["Sum"], "float[A, B] x, int64[2] axes", f"<keepdims = {keepdims}>")
    model = gk.compile(proto, target=target)
    for axes in [0, 2], [-3, 1], [0, -(2**63)], *([] if keepdims else [[1, -1]]):
        with pytest.raises(gk.InputError, match=r"ReduceSum 'Sum': the axes must be .* from -2 to 1"):
            model.run({"x": normal(2, 3), "axes": axes})


@pytest.mark.parametrize("axes", [[2], [0, -3]], ids=str)
def test_bad_constant_axes_are_refused(axes):
    with pytest.raises(gk.ModelError, match="ReduceMax 'node': the ax"):
        run_node("ref", "ReduceMax", normal(2, 3), Const(axes))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64])
def test_the_extremes_of_no_integers_are_those_of_their_type(target, dtype):
    proto = reductions_model(["Max", "Min"], f"{dtype.__name__}[N] x", axes=[0])
    highest, lowest = run(proto, {"x": np.zeros(0, dtype)}, target)
    assert (highest.item(), lowest.item()) == (np.iinfo(dtype).min, np.iinfo(dtype).max)


@pytest.mark.parametrize(("dtype", "length"), [(bool, 2), (np.int8, 3), (np.float16, 7), (np.float64, 4)])
def test_many_short_rows(target, dtype, length):
    proto, _ = node_model("ReduceMin", np.zeros((1, length), dtype), Const([1]))
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    model = gk.compile(proto, target=target)
    for rows in 1, 64, 131:
        x = (3 * normal(rows, length)).round().astype(dtype)
        assert_close(model.run({"x0": x})["y0"], x.min(1, keepdims=True))


def test_nan_propagates_from_any_place(target):
    x = np.where(np.eye(37), np.nan, 1).astype(np.float32)
    proto = reductions_model(["Max", "Min", "LogSumExp"], "float[37, 37] x", axes=[1])
    assert np.isnan(run(proto, {"x": x}, target)).all()


def test_log_sum_exp_far_from_zero(target):
    x = np.float32([[1000, 1000], [-1000, -1000], [-np.inf, -np.inf], [np.inf, 0]])
    expected = np.float32([1000 + math.log(2), -1000 + math.log(2), -np.inf, np.inf])
    assert_close(run_node(target, "ReduceLogSumExp", x, Const([1]), keepdims=0), expected)


def test_integers_are_exact(target):
    large = np.int64([2**53 + 1, 2**53 + 3])
    assert run_node(target, "ReduceSum", large).item() == 2**54 + 4
    assert run_node(target, "ReduceMean", np.int32([-(2**31), 1 - 2**31])).item() == 1 - 2**31


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_accumulate_in_float32(target, dtype):
    assert_close(run_node(target, "ReduceSum", np.ones(8192, dtype)), np.array([8192], dtype))


@pytest.mark.parametrize("axes", [[0], [1], [0, 1]], ids=str)
def test_long_sums_do_not_drift(target, axes):
    model = gk.compile(reductions_model(["Mean"], "float[A, B] x", axes=axes), target=target)
    for shape in (2_000_000, 2), (2, 2_000_000):
        result = model.run({"x": np.full(shape, 0.1, np.float32)})["Mean"]
        np.testing.assert_allclose(result, 0.1, rtol=1e-5)


@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize(("op_type", "find", "axis"), [("ArgMax", np.argmax, -1), ("ArgMin", np.argmin, 0)])
def test_positions_of_extremes_with_ties_and_nan(target, op_type, find, axis, last):
    proto, _ = node_model(op_type, normal(1, 1), symbolic=True, axis=axis, select_last_index=last)
    model, rng = gk.compile(proto, target=target), np.random.default_rng(0)
    for shape in (1, 1), (5, 37), (40, 3):
        x = rng.choice(np.float32([-np.inf, 0, 1, np.nan]), shape, p=[0.33, 0.33, 0.32, 0.02])
        found = find(np.flip(x, axis) if last else x, axis, keepdims=True)
        assert_close(model.run({"x0": x})["y0"], shape[axis] - 1 - found if last else found)
    with pytest.raises(gk.InputError, match="is empty"):
        model.run({"x0": normal(0, 0)})
    assert_native(model, target)
