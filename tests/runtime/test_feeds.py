import ml_dtypes
import numpy as np
import pytest
from support import assert_close, normal, parse

import graphkiln as gk


def echo(type_, target="ref"):
    return gk.compile(parse(f"({type_} x) => (y) {{ y = Identity(x) }}"), target=target)


def test_any_layout_in_memory_will_do(target):
    model = gk.compile(parse("(float[N, M] x) => (y) { y = Neg(x) }"), target=target)
    x = normal(6, 20)
    unaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for feed in (
        x.T,
        x[::-2, 3:],
        np.broadcast_to(x[0], (2, 20)),
        unaligned,
        x.astype(">f4"),
        np.ma.array(x),
    ):
        assert_close(model.run({"x": feed})["y"], -np.asarray(feed, np.float32))


@pytest.mark.parametrize(
    ("type_", "feed", "expected"),
    [
        ("float[N, 2]", [[1, 2.5]], np.float32([[1, 2.5]])),
        ("float[N]", (1, 2), np.float32([1, 2])),
        ("float[N]", np.array([0.1, np.inf, np.nan]), np.float32([0.1, np.inf, np.nan])),
        ("float", 3, np.float32(3)),
        ("float", np.float32(3), np.float32(3)),
        ("bfloat16[N]", np.float32([2]), np.array([2], ml_dtypes.bfloat16)),
        ("int64[N]", np.int32([-1]), np.int64([-1])),
        ("uint8[N]", [0, 255], np.uint8([0, 255])),
        ("int4[N]", [-8, 7], np.array([-8, 7], ml_dtypes.int4)),
        ("int32[N]", [], np.int32([])),
        ("bool[N]", [True], np.array([True])),
        ("string[N]", ["a", "bc\0"], np.array(["a", "bc\0"], object)),
        ("string[N]", np.array(["a"]), np.array(["a"], object)),
    ],
)
def test_values_that_fit_are_converted(type_, feed, expected):
    assert_close(echo(type_).run({"x": feed})["y"], expected)


@pytest.mark.parametrize(
    ("type_", "feed", "message"),
    [
        ("float[N]", np.int64([1]), "must hold float32, but holds int64"),
        ("int64[N]", [1.5], "must hold int64, but holds float64"),
        ("bool[N]", [1], "must hold bool"),
        ("float[N]", ["1"], "must hold float32"),
        ("float", None, "must hold float32"),
        ("string[N]", ["a", 1], "must hold string"),
        ("string[N]", [b"a"], "must hold string"),
        ("float[N]", np.array([1e300]), "do not fit in float32"),
        ("int32[N]", np.int64([2**31]), "do not fit in int32"),
        ("uint8[N]", [-1], "do not fit in uint8"),
        ("int64[N]", [2**70], "int64"),
        ("float[N, M]", [[1], [1, 2]], "is not an array"),
        ("float[N, 3]", normal(3), r"rank 1 where the model takes rank 2.*x: float32\[N, 3\]"),
        ("float[N, 3]", normal(3, 4), "size 4 on axis 1 where the model takes 3"),
    ],
)
def test_other_feeds_are_refused_by_name(type_, feed, message):
    with pytest.raises(gk.InputError, match=f"the input 'x' .*{message}"):
        echo(type_).run({"x": feed})


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a", "the input 'b' is not fed"),
        ("abc", "no input 'c'"),
        ("ac", "no input 'c'; the input 'b' is not"),
    ],
)
def test_wrong_names_are_listed_with_the_right_ones(names, message):
    model = gk.compile(parse("(float[N] a, float b) => (y) { y = Add(a, b) }"), target="ref")
    with pytest.raises(gk.InputError, match=rf"{message}.*It takes a: float32\[N\], b: float32\[\]"):
        model.run(dict.fromkeys(names, 1.0))


def test_feeds_must_be_a_mapping():
    with pytest.raises(gk.InputError, match="must be a dict"):
        echo("float[N]").run([normal(2)])


def test_any_byte_but_zero_is_true(target):
    model = gk.compile(parse("(bool[N] x) => (y) { y = Cast<to = 6>(x) }"), target=target)
    assert model.run({"x": np.uint8([0, 1, 2, 255]).view(bool)})["y"].tolist() == [0, 1, 1, 1]


def test_a_remembered_layout_lets_no_other_feed_through(target):
    model = gk.compile(
        parse("(float[2, 2] x, string[1] s) => (y, t) { y = Neg(x) t = Identity(s) }"), target=target
    )
    plain = gk.compile(parse("(float[2, 2] x) => (y) { y = Neg(x) }"), target=target)
    x = np.float32([[1, 2], [3, 4]])
    for feed in [x, x.T, x.astype(">f4"), x.astype(np.float64), x.tolist(), np.ma.array(x)] * 2:
        assert_close(plain.run({"x": feed})["y"], -np.array(feed, np.float32))
    model.run({"x": x, "s": np.array(["a"], object)})
    with pytest.raises(gk.InputError, match="must hold string"):
        model.run({"x": x, "s": np.array([1], object)})
