"""A call that cannot be served is an `InputError`, and the next call is none the worse."""

import numpy as np
import pytest
from support import normal, parse
from support.native import Checked, between_guard_pages, made_up_feeds

import graphkiln as gk

INDEXED = {
    "Gather": "(float[n] x, int64[k] at) => (y) { y = Gather(x, at) }",
    "GatherElements": "(float[n] x, int64[k] at) => (y) { g = GatherElements(x, at) y = ReduceSum(g) }",
    "ScatterElements": "(float[n] x, int64[k] at, float[k] new) => (y) { y = ScatterElements(x, at, new) }",
}


def refused(model, complaint, given, **sizes):
    feeds = made_up_feeds(model.native, **sizes) | given
    for at_end in (False, True):
        with pytest.raises(gk.InputError, match=complaint):
            model.native.run({name: between_guard_pages(array, at_end) for name, array in feeds.items()})


@pytest.mark.parametrize("node", INDEXED)
def test_an_index_out_of_range(isa, node):
    model = Checked(parse(INDEXED[node]))
    for length, index in [(5, 5), (5, -6), (5, 2**32), (5, 2**63 - 1), (5, -(2**63)), (0, 0)]:
        for count, position in [(1, 0), (19, 18), (100_000, 70_001)]:
            at = np.zeros(count, np.int64)
            at[position] = index
            complaint = f"{node}.*index {index} is out of range for an axis of length {length}"
            refused(model, complaint, {"at": at}, n=length, k=count)
    model.at({"at": np.arange(-5, 5)}, n=5, k=10)


def test_a_bad_index_in_any_column_of_an_epilogue_is_named():
    graph = """(float[1, 3] x, float[1, 5] table, int64[1, 48] at) => (y) {
        p = MatMul(x, w) g = GatherElements<axis = 1>(table, at) y = Add(p, g)
    }"""
    model = Checked(parse(graph, w=normal(3, 48)))
    for at in 7 * np.eye(48, dtype=np.int64):
        refused(model, "index 7 is out of range", {"at": at[None]})


@pytest.mark.parametrize("shape", [[2**45, 1], [2**31, 2**31], [2**40, 2**40], [2**62, 1], [-1, 2]], ids=str)
def test_absurd_sizes_that_come_from_data(shape):
    model = Checked(parse("(float[1, 1] x, int64[2] shape) => (y) { y = Expand(x, shape) }"))
    refused(model, "memory|too large|Expand", {"shape": np.array(shape)})
    assert model.at({"shape": np.array([3, 19])})["y"].shape == (3, 19)


@pytest.mark.parametrize("length", [2**23, 2**31, 2**40])
@pytest.mark.parametrize("ending", ["y = Identity(p)", "r = CumSum(p, axis) y = ReduceMax(r)"])
def test_absurd_sizes_that_come_from_the_shapes_of_empty_feeds(ending, length):
    graph = f"(float[n, k] x) => (y) {{ t = Transpose(x) p = MatMul(x, t) {ending} }}"
    model = Checked(parse(graph, axis=0))
    refused(model, "memory|too large", {}, n=length, k=0)
    model.at(n=5, k=3)


@pytest.mark.parametrize("ending", ["y = Size(e)", "f = Reshape(e, flat) y = Slice(f, start, end)"])
def test_a_size_that_only_a_kernel_computes_does_not_wrap(ending):
    graph = f"(float[n] x, int64[3] shape) => (y) {{ e = Expand(x, shape) {ending} }}"
    model = Checked(parse(graph, flat=[-1], start=[-3], end=[2**63 - 1]))
    for shape in [2**40, 2**40, 7], [2**31 + 1, 2**33 + 5, 7]:
        refused(model, "too large for 64 bits", {"shape": np.array(shape)}, n=7)
    model.at({"shape": np.array([2, 3, 7])}, n=7)


def test_elements_beyond_two_to_the_31_are_found():
    """Zeros that were never written take no memory. benchmarks/large.py also writes such tensors."""
    graph = """(uint8[m, n] x, int64[k] at) => (picked, corner, where, columns) {
        flat = Reshape(x, all) picked = Gather(flat, at) corner = Slice(x, starts, ends)
        turned = Transpose(x) columns = Gather(turned, all) where = ReduceMax<keepdims = 0>(x, one)
    }"""
    model = gk.compile(parse(graph, all=[-1], starts=[-2, -2], ends=[2**40] * 2, one=[1]))
    x = np.zeros((2**15 + 3, 2**16 + 1), np.uint8)
    x[-2:, -2:] = [[1, 2], [3, 4]]
    picked, corner, where, columns = model.run({"x": x, "at": [x.size - 1, -2, 2**31]}).values()
    assert (picked.tolist(), corner.tolist()) == ([4, 3, 0], [[1, 2], [3, 4]])
    assert where.tolist() == columns[0].tolist() == [0] * (len(x) - 2) + [2, 4]


def test_outputs_belong_to_the_caller():
    """One is an input, one a constant, two are equal, and the size of the last depends on data."""
    graph = """(float[n] x) => (same, fixed, y, again, found) {
        same = Identity(x) fixed = Identity(c) y = Neg(x) again = Neg(x) found = NonZero(x)
    }"""
    model, x = gk.compile(parse(graph, c=normal(3))), normal(5)
    arrays = [x, *model.run({"x": x}).values(), *model.run({"x": x}).values()]
    for number, array in enumerate(arrays):
        assert array.flags.writeable
        assert not any(np.shares_memory(array, other) for other in arrays[:number])
