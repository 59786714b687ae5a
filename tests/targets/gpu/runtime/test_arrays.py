import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
from support import assert_close, node_model, normal, parse

import graphkiln as gk
from graphkiln.planner.native import NATIVE_TYPES
from graphkiln.targets.gpu.runtime.arrays import DeviceArray, borrow, to_device

pytestmark = pytest.mark.usefixtures("gpu")

NEGATION = parse("(float[N, M] x) => (y) { y = Neg(x) }")


class Foreign:
    """Another library's array, of which only DLPack tells."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.fixture
def on_host(request):
    if request.config.getoption("hardware"):
        pytest.skip("NumPy can stand for another library only where the device is the host")


@pytest.mark.parametrize("dtype", sorted(NATIVE_TYPES, key=str), ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 1, 3)])
def test_an_array_is_the_same_after_going_out_and_coming_in(dtype, shape):
    array = abs(9 * normal(*shape)).astype(dtype)
    ours = to_device(np.asarray(array))
    again = borrow("x", Foreign(ours))
    assert again.address == ours.address
    assert_close(np.asarray(again), array)


def test_arrays_pass_in_and_out_with_no_copy(on_host):
    x = normal(3, 4)
    assert borrow("x", Foreign(x)).address == x.ctypes.data
    result = gk.compile(NEGATION, target="gpu").run({"x": Foreign(x)})["y"]
    assert np.from_dlpack(result).ctypes.data == result.address
    assert_close(np.from_dlpack(result), -x)


def test_a_result_lasts_as_long_as_anything_shares_it():
    model, x = gk.compile(NEGATION, target="gpu"), normal(3, 4)
    result = model.run({"x": to_device(x)})["y"]
    shared, watch = borrow("y", Foreign(result)), weakref.ref(result)
    del result
    later = [model.run({"x": to_device(x + n)})["y"] for n in range(6)]
    del model
    gc.collect()
    assert_close(np.asarray(shared), -x)
    assert_close(np.array(later), np.array([-x - n for n in range(6)]))
    del shared
    assert watch() is None


def test_a_feed_at_an_odd_address():
    whole = to_device(x := normal(13))
    feed = replace(whole, shape=(3, 4), address=whole.address + 4)
    assert_close(np.asarray(gk.compile(NEGATION, target="gpu").run({"x": feed})["y"]), -x[1:].reshape(3, 4))


def test_outputs_of_every_kind_follow_the_feeds():
    graph = """(int64[N] x, int64[1] k) => (sum, at, unique, text, empty) {
        sum = Add(x, k)  at = NonZero(x)  unique = Unique(x)  text = Cast<to = 8>(x)
        none = Mul(x, zero)  empty = NonZero(none) }"""
    source, x, buffer = parse(graph, zero=0), np.array([3, 0, 3]), np.empty(3, np.int64)
    feeds = {"x": Foreign(to_device(x)), "k": [1]}
    results = gk.compile(source, target="gpu").run(feeds, into={"sum": buffer})
    assert [isinstance(y, DeviceArray) for y in results.values()] == [False, True, True, False, True]
    for name, expected in gk.compile(source, target="ref").run({"x": x, "k": [1]}).items():
        assert_close(np.asarray(results[name]), expected)


def test_feeds_on_the_device_that_decide_a_variant():
    model = gk.compile(
        parse("(float[2, 3] x, int64[N] axes) => (y) { y = Unsqueeze(x, axes) }"), target="gpu"
    )
    for axes in [0], [1, 3], [0], [2]:
        y = model.run({"x": to_device(normal(2, 3)), "axes": to_device(np.array(axes))})["y"]
        assert_close(np.asarray(y), np.expand_dims(normal(2, 3), axes))


def test_a_cpu_model_takes_a_result_from_the_device():
    source, feeds = node_model("Neg", normal(3))
    assert_close(gk.compile(source).run({"x0": to_device(feeds["x0"])})["y0"], -feeds["x0"])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (normal(3, 4).T, "must be contiguous"),
        (normal(3, 4, dtype=np.float64), "must hold float32 itself, not float64"),
        (normal(3, 4, dtype=np.complex64), "must be fed from the host"),
        (normal(3), "rank 1 where the model takes rank 2"),
        (np.broadcast_to(normal(3, 4), (3, 4)), "cannot be shared"),
    ],
)
def test_feeds_that_cannot_be_used_where_they_are(on_host, array, message):
    with pytest.raises(gk.InputError, match=f"'x'.* {message}"):
        gk.compile(NEGATION, target="gpu").run({"x": Foreign(array)})


def test_a_feed_on_another_gpu():
    feed = Foreign(x := to_device(normal(3, 4)))
    feed.__dlpack_device__ = lambda: (x.__dlpack_device__()[0], 1)
    with pytest.raises(gk.InputError, match="'x' is on GPU 1"):
        gk.compile(NEGATION, target="gpu").run({"x": feed})
