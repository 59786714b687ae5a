import itertools

import ml_dtypes
import numpy as np
import pytest
from support import Const, assert_close, assert_native, node_model, normal, run_node
from support.sliding import AUTO_PADS, inside, placement, random_attributes, spans, taps_at

import graphkiln as gk


def naive_conv(x, weights, bias=None, *, group=1, strides, dilations, **padding):
    image, (maps, channels, *window) = x.shape[2:], weights.shape
    before, _, counts = placement(image, window, strides, dilations, **padding)
    out = np.zeros((len(x), maps, *counts))
    for position in np.ndindex(counts):
        for tap, pixel in taps_at(position, window, before, strides, dilations):
            for m in range(maps if inside(pixel, image) else 0):
                first = m // (maps // group) * channels
                pixels = x[:, first : first + channels, *pixel].astype(float)
                out[:, m, *position] += pixels @ weights[m, :, *tap].astype(float)
    return out if bias is None else out + bias.astype(float).reshape(-1, *[1] * len(image))


def naive_conv_transpose(
    x, weights, bias, *, group, strides, dilations, output_padding, pads=None, auto_pad="", output_shape=None
):
    rank, (channels, maps, *window) = len(strides), weights.shape
    whole = (np.array(x.shape[2:]) - 1) * strides + spans(window, dilations) + output_padding
    before, after = np.reshape(pads or [0] * 2 * rank, (2, rank))
    image = whole - before - after
    if output_shape or auto_pad.startswith("SAME"):
        image = np.array(output_shape or np.multiply(x.shape[2:], strides))
        excess = np.maximum(whole - image, 0)
        before = excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2
    out = np.zeros((len(x), group * maps, *image))
    for position in np.ndindex(x.shape[2:]):
        for tap, pixel in taps_at(position, window, before, strides, dilations):
            for c in range(channels if inside(pixel, image) else 0):
                first = c // (channels // group) * maps
                out[:, first : first + maps, *pixel] += np.outer(x[:, c, *position], weights[c, :, *tap])
    return out + bias.reshape(-1, *[1] * rank)


def random_image(rng, window, dilations):
    """Large enough for one window, and small enough for the naive loops."""
    return np.add(spans(window, dilations), rng.integers(0, 12 // len(window) - 1, len(window))).tolist()


@pytest.mark.parametrize("auto_pad", AUTO_PADS)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_conv_compiles_once_for_every_image(target, rank, auto_pad):
    rng = np.random.default_rng([rank, AUTO_PADS.index(auto_pad)])
    group, channels, maps = (int(rng.choice(options)) for options in ([1, 1, 3], [1, 2, 9], [1, 2, 5, 17]))
    window = rng.integers(1, 4, rank).tolist()
    attributes = random_attributes(rng, rank, auto_pad) | {"group": group}
    weights, bias = normal(group * maps, channels, *window), normal(group * maps)
    example = normal(1, group * channels, *window)
    proto, _ = node_model("Conv", example, Const(weights), Const(bias), symbolic=True, **attributes)
    model = gk.compile(proto, target=target)
    for batch in (1, 0, 3):
        x = normal(batch, group * channels, *random_image(rng, window, attributes["dilations"]))
        expected = naive_conv(x, weights, bias, **attributes)
        assert_close(model.run({"x0": x})["y0"], expected.astype(np.float32))
    assert_native(model, target)


@pytest.mark.parametrize("auto_pad", AUTO_PADS)
def test_conv_compiles_once_for_every_kernel(target, auto_pad):
    rng = np.random.default_rng(AUTO_PADS.index(auto_pad))
    attributes = random_attributes(rng, 2, auto_pad) | {"group": int(rng.integers(1, 3))}
    proto, _ = node_model("Conv", *[normal(2, 2, 2, 2)] * 2, normal(2), symbolic=True, **attributes)
    model = gk.compile(proto, target=target)
    for channels, maps, *window in rng.integers(1, 5, (6, 4)).tolist():
        x = normal(2, channels * attributes["group"], *random_image(rng, window, attributes["dilations"]))
        weights = normal(maps * attributes["group"], channels, *window)
        bias = normal(len(weights))
        expected = naive_conv(x, weights, bias, **attributes)
        assert_close(model.run({"x0": x, "x1": weights, "x2": bias})["y0"], expected.astype(np.float32))
    assert_native(model, target)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_conv_keeps_the_type(target, dtype):
    x, weights, bias = (normal(*shape, dtype=dtype) for shape in ([2, 40, 6], [5, 40, 3], [5]))
    attributes = {"strides": [1], "dilations": [1], "pads": [2, 0]}
    result = run_node(target, "Conv", x, Const(weights), Const(bias), **attributes)
    assert_close(result, naive_conv(x, weights, bias, **attributes).astype(dtype))


@pytest.mark.parametrize(("x_type", "w_type"), list(itertools.product([np.int8, np.uint8], repeat=2)))
def test_conv_integer_is_exact_and_pads_with_the_zero_point(target, x_type, w_type):
    rng = np.random.default_rng(0)

    def extreme(dtype, *shape):
        return rng.choice([np.iinfo(dtype).min, 3, np.iinfo(dtype).max], shape).astype(dtype)

    weights, w_zero = extreme(w_type, 6, 150, 3, 2), extreme(w_type, 6)
    attributes = {"group": 2, "strides": [2, 1], "dilations": [1, 2], "auto_pad": "SAME_LOWER"}
    inputs = extreme(x_type, 1, 300, 1, 1), Const(weights), x_type(0), Const(w_zero)
    model = gk.compile(node_model("ConvInteger", *inputs, symbolic=True, **attributes)[0], target=target)
    for x_zero, image in [(np.iinfo(x_type).min, (4, 5)), (np.iinfo(x_type).max, (1, 2)), (7, (5, 3))]:
        x = extreme(x_type, 2, 300, *image)
        centred = x.astype(int) - x_zero, weights.astype(int) - w_zero.reshape(-1, 1, 1, 1)
        result = model.run({"x0": x, "x2": np.array(x_zero, x_type)})["y0"]
        assert_close(result, naive_conv(*centred, **attributes).astype(np.int32))
    assert_native(model, target)


@pytest.mark.parametrize("auto_pad", AUTO_PADS)
@pytest.mark.parametrize(("rank", "fed_weights"), [(1, True), (2, False), (3, False)])
def test_conv_transpose_compiles_once(target, rank, fed_weights, auto_pad):
    rng = np.random.default_rng([rank, AUTO_PADS.index(auto_pad)])
    group, channels, maps = rng.integers(1, 4, 3).tolist()
    attributes = random_attributes(rng, rank, auto_pad) | {"group": group}
    attributes["output_padding"] = rng.integers(attributes["strides"]).tolist()
    weights, bias = normal(group * channels, maps, *rng.integers(1, 4, rank)), normal(group * maps)
    inputs = weights, weights if fed_weights else Const(weights), Const(bias)
    model = gk.compile(node_model("ConvTranspose", *inputs, symbolic=True, **attributes)[0], target=target)
    for batch in (2, 0, 1):
        feeds = {"x0": normal(batch, group * channels, *rng.integers(4, 5 + 6 // rank, rank))}
        if fed_weights:
            weights = feeds["x1"] = normal(*weights.shape[:2], *rng.integers(2, 7, rank))
        expected = naive_conv_transpose(feeds["x0"], weights, bias, **attributes)
        assert_close(model.run(feeds)["y0"], expected.astype(np.float32))
    assert_native(model, target)


@pytest.mark.parametrize("output_shape", [[6, 7], [10, 3]])
def test_conv_transpose_crops_or_extends_to_the_output_shape(target, output_shape):
    x, weights, bias = normal(1, 2, 4, 3), normal(2, 3, 3, 2), normal(3)
    attributes = {"group": 1, "strides": [2, 3], "dilations": [1, 1], "output_padding": [0, 0]}
    attributes["output_shape"] = output_shape
    result = run_node(target, "ConvTranspose", x, Const(weights), Const(bias), **attributes)
    assert_close(result, naive_conv_transpose(x, weights, bias, **attributes).astype(np.float32))


def test_causal_conv_gives_the_same_in_chunks_as_at_once(target):
    x, weights, state = normal(2, 5, 9), normal(5, 1, 3), np.zeros((2, 5, 4), np.float32)
    inputs = x, Const(weights), None, state
    proto, _ = node_model("CausalConvWithState", *inputs, outputs=2, opset=29, symbolic=True, dilation=2)
    model, parts = gk.compile(proto, target=target), []
    for chunk in np.split(x, [1, 1, 7], axis=2):
        part, state = model.run({"x0": chunk, "x3": state}).values()
        parts.append(part)
    expected = naive_conv(x, weights, group=5, strides=[1], dilations=[2], pads=[4, 0])
    assert_close(np.concatenate(parts, 2), expected.astype(np.float32))
    assert_native(model, target)


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    ("attributes", "complaint"),
    [
        ({"strides": [1, 1, 1]}, r"'strides' is \[1, 1, 1\], but must have length 2 .*\[1, 4, 5, 5\]"),
        ({"dilations": [2]}, "'dilations' .* length 2"),
        ({"pads": [1, 1]}, "'pads' .* length 4"),
        ({"kernel_shape": [3]}, "'kernel_shape' .* length 2"),
        ({"kernel_shape": [3, 2]}, r"'kernel_shape' is \[3, 2\], but the weights"),
        ({"strides": [0, 1]}, "at least 1"),
        ({"pads": [0, -1, 0, 0]}, "at least 0"),
        ({"pads": [0, 1, 0, 0], "auto_pad": "SAME_UPPER"}, "cannot be combined"),
        ({"group": 0}, "'group' is 0"),
        ({"group": 3}, "3 groups cannot share"),
    ],
)
def test_bad_attributes_are_refused(op_type, attributes, complaint):
    proto, _ = node_model(op_type, normal(1, 4, 5, 5), Const(normal(4, 4, 3, 3)), **attributes)
    with pytest.raises(gk.ModelError, match=f"{op_type} 'node': .*{complaint}"):
        gk.compile(proto, target="ref")


@pytest.mark.parametrize(("shape", "complaint"), [((1, 3, 9), "take 2 channels"), ((1, 2, 2), "is larger")])
def test_an_image_that_does_not_suit_the_weights_is_refused(shape, complaint):
    proto, _ = node_model("Conv", normal(*shape), Const(normal(4, 2, 5)), symbolic=True)
    model = gk.compile(proto, target="ref")
    with pytest.raises(gk.InputError, match=f"Conv 'node': .*{complaint}"):
        model.run({"x0": normal(*shape)})


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("op_type", "dtype", "attributes", "complaint"),
    [
        ("Conv", np.float32, {}, "is larger"),
        ("Conv", np.float32, {"strides": [1, 3], "auto_pad": "VALID"}, "is larger"),
        ("Conv", np.float32, {"dilations": [1, 2], "pads": [0, 1, 0, 1]}, "is larger"),
        ("ConvInteger", np.uint8, {"strides": [2, 2]}, "is larger"),
        ("FusedConv", np.float32, {"activation": "Relu", "domain": "com.microsoft"}, "is larger"),
        ("ConvTranspose", np.float32, {"pads": [0, 2, 0, 2]}, "leaves no pixel"),
    ],
)
def test_an_image_that_gives_no_pixel_is_refused(target, symbolic, op_type, dtype, attributes, complaint):
    x, weights = np.ones((1, 2, 5, 2), dtype), Const(np.ones((2, 2, 3, 3)), dtype)
    with pytest.raises(
        gk.InputError if symbolic else gk.ModelError, match=f"{op_type} 'node': .*{complaint}"
    ):
        run_node(target, op_type, x, weights, symbolic=symbolic, **attributes)
