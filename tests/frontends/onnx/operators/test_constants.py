import numpy as np
import pytest
from onnx import helper, numpy_helper
from support import Const, assert_close, assert_native, normal, parse, run_node

import graphkiln as gk

SPARSE = helper.make_sparse_tensor(
    numpy_helper.from_array(np.int8([5])), numpy_helper.from_array(np.int64([[1, 0]])), [2, 2]
)


@pytest.mark.parametrize(
    ("attribute", "given", "expected"),
    [
        ("value", numpy_helper.from_array(np.float16([[1, 2]])), np.float16([[1, 2]])),
        ("sparse_value", SPARSE, np.int8([[0, 0], [5, 0]])),
        ("value_float", 0.0, np.float32(0)),
        ("value_floats", [0.5], np.float32([0.5])),
        ("value_int", 0, np.int64(0)),
        ("value_ints", [1, 2], np.int64([1, 2])),
        ("value_string", "é", np.array("é", object)),
        ("value_strings", ["a", ""], np.array(["a", ""], object)),
    ],
)
def test_constant(target, attribute, given, expected):
    assert_close(run_node(target, "Constant", **{attribute: given}), expected)


@pytest.mark.parametrize("attributes", [{}, {"value_int": 1, "value_float": 1.0}])
def test_a_constant_has_exactly_one_value(attributes):
    with pytest.raises(gk.ModelError, match="exactly one attribute"):
        run_node("ref", "Constant", **attributes)


def test_constant_of_a_fed_shape(target):
    model = gk.compile(
        parse("(int64[2] shape) => (y) { y = ConstantOfShape<value = int32[1] {7}>(shape) }"), target=target
    )
    for shape in [(2, 3), (0, 4), (1, 70)]:
        assert_close(model.run({"shape": shape})["y"], np.full(shape, 7, np.int32))
    assert_native(model, target)
    with pytest.raises(gk.InputError, match="ConstantOfShape 'y': the value -1 is too small"):
        model.run({"shape": [2, -1]})


def test_constant_of_an_empty_shape_is_a_float_zero(target):
    assert_close(run_node(target, "ConstantOfShape", Const([], np.int64)), np.float32(0))


@pytest.mark.parametrize(
    ("inputs", "attributes", "shape"),
    [
        ([], {"shape": [2, 3]}, (2, 3)),
        ([normal(4, 1)], {"extra_shape": [2]}, (4, 1, 2)),
        ([np.int64([3, 2])], {"input_as_shape": 1}, (3, 2)),
    ],
)
def test_constant_fill(target, inputs, attributes, shape):
    actual = run_node(target, "ConstantFill", *inputs, opset=7, value=3.0, dtype=6, **attributes)
    assert_close(actual, np.full(shape, 3, np.int32))


@pytest.mark.parametrize(("name", "dtype"), [("int64", np.int64), ("int16", np.int16), ("float", np.float32)])
def test_range_with_fed_arguments(target, name, dtype):
    graph = f"({name} start, {name} limit, {name} delta) => (y) {{ y = Range(start, limit, delta) }}"
    model = gk.compile(parse(graph), target=target)
    for case in [(3, 9, 3), (3, 10, 3), (10, 4, -2), (4, 4, 1), (1, 5, -1), (-30000, 30000, 7000)]:
        feeds = dict(zip(("start", "limit", "delta"), np.array(case, dtype)))
        assert_close(model.run(feeds)["y"], np.arange(*case).astype(dtype))
    assert_native(model, target)
    with pytest.raises(gk.InputError, match="Range 'y'"):
        model.run({"start": dtype(0), "limit": dtype(5), "delta": dtype(0)})


def test_range_of_halves_counts_in_float32(target):
    actual = run_node(target, "Range", np.float16(2048), np.float16(2056), np.float16(1), opset=27)
    assert_close(actual, np.arange(2048, 2056).astype(np.float16), 0, 0)


def test_range_over_a_size_keeps_its_name():
    graph = "(float[N] x) => (y) { n = Size(x) y = Range(zero, n, one) }"
    assert gk.parse_onnx(parse(graph, zero=0, one=1)).outputs[0].shape == ("N",)
