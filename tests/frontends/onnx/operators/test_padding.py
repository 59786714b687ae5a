import numpy as np
import pytest
from support import Const, assert_close, assert_native, normal, parse, run_node

import graphkiln as gk

MODES = ["constant", "reflect", "edge", "wrap"]


def naive_pad(x, pads, mode, axes):
    """Crop, and then pad what is left."""
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):
        x = np.take(x, np.arange(max(-before, 0), x.shape[axis] - max(-after, 0)), axis)
        widths = [(0, 0)] * x.ndim
        widths[axis] = max(before, 0), max(after, 0)
        x = np.pad(x, widths, mode)
    return x


@pytest.mark.parametrize("mode", MODES)
def test_fed_pads_and_axes_compile_once(target, mode):
    graph = f"""(float[A, B, C] x, int64[4] pads, int32[2] axes) => (y) {{
        y = Pad<mode = "{mode}">(x, pads, , axes) }}"""
    model = gk.compile(parse(graph), target=target)
    for shape, pads, axes in [
        ((2, 3, 4), [1, 2, 0, 1], [1, 2]),
        ((2, 3, 20), [-1, 9, 2, 7], [-1, 1]),
        ((1, 1, 4), [2, 0, 3, -2], [0, 2]),
        ((0, 3, 4), [1, 1, 1, 1], [2, 1]),
    ]:
        x = normal(*shape)
        assert_close(model.run({"x": x, "pads": pads, "axes": axes})["y"], naive_pad(x, pads, mode, axes))
    assert_native(model, target)
    with pytest.raises(gk.InputError, match=r"Pad 'y'.*remove more than"):
        model.run({"x": normal(2, 2, 2), "pads": [-2, 0, -1, 0], "axes": [0, 1]})
    with pytest.raises(gk.InputError, match="Pad 'y': the index 3 is out of range"):
        model.run({"x": normal(2, 2, 2), "pads": [1, 1, 1, 1], "axes": [0, 3]})


@pytest.mark.parametrize("mode", MODES)
def test_constant_pads(target, mode):
    x, pads = normal(2, 5, 19), [0, -1, 3, 0, 6, 2]
    actual = run_node(target, "Pad", x, Const(pads), mode=mode, symbolic=True)
    assert_close(actual, naive_pad(x, pads, mode, range(3)))


def test_the_fill_value(target):
    assert run_node(target, "Pad", np.float32([1]), opset=2, pads=[1, 0], value=5.0).tolist() == [5, 1]
    assert run_node(target, "Pad", np.int8([1]), Const([0, 1]), np.int8([-7])).tolist() == [1, -7]
    assert run_node(target, "Pad", np.array(["a"], object), Const([0, 1])).tolist() == ["a", ""]


def test_an_empty_axis_can_be_padded_only_with_a_constant(target):
    assert run_node(target, "Pad", normal(0), [1, 1], symbolic=True).tolist() == [0, 0]
    with pytest.raises(gk.InputError, match="nothing is left"):
        run_node(target, "Pad", normal(0), [1, 1], mode="edge")


def test_center_crop_pad_puts_the_odd_element_at_the_end(target):
    graph = "(int64[N, M] x, int64[1] shape) => (y) { y = CenterCropPad<axes = [-1]>(x, shape) }"
    model = gk.compile(parse(graph), target=target)
    for length, expected in [(1, [2]), (2, [2, 3]), (4, [1, 2, 3, 4]), (7, [0, 1, 2, 3, 4, 0, 0]), (0, [])]:
        assert model.run({"x": [[1, 2, 3, 4]], "shape": [length]})["y"].tolist() == [expected]


def test_tile_with_fed_repeats(target):
    graph = "(float[N, M] x, int64[2] repeats) => (y) { y = Tile(x, repeats) }"
    model = gk.compile(parse(graph), target=target)
    for shape, repeats in [((2, 3), [2, 7]), ((1, 20), [3, 1]), ((2, 2), [0, 1]), ((0, 2), [2, 2])]:
        x = normal(*shape)
        assert_close(model.run({"x": x, "repeats": repeats})["y"], np.tile(x, repeats))
    assert_native(model, target)


@pytest.mark.parametrize(("upper", "function"), [(1, np.triu), (0, np.tril)])
def test_trilu(target, upper, function):
    graph = f"(float[B, N, M] x, int64 k) => (y) {{ y = Trilu<upper = {upper}>(x, k) }}"
    model = gk.compile(parse(graph), target=target)
    x = np.full((2, 3, 5), np.nan, np.float32)
    for k in (-9, -1, 0, 2, 9):
        assert_close(model.run({"x": x, "k": k})["y"], function(x, k))


def test_eye_like(target):
    assert_close(run_node(target, "EyeLike", normal(3, 4), symbolic=True), np.eye(3, 4, dtype=np.float32))
    assert_close(run_node(target, "EyeLike", normal(3, 2), k=-1, dtype=9), np.eye(3, 2, -1, dtype=bool))


@pytest.mark.parametrize(
    ("op_type", "inputs", "message"),
    [
        ("Pad", [normal(2, 2), Const([1, 1])], "needs two for each padded axis"),
        ("Pad", [normal(2, 2), Const([1, 1]), None, Const([0, 1])], "not as many axes"),
        ("Pad", [normal(2), Const([1, 1]), normal(2)], "must be a single value"),
        ("Tile", [normal(2, 2), Const([2])], "'repeats' has 1 values"),
        ("Tile", [normal(2), Const([-1])], "must not be negative"),
        ("Trilu", [normal(2)], "must hold matrices"),
    ],
)
def test_refusals(op_type, inputs, message):
    with pytest.raises(gk.ModelError, match=f"{op_type} 'node'.*{message}"):
        run_node("ref", op_type, *inputs)
