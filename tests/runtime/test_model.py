from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, normal, parse

import graphkiln as gk

TWO_OUTPUTS = parse(
    "(float[N, 4] x) => (double[1] negated, flipped) { negated = Neg(x) flipped = Transpose(x) }"
)
X = normal(4, 4)


@pytest.fixture
def model(target):
    return gk.compile(TWO_OUTPUTS, target=target)


def test_outputs_are_described_as_they_are_and_not_as_declared(model):
    assert model.inputs == (gk.TensorSpec("x", np.float32, ("N", 4)),)
    assert [str(spec) for spec in model.outputs] == ["negated: float32[N, 4]", "flipped: float32[4, N]"]


def test_dims_fix_a_size(target):
    model = gk.compile(TWO_OUTPUTS, target=target, dims={"N": 2})
    assert model.outputs[1].shape == (4, 2)
    with pytest.raises(gk.InputError, match="size 4 on axis 0 where the model takes 2"):
        model.run({"x": X})


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"target": "tpu"}, gk.UnsupportedError),
        ({"precision": "fp4"}, gk.UnsupportedError),
        ({"threads": 0}, gk.InputError),
        ({"seed": 0.5}, gk.InputError),
        ({"dims": ["N"]}, gk.InputError),
        ({"dims": {"M": 1}}, gk.InputError),
        ({"dims": {"N": -1}}, gk.InputError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error):
        gk.compile(TWO_OUTPUTS, **options)


def test_all_that_is_unsupported_is_listed_at_once():
    graph = "(float x) => (y) { a = Frob(x)  b = Frob(a)  c = Neg<twice = 1>(b)  y = Abs(c, x) }"
    with pytest.raises(gk.UnsupportedError) as caught:
        gk.compile(parse(graph))
    for gap in ("'Frob', in node 'a' and 1 more", "attribute 'twice' of Neg, in node 'c'", "input 1 of Abs"):
        assert gap in str(caught.value)


def test_outputs_belong_to_the_caller(target):
    graph = "(float[N] x) => (x, w, a, b) { a = Neg(x)  b = Identity(a) }"
    model, x = gk.compile(parse(graph, w=np.float32([5])), target=target), np.float32([1])
    for _ in range(2):
        results = list(model.run({"x": x}).values())
        for array in results:
            array += 10
        assert [array.item() for array in (x, *results)] == [1, 11, 15, 9, 9]


def test_chosen_outputs_come_in_the_order_of_the_model(model):
    assert list(model.run({"x": X}, outputs=["flipped"])) == ["flipped"]
    assert list(model.run({"x": X}, outputs=("flipped", "negated"))) == ["negated", "flipped"]


@pytest.mark.parametrize("layout", [lambda a: a[:4], lambda a: a[::2], lambda a: a[:4].T])
def test_an_output_goes_into_any_array_of_its_type(model, layout):
    buffer = layout(np.zeros((8, 4), np.float32))
    assert model.run({"x": X}, into={"flipped": buffer})["flipped"] is buffer
    assert_close(buffer, X.T)


def test_an_output_may_go_into_an_input(model):
    x = X.copy()
    assert_close(model.run({"x": x}, into={"flipped": x})["negated"], -X)
    assert_close(x, X.T)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"outputs": ["y"]}, "no output 'y'"),
        ({"outputs": "flipped"}, "must be a list"),
        ({"outputs": 3}, "must be a list"),
        ({"into": {"y": X.copy()}}, "no output 'y'"),
        ({"into": [X.copy()]}, "a dict"),
        ({"into": {"flipped": X.tolist()}}, "writable NumPy array"),
        ({"into": {"flipped": np.broadcast_to(X, X.shape)}}, "writable NumPy array"),
        ({"into": {"flipped": np.zeros((4, 3), np.float32)}}, r"is float32\[4, 4\].*float32\[4, 3\]"),
        ({"into": {"flipped": np.zeros((4, 4), np.int8)}}, r"int8\[4, 4\]"),
    ],
)
def test_bad_arguments(model, arguments, message):
    with pytest.raises(gk.InputError, match=message):
        model.run({"x": X}, **arguments)


def test_an_output_whose_size_depends_on_data_goes_into_an_array(target):
    model = gk.compile(parse("(bool[N] x) => (y) { y = NonZero(x) }"), target=target)
    buffer = np.full((1, 2), -1)
    model.run({"x": [True, False, True]}, into={"y": buffer})
    assert buffer.tolist() == [[0, 2]]
    with pytest.raises(gk.InputError, match="cannot go into"):
        model.run({"x": [True] * 3}, into={"y": buffer})


def test_threads_share_a_model_and_its_variants(target):
    graph = "(float[N, 8] a, float[M, 8] b) => (y) { s = Add(a, b)  y = MatMul(s, w) }"
    model = gk.compile(parse(graph, w=normal(8, 8)), target=target)

    def check(rows):
        a, b = normal(rows, 8), normal(rows if rows % 2 else 1, 8, seed=1)
        assert_close(model.run({"a": a, "b": b})["y"], (a + b) @ normal(8, 8))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(300)))
    assert model.stats.compilations == 2
