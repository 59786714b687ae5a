"""Products of bytes, of quantised blocks and of 16-bit floats, against NumPy's arithmetic."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import assert_close, normal, parse
from support.native import Checked, between_guard_pages
from support.processors import each_microkernel
from support.quantized import gemms, nbits_model, random_codes, relative_error

import graphkiln as gk

ROWS = 0, 1, 2, 7, 45


@pytest.fixture
def processor(request, monkeypatch):
    return request.param.choose(monkeypatch)


def on_each_microkernel(lhs, rhs):
    rows = each_microkernel(lambda row: (row.lhs, row.rhs) == (lhs, rhs))
    return pytest.mark.parametrize("processor", rows, indirect=True)


on_each_byte_microkernel = pytest.mark.parametrize(
    "processor", each_microkernel(lambda row: row.lhs in ("uint8", "int8")), indirect=True
)
on_each_block_microkernel = pytest.mark.parametrize(
    "processor",
    each_microkernel(lambda row: row.takes_codes),
    indirect=True,
)


def result(model, x):
    return model.run({"x": between_guard_pages(x, at_end=True)})["y"]


@on_each_byte_microkernel
def test_sums_of_bytes_never_saturate(processor):
    """The depth is odd, and longer than KC. Padded to whole words, it also suits a matrix product."""
    depth, weights = 6005, random_codes(np.int8, 6005, 21)
    weights[:, :3] = -128, 127, -1
    source = parse(f"(uint8[m, {depth}] x) => (y) {{ y = MatMulInteger(x, w) }}", w=weights)
    assert [kernel.rhs.dtype for kernel in gemms(source)] == [np.int8]
    model = gk.compile(source)
    for rows in ROWS:
        x = random_codes(np.uint8, rows, depth)
        x[:1] = 255
        assert_close(result(model, x), x.astype(np.int32) @ weights.astype(np.int32))


@on_each_byte_microkernel
@pytest.mark.parametrize(
    "pair", [(64, 64), (-64, -64), (127, -128), (127, 1), (127, 2), (-128, -1), (-65, -64)]
)
def test_pairs_of_weights_on_either_side_of_saturating(processor, pair):
    weights = np.zeros((8, 19), np.int8)
    weights[2:4, 17] = pair
    model = gk.compile(parse("(uint8[m, 8] x) => (y) { y = MatMulInteger(x, w) }", w=weights))
    x = np.full((3, 8), 255, np.uint8)
    assert_close(result(model, x), x.astype(np.int32) @ weights.astype(np.int32))


@on_each_byte_microkernel
def test_pairs_of_activations_on_either_side_of_saturating(processor):
    """One pair in each call is large, in every row of a tile and at every step in turn."""
    weights = np.tile(np.int8([-128, 127, 3]), (76, 7))
    model = gk.compile(parse("(uint8[m, 76] x) => (y) { y = MatMulInteger(x, w) }", w=weights))
    for pair in (128, 128), (255, 1), (129, 128), (2, 255), (255, 255):
        for at in range(38):
            x = random_codes(np.uint8, 7, 76) // 2
            x[at % 7, 2 * at : 2 * at + 2] = pair
            assert_close(result(model, x), x.astype(np.int32) @ weights.astype(np.int32))


@on_each_byte_microkernel
def test_groups_whose_channels_are_a_single_step(processor):
    """The steps of a row of the window then lie a whole pixel apart."""
    graph = "(uint8[n, 12, 6, 40] x) => (y) { y = ConvInteger<group = 3>(x, filters) }"
    model = Checked(parse(graph, filters=random_codes(np.int8, 15, 4, 2, 5)))
    model.run({"x": random_codes(np.uint8, 2, 12, 6, 40)})


@on_each_block_microkernel
@pytest.mark.parametrize(("bits", "size"), [(4, 32), (4, 256), (2, 256)])
def test_the_largest_codes_times_the_largest_activations(processor, bits, size):
    attributes = f"K = 512, N = 3, bits = {bits}, block_size = {size}, accuracy_level = 4"
    graph = f"(float[m, 512] x) => (y) {{ y = com.microsoft.MatMulNBits<{attributes}>(x, w, s) }}"
    codes = np.full((3, 512 // size, size * bits // 8), 255, np.uint8)
    model = gk.compile(parse(graph, w=codes, s=np.ones(codes.shape[:2], np.float32)))
    x = np.float32([[127] * 512, [-127] * 512])
    assert_close(result(model, x), x[:, :3] * 512 * (2 ** (bits - 1) - 1))


@on_each_byte_microkernel
def test_a_convolution_of_bytes_with_extreme_zero_points(processor):
    graph = """(int8[n, 10, h, w] x, int8 zero) => (y) {
        y = ConvInteger<group = 2, pads = [1, 2, 0, 1], strides = [1, 2]>(x, filters, zero, zeros)
    }"""
    filters, zeros = random_codes(np.uint8, 6, 5, 2, 3), np.uint8([255, 0, 128, 1, 254, 7])
    filters[:2] = [[[[0]]], [[[255]]]]
    source = parse(graph, filters=filters, zeros=zeros)
    assert [kernel.rhs.dtype for kernel in gemms(source)] == [np.int8]
    model = Checked(source)
    for zero, x in (-128, np.full((1, 10, 3, 3), 127, np.int8)), (127, random_codes(np.int8, 2, 10, 5, 9)):
        model.run({"x": x, "zero": np.array(zero, np.int8)})


def check_blocks(K, N, bits, size, level, zero_points, scale_type=np.float32):
    """Whole numbers with a 127 in each block survive the rounding to bytes, so any level must be exact."""
    source, weights = nbits_model(K, N, bits, size, level, zero_points, scale_type)
    assert [kernel.blocks.in_bytes for kernel in gemms(source)] == [level == 4]
    model = gk.compile(source)
    for rows in ROWS:
        x = random_codes(np.int8, rows, K).clip(-127).astype(np.float32)
        x[:, ::size], x[1:2], x[2:3] = -127, 127, 0
        assert_close(result(model, x), (x @ weights).astype(np.float32), atol=1e-3 * K**0.5)
    x = normal(3, K)
    assert relative_error(result(model, x), np.float32(x @ weights)) < (1e-2 if level == 4 else 1e-5)
    x[1, -1] = np.nan
    assert np.isnan(result(model, x)).mean(1).tolist() == [0, 1, 0]
    return gemms(source)[0].blocks


@pytest.mark.parametrize(
    ("K", "bits", "zero_points", "per_step"),
    [(192, 4, None, 2), (64, 8, None, 2), (96, 4, None, 1), (64, 4, "packed", 1)],
)
@on_each_block_microkernel
def test_scales_that_fit_bfloat16_share_a_word(processor, K, bits, zero_points, per_step):
    assert check_blocks(K, 37, bits, 32, 4, zero_points, bfloat16).per_step == per_step


@pytest.mark.parametrize(("bits", "level", "zeros"), [(4, 4, None), (8, 4, "packed"), (4, 0, "packed")])
@on_each_block_microkernel
def test_blocks_on_every_processor(processor, bits, level, zeros):
    check_blocks(77, 19, bits, 32, level, zeros)


@pytest.mark.parametrize(("bits", "size"), [(2, 16), (4, 16), (4, 24), (8, 8), (8, 48)])
@on_each_block_microkernel
def test_blocks_that_fill_few_vectors_or_none(processor, bits, size):
    check_blocks(3 * size, 11, bits, size, 4, None)


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (8, "packed")])
@on_each_block_microkernel
def test_a_row_meets_blocks_with_the_same_bits_in_any_company(processor, bits, zeros):
    model, x = gk.compile(nbits_model(128, 21, bits, 32, 4, zeros, np.float32)[0]), normal(19, 128)
    together = result(model, x)
    for rows in range(1, 10):
        assert result(model, x[-rows:]).tobytes() == together[-rows:].tobytes()


@pytest.mark.parametrize(
    ("K", "N", "bits", "size", "level", "zeros"),
    [
        (16, 1, 4, 16, 4, "float"),
        (2113, 67, 4, 64, 4, "packed"),
        (129, 33, 8, 128, 1, None),
        (5, 3, 8, 256, 4, None),
        (256, 5, 2, 256, 3, "float"),
    ],
)
def test_blocks_of_every_size(K, N, bits, size, level, zeros):
    check_blocks(K, N, bits, size, level, zeros)


@on_each_microkernel("bfloat16", "bfloat16")
def test_bfloat16_operands_are_summed_in_float32(processor):
    weights = normal(1031, 21)
    model = gk.compile(parse("(float[m, 1031] x) => (y) { y = MatMul(x, w) }", w=weights), precision="bf16")
    for x in (normal(rows, 1031) for rows in ROWS):
        expected = x.astype(bfloat16).astype(float) @ weights.astype(bfloat16).astype(float)
        assert_close(result(model, x), np.float32(expected), atol=2e-4)


@on_each_microkernel("float32", "float16")
def test_float16_weights_keep_their_largest_and_their_subnormal_values(processor):
    weights = normal(9, 21)
    weights[:, :2] = 65504, 2.0**-24
    model = gk.compile(parse("(float[m, 9] x) => (y) { y = MatMul(x, w) }", w=weights), precision="fp16")
    for x in (abs(normal(rows, 9)) for rows in ROWS):
        expected = np.float32(x.astype(float) @ weights.astype(np.float16))
        assert_close(result(model, x), expected)
        assert_close(result(model, x)[:, 1], expected[:, 1], atol=0)
