import itertools

import numpy as np
import pytest
from support import Const, assert_close, node_model, normal, onnxruntime_outputs, parse, run, run_node

import graphkiln as gk

TRANSFORMATIONS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
FILTERS = [
    *({"nearest_mode": mode} for mode in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")),
    {"mode": "linear"},
    {"mode": "cubic"},
    {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
]


def scales(*factors):
    return np.float32([1, 1, *factors])


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("attributes", FILTERS, ids=lambda given: "-".join(map(str, given.values())))
def test_every_mode_agrees_with_onnxruntime(transformation, attributes):
    attributes = {**attributes, "coordinate_transformation_mode": transformation}
    for factors in ((2, 3), (0.63, 1.75), (0.25, 1)):
        model, feeds = node_model("Resize", normal(2, 3, 7, 10), None, Const(scales(*factors)), **attributes)
        assert_close(*run(model, feeds, "ref"), *onnxruntime_outputs(model, feeds))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_new_scales_and_images_compile_nothing(target, mode):
    x = normal(1, 2, 4, 5)
    model, _ = node_model("Resize", x, None, np.float32([1, 1]), axes=[2, 3], mode=mode, symbolic=True)
    compiled = gk.compile(model, target=target)
    for shape, factors in itertools.product([(1, 2, 4, 5), (2, 1, 10, 19)], [(2, 2), (0.7, 1.3), (1, 0.5)]):
        feeds = {"x0": normal(*shape), "x2": np.float32(factors)}
        assert_close(compiled.run(feeds)["y0"], *onnxruntime_outputs(model, feeds))
    assert compiled.stats.compilations == 1


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialias_with_sizes_that_change(target, mode):
    x = normal(1, 2, 23, 17)
    attributes = {"axes": [2, 3], "mode": mode, "antialias": 1, "exclude_outside": 1}
    model, _ = node_model("Resize", x, None, None, [1, 1], **attributes)
    compiled = gk.compile(model, target=target)
    for sizes in ([5, 6], [22, 30], [1, 2]):
        feeds = {"x0": x, "x3": np.array(sizes)}
        assert_close(compiled.run(feeds)["y0"], *onnxruntime_outputs(model, feeds))
    assert compiled.stats.compilations == 1


def test_whole_scales_keep_the_shape_a_function_of_the_input(target):
    model = parse("(float[N,3,H,W] x) => (y) { y = Resize(x, , scales) }", scales=scales(2, 3))
    compiled = gk.compile(model, target=target)
    for shape in ((1, 3, 4, 5), (2, 3, 1, 17), (0, 3, 2, 2)):
        x = normal(*shape)
        assert_close(compiled.run({"x": x})["y"], x.repeat(2, 2).repeat(3, 3))
    assert compiled.stats.compilations == 1
    assert not any(word in str(gk.parse_onnx(model)).lower() for word in ("bind", "gather"))


def test_computed_scales_leave_the_channels_static():
    text = "(float[1,3,4,4] x, float[2] s) => (y) { all = Concat<axis=0>(ones, s) y = Resize(x, , all) }"
    model = gk.compile(parse(text, ones=np.float32([1, 1])), target="ref")
    assert model.outputs[0].shape[:2] == (1, 3)


@pytest.mark.parametrize(("old", "new"), [(3, 21), (14, 46), (26, 22)])
def test_nearest_positions_are_exact_for_given_sizes(old, new):
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    resized = run_node("ref", "Resize", np.arange(old), None, None, Const([new]), **attributes)
    assert_close(resized, np.arange(new) * old // new)


def test_nearest_positions_follow_a_scale_that_float32_cannot_hold():
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    for tenths in (6, 7, 11, 27):
        resized = run_node("ref", "Resize", np.arange(10), None, np.float32([tenths / 10]), **attributes)
        assert_close(resized, np.arange(tenths) * 10 // tenths)


@pytest.mark.parametrize(("name", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_versions(name, opset, mode):
    for factors in [(2, 2), (1.5, 2.3)] + [(0.6, 0.4)] * (name == "Resize"):
        model, feeds = node_model(name, normal(1, 2, 5, 9), scales(*factors), mode=mode, opset=opset)
        assert_close(*run(model, feeds, "ref"), *onnxruntime_outputs(model, feeds))


def test_opset_11_has_empty_tensors_for_what_it_omits():
    empty, attributes = Const([], np.float32), {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}
    model, feeds = node_model(
        "Resize", normal(1, 1, 4, 6), empty, empty, [1, 1, 7, 4], opset=11, **attributes
    )
    assert_close(*run(model, feeds, "ref"), *onnxruntime_outputs(model, feeds))


def test_integers_round_and_saturate(target):
    x = np.uint8([0, 0, 255, 255])
    resized = run_node(target, "Resize", x, None, None, Const([8]), mode="cubic")
    assert_close(resized, np.uint8([0, 0, 0, 58, 197, 255, 255, 255]))


def test_an_infinity_stays_in_its_channel():
    x = np.float32([[1, 3], [np.inf, np.inf]])
    resized = run_node("ref", "Resize", x, None, np.float32([1, 2]), mode="linear")
    assert_close(resized, np.float32([[1, 1.5, 2.5, 3], [np.inf] * 4]))


@pytest.mark.parametrize(
    "operands",
    [
        (None,),
        (Const([2], np.float32),),
        (Const([1, -2], np.float32),),
        (np.float32([1, 0]),),
        (np.float32([1, np.nan]),),
        (None, [2, -1]),
        (np.float32([1, 1]), [2, 2]),
    ],
)
def test_bad_scales_and_sizes_are_refused(operands):
    with pytest.raises(gk.Error, match="Resize 'node'"):
        run_node("ref", "Resize", normal(2, 2), None, *operands)
