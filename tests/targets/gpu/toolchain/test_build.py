"""What kernels compile to. None of this needs a GPU."""

from dataclasses import replace

import numpy as np
import pytest
from support import normal, parse
from support.gpu import MATRIX_INSTRUCTIONS, assert_on_matrix_units, compiled, gpu_plan
from support.plans import launches
from support.quantized import nbits_model, random_codes
from targets.cpu.kernels.test_attention import with_boolean_mask

import graphkiln as gk
from graphkiln.targets.gpu.kernels import emit
from graphkiln.targets.gpu.target import ARCHS, Tile
from graphkiln.targets.gpu.toolchain.build import best, build


def linear():
    return parse("(float[m, 256] x) => (y) { y = MatMul(x, w) }", w=normal(256, 256))


def gemms():
    conv = "(float[n, 64, h, w] x) => (y) { y = Conv<pads = [1, 1, 1, 1]>(x, weights) }"
    in_bytes = "(uint8[m, 256] x) => (y) { y = MatMulInteger(x, w) }"
    return {
        "matmul": (linear(), "bf16"),
        "conv": (parse(conv, weights=normal(64, 64, 3, 3)), "fp16"),
        "attention": (with_boolean_mask(), "fp16"),
        "bytes": (parse(in_bytes, w=random_codes(np.int8, 256, 64)), "fp32"),
        "int4": (nbits_model(256, 64, 4, 32)[0], "fp16"),
    }


@pytest.mark.parametrize("arch", MATRIX_INSTRUCTIONS)
@pytest.mark.parametrize("name", gemms())
def test_products_use_the_matrix_units(name, arch):
    model, precision = gemms()[name]
    assert_on_matrix_units(compiled(gpu_plan(model, precision, arch), arch, precision), arch)


@pytest.mark.parametrize(("arch", "instruction"), [("sm_90", ".tf32"), ("gfx942", "xf32")])
def test_tf32_is_used_only_when_asked_for(arch, instruction):
    for precision in "fp32", "tf32":
        (text,) = compiled(gpu_plan(linear(), precision, arch), arch, precision).values()
        assert (instruction in text) == (precision == "tf32")


@pytest.mark.parametrize(
    "arch", [a if a in MATRIX_INSTRUCTIONS else pytest.param(a, marks=pytest.mark.long) for a in ARCHS]
)
def test_the_other_kernels_compile(arch):
    graph = """(float[m, n] x, int64[k, n] at, float[k, n] updates) => (y) {
        scattered = ScatterElements<reduction = "max">(x, at, updates)
        summed = CumSum(scattered, one)
        largest, positions = TopK(summed, three)
        y = Softmax(largest)
    }"""
    kernels = compiled(gpu_plan(parse(graph, one=1, three=[3]), arch=arch), arch)
    assert {kernel.kind for kernel in kernels} == {"pointwise", "scatter", "cumulative", "sort", "reduce"}


@pytest.mark.long
@pytest.mark.parametrize("name", MATRIX_INSTRUCTIONS)
def test_a_tile_that_spills_or_overfills_shared_memory_is_passed_over(name):
    arch, kernel = ARCHS[name], launches(gpu_plan(linear(), "fp16", name))[-1].kernel
    spilling, modest = (
        emit(kernel, replace(arch, gemm_tiles=(tile,)), "fp16")[0]
        for tile in (Tile(4 * arch.warp_size, 2 * arch.warp_size, 16, 1, 1), arch.gemm_tiles[-1])
    )
    assert build(spilling, arch).stack_bytes > 0
    assert best([spilling, modest], arch)[0] is modest
    with pytest.raises(gk.UnsupportedError, match="more shared memory"):
        best([modest], replace(arch, shared_bytes=100))


def test_what_a_model_names_stays_out_of_the_source():
    model = parse("(float[n] x) => (y) { y = Relu(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "words of the model's"
    (launch,) = launches(gpu_plan(model))
    assert (
        "words" in repr(launch.kernel.symbols)
        and "words" not in emit(launch.kernel, ARCHS["sm_90"])[0].source
    )
