import numpy as np
import pytest
from support import Const, assert_close, node_model, normal, onnxruntime_outputs, parse, run, run_node

import graphkiln as gk

DATA = normal(3, 5, 4)


@pytest.mark.parametrize(
    "indices", [2, -1, [1, 3], [[4, 3], [2, 1]], [-3, -2], [-1, 0], [2, 2], [0, 3, 1], []]
)
def test_gather_with_constant_indices(target, indices):
    indices = Const(indices, np.int64)
    actual = run_node(target, "Gather", DATA, indices, axis=-2, symbolic=True)
    assert_close(actual, np.take(DATA, indices.array, 1))


def test_evenly_spaced_indices_make_a_view():
    model, _ = node_model("Gather", DATA, Const([4, 2, 0]), axis=1)
    assert "gather" not in str(gk.parse_onnx(model))


def test_a_constant_index_is_checked_against_the_fed_shape(target):
    model = gk.compile(parse("(float[N] x) => (y) { y = Gather(x, at) }", at=-3), target=target)
    assert model.run({"x": [1, 2, 3]})["y"] == 1
    with pytest.raises(gk.InputError, match=r"Gather 'y': the index -3 is out of range.*N = 2"):
        model.run({"x": [1, 2]})


def test_gather_with_fed_indices(target):
    model = gk.compile(parse("(float[N, D] x, int32[A, B] at) => (y) { y = Gather(x, at) }"), target=target)
    x = normal(6, 19)
    for at in (np.int32([[0, -6], [5, -1]]), np.zeros((0, 3), np.int32)):
        assert_close(model.run({"x": x, "at": at})["y"], x[at])
    for data, index in [(x, 6), (x, -7), (x[:0], 0)]:
        with pytest.raises(gk.InputError, match=f"Gather 'y': the index {index} is out of range"):
            model.run({"x": data, "at": [[index]]})


def test_gather_of_strings(target):
    assert run_node(target, "Gather", np.array(["a", "b"], object), [1, 1, 0]).tolist() == ["b", "b", "a"]


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("GatherElements", [DATA, np.int32([[[0, -1, 4]], [[2, 2, -5]]])], {"axis": 1}),
        ("GatherND", [DATA, [[2, -1], [0, 3]]], {}),
        ("GatherND", [DATA, [[[2, 4, -4]]]], {}),
        ("GatherND", [DATA, [[[4], [0]], [[1], [1]], [[-2], [3]]]], {"batch_dims": 1}),
        ("ReverseSequence", [DATA, [0, 3, 1, 2, 3]], {}),
        ("ReverseSequence", [DATA, [5, 1, 4]], {"batch_axis": 0, "time_axis": 1}),
        ("OneHot", [[[0, 3], [-1, 9]], 4, np.float32([2, 5])], {"axis": 1}),
        ("OneHot", [np.float32([1.9, -5]), np.float32([3]), np.float32([0, 1])], {}),
    ],
)
def test_like_onnxruntime(target, op_type, inputs, attributes):
    model, feeds = node_model(op_type, *inputs, symbolic=True, **attributes)
    assert_close(*run(model, feeds, target), *onnxruntime_outputs(model, feeds))


def test_before_opset_11_a_negative_index_is_not_hot(target):
    assert run_node(target, "OneHot", [-1, 1], 2, [0, 1], opset=9).tolist() == [[0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("op_type", "inputs", "message"),
    [
        ("Gather", [DATA, normal(2)], "indices must be integers"),
        ("GatherElements", [DATA, [[0]]], "do not lie within"),
        ("GatherElements", [DATA, np.zeros((1, 6, 1), np.int64)], "do not lie within"),
        ("GatherND", [DATA, [0, 0, 0, 0]], "do not suit"),
        ("GatherND", [DATA, [0, 5]], "the index 5 is out of range"),
        ("ReverseSequence", [DATA, [1, 1, 4, 1, 1]], "a length from 0 to 3"),
        ("ReverseSequence", [DATA, [1, 1, -1, 1, 1]], "a length from 0 to 3"),
        ("OneHot", [[1], -2, [0, 1]], "too small"),
        ("OneHot", [[1], 2, [0, 1, 2]], "an off value and an on value"),
    ],
)
def test_refusals(target, op_type, inputs, message):
    with pytest.raises(gk.Error, match=f"{op_type} 'node'.*{message}"):
        run_node(target, op_type, *inputs)
