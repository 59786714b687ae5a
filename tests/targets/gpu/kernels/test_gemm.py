"""Matrix products and convolutions."""

from dataclasses import replace

import numpy as np
import pytest
from support import assert_close, normal, parse
from support.gpu import OnGpu, gpu_plan, unbuilt
from support.plans import kinds, launches
from support.quantized import nbits_model, random_codes, relative_error, residual_network
from targets.cpu.kernels.test_gemm import CONVOLUTIONS, TRANSPOSED

import graphkiln as gk
from graphkiln.targets.gpu.codegen import partials
from graphkiln.targets.gpu.target import ARCHS, Tile

pytestmark = pytest.mark.usefixtures("gpu")


def product_of(element="float"):
    return parse(f"({element}[m, k] x, {element}[k, n] w) => (y) {{ y = MatMul(x, w) }}")


@pytest.mark.parametrize("element", ["float", "double", "int32"])
def test_a_product_of_any_sizes(element):
    OnGpu(product_of(element)).sweep(m=[1, 67], k=[0, 35 if element == "float" else 3], n=[33])


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
@pytest.mark.parametrize(("depth", "columns"), [(1, 5), (96, 32), (77, 45)])
def test_packed_weights_with_an_epilogue(precision, depth, columns):
    inputs = f"float[m, {depth}] x, float[m, {columns}] r"
    graph = f"({inputs}) => (y) {{ p = Gemm(x, w, c) s = Add(p, r) y = Relu(s) }}"
    OnGpu(parse(graph, w=normal(depth, columns), c=normal(columns)), precision).sweep(m=[0, 1, 67])


@pytest.mark.parametrize("tile", ARCHS["sm_90"].gemm_tiles, ids=str)
def test_every_tile(tile, only_schedules):
    only_schedules(tile)
    OnGpu(product_of(), "fp16").sweep(m=[tile.rows + 1], k=[tile.k + 3], n=[tile.columns + 5])
    OnGpu(product_of(), "fp16").sweep(m=[2], k=[24], n=[16])


@pytest.mark.parametrize("tile", [Tile(16, 16, 16, 4, 2), Tile(1, 4, 16, 4, 1)], ids=str)
@pytest.mark.parametrize("parts", [2, 8])
def test_programs_that_share_k(tile, parts, only_schedules):
    """With 40 elements, some programs get no step at all."""
    only_schedules(tile, parts)
    graph = "(float[m, k] x, float[k, n] w, float[n] c) => (y) { p = Gemm(x, w, c) y = Relu(p) }"
    model = OnGpu(parse(graph), atol=1e-4)
    for k in 0, 40, 150:
        feeds = {"x": normal(tile.rows + 1, k), "w": normal(k, 19), "c": normal(19)}
        np.testing.assert_array_equal(model.run(feeds)["y"], model.run(feeds)["y"])
    assert only_schedules.launched == {parts}


def test_a_sum_with_too_many_tiles_for_the_scratch_memory_is_not_shared(only_schedules, monkeypatch):
    only_schedules(Tile(16, 16, 16, 4, 2), 2)
    monkeypatch.setattr(partials, "SCRATCH_BYTES", 4 * (partials.SCRATCH_COUNTERS + 2 * 2 * 16 * 16))
    model = OnGpu(product_of(), atol=1e-4)
    for rows, parts in (32, 2), (33, 1):
        only_schedules.launched.clear()
        model.at(m=rows, k=70, n=16)
        assert only_schedules.launched == {parts}


def test_each_launch_takes_a_tile_that_suits_its_rows():
    arch, source = (
        ARCHS["sm_90"],
        parse("(float[m, 2048] x) => (y) { y = MatMul(x, w) }", w=normal(2048, 1024)),
    )
    schedules = [
        version.schedule for version in unbuilt(launches(gpu_plan(source, "fp16"))[-1].kernel, "fp16")
    ]
    few = min(schedules, key=lambda each: each.cycles(arch, lambda _: 1))
    many = min(schedules, key=lambda each: each.cycles(arch, lambda _: 8192))
    assert few.tile.rows <= 16 and many.tile.rows >= 128 and many.parts == 1


@pytest.mark.parametrize(
    ("m", "k", "n"), [(196, 1024, 256), (49, 2048, 512), (128, 384, 384), (784, 128, 512)]
)
def test_a_small_gemm_has_a_program_for_every_sm(m, k, n):
    source = parse(f"(float[{m}, {k}] x) => (y) {{ y = MatMul(x, w) }}", w=normal(k, n))
    (schedule,) = {
        version.schedule for version in unbuilt(launches(gpu_plan(source, "fp16"))[-1].kernel, "fp16")
    }
    assert schedule.tiles * schedule.parts >= ARCHS["sm_90"].sms


def test_transposed_operands_are_read_where_they_lie():
    assert kinds(gpu_plan(parse(TRANSPOSED))) == ["matmul"]
    OnGpu(parse(TRANSPOSED)).sweep(b=[0, 3], m=[11], k=[1, 5], n=[21])


def test_what_lies_beside_a_row_stays_out_of_it():
    x, w = normal(9, 5), normal(5, 21)
    x[4, 2], w[3, 20] = np.nan, np.inf
    assert np.isfinite(OnGpu(product_of()).run({"x": x, "w": w})["y"]).sum() == 8 * 20


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", [*CONVOLUTIONS, "whole blocks"])
def test_convolutions(name, precision):
    shape, groups, attributes = CONVOLUTIONS.get(name, ((5, 64, 1, 2), 1, "pads = [0, 1, 0, 1]"))
    graph = f"""(float[n, {shape[1] * groups}, h, w] x) => (y) {{
        y = Conv<group = {groups}, {attributes}>(x, weights, bias)
    }}"""
    model = OnGpu(parse(graph, weights=normal(*shape), bias=normal(shape[0])), precision, atol=1e-4)
    model.sweep(n=[2], h=[1, 5], w=[7])


def test_an_empty_image_that_is_padded_to_the_size_of_the_window():
    graph = "(float[n, 9, h, w] x) => (y) { y = Conv<pads = [2, 1, 2, 2]>(x, weights, bias) }"
    OnGpu(parse(graph, weights=normal(5, 9, 3, 3), bias=normal(5)), atol=1e-4).sweep(n=[2], h=[0], w=[7])


def test_a_convolution_whose_weights_are_fed():
    graph = '(float[2, c, w] x, float[m, c, t] k) => (y) { y = Conv<auto_pad = "SAME_UPPER">(x, k) }'
    OnGpu(parse(graph), atol=1e-4).sweep(c=[0, 9], w=[11], m=[19], t=[1, 4])


def test_what_a_product_reads_is_stored_only_in_half_precision():
    plan = gpu_plan(residual_network(), "fp16")
    gemms = [launch.kernel for launch in launches(plan) if launch.kernel.kind in ("conv", "matmul")]
    assert {(kernel.lhs.dtype.name, kernel.rhs.dtype.name) for kernel in gemms} == {("float16",) * 2}
    assert kinds(plan)[1:] == ["conv", "reduce", "conv", "conv", "reduce", "matmul"]


def test_weights_beyond_the_range_of_float16_are_not_rounded():
    model = parse("(float[m, 9] x) => (y) { y = MatMul(x, w) }", w=normal(9, 5) * 1e6)
    assert relative_error(*(OnGpu(model, p).at(m=3)["y"] for p in ("fp16", "fp32"))) < 1e-6


def test_sums_of_bytes_are_exact():
    weights, x = random_codes(np.int8, 263, 21), random_codes(np.uint8, 3, 263)
    weights[:, :3], x[0], x[1] = (-128, 127, -1), 255, 0
    source = parse("(uint8[m, 263] x) => (y) { y = MatMulInteger(x, w) }", w=weights)
    assert launches(gpu_plan(source))[-1].kernel.rhs.dtype == np.int8
    assert_close(OnGpu(source).run({"x": x})["y"], x.astype(np.int32) @ weights.astype(np.int32))


def test_a_gpu_without_matrix_units(monkeypatch, empty_cache):
    for name, arch in ARCHS.items():
        monkeypatch.setitem(ARCHS, name, replace(arch, matrix_types=()))
    source = parse("(uint8[m, 9] x) => (y) { y = MatMulInteger(x, w) }", w=random_codes(np.int8, 9, 21))
    OnGpu(source).run({"x": random_codes(np.uint8, 19, 9)})
    OnGpu(product_of(), "fp16").sweep(m=[67], k=[19], n=[33])


@pytest.mark.parametrize("left", [np.uint8, np.int8])
@pytest.mark.parametrize("right", [np.uint8, np.int8])
def test_two_activations_multiply_as_bytes(left, right):
    x, w = random_codes(left, 2, 19, 37), random_codes(right, 2, 37, 21)
    inputs = f"{x.dtype}[b, m, k] x, {w.dtype}[b, k, n] w"
    source = parse(f"({inputs}) => (y) {{ y = MatMulInteger(x, w, a, b) }}", a=left(3), b=right(100))
    (gemm,) = (launch.kernel for launch in launches(gpu_plan(source)) if launch.kernel.kind == "matmul")
    assert (gemm.lhs.dtype, gemm.rhs.dtype) == (np.uint8, np.int8)
    assert_close(OnGpu(source).run({"x": x, "w": w})["y"], (np.int32(x) - 3) @ (np.int32(w) - 100))


@pytest.mark.parametrize(
    ("K", "N", "bits", "size", "level", "zeros"),
    [
        (77, 67, 4, 32, 4, None),
        (77, 19, 4, 16, 0, "packed"),
        (129, 3, 8, 128, 4, "packed"),
        (256, 5, 2, 256, 1, "float"),
    ],
)
@pytest.mark.parametrize("tile", [Tile(16, 32, 64, 4, 2), Tile(1, 16, 64, 4, 1)], ids=str)
def test_weights_that_stay_in_blocks(K, N, bits, size, level, zeros, tile, only_schedules):
    """The lhs is never rounded to bytes, so any level must be exact."""
    only_schedules(tile)
    source, weights = nbits_model(K, N, bits, size, level, zeros)
    assert launches(gpu_plan(source))[-1].kernel.blocks.bits == bits
    x = normal(3, K)
    for precision, error in ("fp32", 1e-6), ("fp16", 1e-3):
        y = gk.compile(source, target="gpu", precision=precision).run({"x": x})["y"]
        assert relative_error(y, np.float32(x @ weights)) < error
