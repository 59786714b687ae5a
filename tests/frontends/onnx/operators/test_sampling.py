import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support import Const, assert_close, node_model, normal, onnxruntime_outputs, run, run_node

import graphkiln as gk


def agrees_with_onnxruntime(target, model, *feed_lists):
    compiled = gk.compile(model, target=target)
    for arrays in feed_lists:
        feeds = {spec.name: array for spec, array in zip(compiled.inputs, arrays)}
        assert_close(compiled.run(feeds)["y0"], *onnxruntime_outputs(model, feeds))
    assert compiled.stats.compilations == 1


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample(mode, padding_mode, align_corners):
    calls = [(normal(2, 3, 5, 4), 2 * normal(2, 6, 7, 2)), (normal(1, 1, 2, 9), normal(1, 1, 19, 2))]
    attributes = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    agrees_with_onnxruntime(
        "ref", node_model("GridSample", *calls[0], symbolic=True, **attributes)[0], *calls
    )


def test_grid_sample_of_volumes(target):
    call = normal(2, 2, 3, 4, 5), normal(2, 3, 2, 19, 3)
    agrees_with_onnxruntime(target, node_model("GridSample", *call, symbolic=True)[0], call)


@pytest.mark.parametrize(("padding_mode", "expected"), [("zeros", [0, 0, 0]), ("border", [3, 1, 3])])
def test_grid_sample_far_outside(target, padding_mode, expected):
    grid = np.float32([np.inf, -np.inf, 1e30]).reshape(1, 3, 1)
    sampled = run_node(target, "GridSample", np.float32([[[1, 2, 3]]]), grid, padding_mode=padding_mode)
    assert_close(sampled, np.float32([[expected]]))


@pytest.mark.parametrize("align_corners", [0, 1])
def test_affine_grid_with_sizes_that_change(target, align_corners):
    calls = [(normal(2, 2, 3), np.array([2, 1, 4, 5])), (normal(2, 2, 3), np.array([2, 3, 17, 2]))]
    agrees_with_onnxruntime(
        target, node_model("AffineGrid", *calls[0], align_corners=align_corners)[0], *calls
    )


REGIONS = np.float32([[1, 2, 15, 11], [-6, -5, 4, 7], [12, 8, 40, 30], [3, 3, 3, 3], [5.5, 1.5, 6, 14]])


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(("sampling_ratio", "opset"), [(0, 16), (2, 16), (0, 10)])
def test_roi_align(target, mode, sampling_ratio, opset):
    x, batch = normal(2, 3, 8, 10), np.array([0, 1, 1, 0, 1])
    attributes = {"mode": mode, "sampling_ratio": sampling_ratio, "spatial_scale": 0.5, "opset": opset}
    model, _ = node_model(
        "RoiAlign", x, REGIONS, batch, output_height=2, output_width=3, symbolic=True, **attributes
    )
    agrees_with_onnxruntime(target, model, (x, REGIONS, batch), (x, REGIONS[:0], batch[:0]))


def test_max_roi_pool(target):
    call = normal(2, 3, 8, 10), np.column_stack([np.float32([0, 1, 1, 0, 1]), REGIONS])
    model, _ = node_model("MaxRoiPool", *call, pooled_shape=[2, 3], spatial_scale=0.5, symbolic=True)
    agrees_with_onnxruntime(target, model, call)


@pytest.mark.parametrize(("region", "image"), [([0, 0, 1, 1], 2), ([0, 0, 1e20, 1], 0)])
def test_impossible_regions_are_refused(target, region, image):
    with pytest.raises(gk.InputError, match="RoiAlign 'node'"):
        run_node(target, "RoiAlign", normal(2, 1, 4, 4), np.float32([region]), [image])


def test_deform_conv(target):
    operands = normal(2, 6, 7, 6), normal(4, 3, 3, 2), normal(2, 36, 4, 5), normal(4), normal(2, 18, 4, 5)
    attributes = {"group": 2, "offset_group": 3, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    model, feeds = node_model("DeformConv", *operands, **attributes)
    assert_close(*run(model, feeds, target), *ReferenceEvaluator(model).run(None, feeds))


def test_deform_conv_without_offsets_is_a_convolution():
    x, weights = normal(1, 2, 4, 5, 3), normal(3, 2, 2, 3, 2)
    deformed = run_node("ref", "DeformConv", x, Const(weights), np.zeros((1, 36, 3, 3, 2), np.float32))
    assert_close(deformed, run_node("ref", "Conv", x, Const(weights)))


def test_col2im_with_shapes_that_change(target):
    calls = [
        (normal(2, 12, 9), np.array([6, 6]), np.array([2, 3])),
        (normal(1, 3, 24), np.array([7, 5]), np.array([1, 1])),
    ]
    attributes = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
    agrees_with_onnxruntime(target, node_model("Col2Im", *calls[0], symbolic=True, **attributes)[0], *calls)


def test_col2im_dilates_along_any_number_of_axes(target):
    """ONNX Runtime is no oracle here: unless the image has two axes, it dilates the block twice."""
    columns, image, block = np.float32([[[1, 2], [10, 20], [100, 200]]]), Const([7]), Const([3])
    result = run_node(target, "Col2Im", columns, image, block, strides=[3], dilations=[2], pads=[1, 0])
    assert result.tolist() == [[[0, 10, 2, 100, 20, 0, 200]]]


@pytest.mark.parametrize("op_type", ["DeformConv", "Col2Im"])
def test_a_window_may_be_larger_than_the_image_but_not_than_its_padding(target, op_type):
    """The strides are long enough that a pool would be allowed to overhang."""

    def operands(height):
        if op_type == "Col2Im":
            return normal(2, 18, 1), np.array([height, 2]), np.array([3, 3])
        return normal(2, 2, height, 2), Const(normal(4, 2, 3, 3)), normal(2, 18, 1, 1) / 2

    attributes = {"strides": [3, 3], "pads": [1, 0, 0, 1], "symbolic": True}
    proto, feeds = node_model(op_type, *operands(2), **attributes)
    model = gk.compile(proto, target=target)
    assert_close(model.run(feeds)["y0"], *onnxruntime_outputs(proto, feeds))
    with pytest.raises(gk.InputError, match=f"{op_type} 'node': the window .* is larger than the padded"):
        model.run(node_model(op_type, *operands(1), **attributes)[1])


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("size", [(4, 5), (1, 3)])
def test_crop_and_resize(target, mode, size):
    boxes = np.float32([[0, 0, 1, 1], [0.1, 0.9, 0.7, 0.2], [-0.3, 0.4, 0.6, 1.3], [np.nan, 0, 1, 1]])
    inputs = normal(2, 3, 7, 9), boxes, np.int32([1, 0, 1, 0]), np.int32(size)
    proto, feeds = node_model(
        "CropAndResize", *inputs, domain="com.microsoft", symbolic=True, mode=mode, extrapolation_value=7.0
    )
    assert_close(*run(proto, feeds, target), *onnxruntime_outputs(proto, feeds))
