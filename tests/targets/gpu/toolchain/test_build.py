"""What kernels compile to. None of this needs a GPU."""

import re

import numpy as np
import pytest
from support import normal, parse
from support.gpu import MATRIX_INSTRUCTIONS, assert_on_matrix_units, compiled, gpu_plan, unbuilt
from support.plans import launches
from support.quantized import nbits_model, random_codes
from targets.cpu.kernels.test_attention import with_boolean_mask

import graphkiln as gk
from graphkiln.targets.gpu.codegen.scope import Flavour
from graphkiln.targets.gpu.source import CodeObject
from graphkiln.targets.gpu.target import ARCHS
from graphkiln.targets.gpu.versions import versions_of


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
        "two activations": (
            parse("(uint8[m, 64] x, int8[64, n] w) => (y) { y = MatMulInteger(x, w) }"),
            "fp32",
        ),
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
        (texts,) = compiled(gpu_plan(linear(), precision, arch), arch, precision).values()
        assert any(instruction in text for text in texts.values()) == (precision == "tf32")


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


@pytest.mark.parametrize(("shared_bytes", "stack_bytes"), [(10**6, 0), (0, 8)])
def test_a_tile_that_spills_or_overfills_shared_memory_is_passed_over(shared_bytes, stack_bytes):
    kernel = launches(gpu_plan(linear(), "fp16"))[-1].kernel
    favourite = unbuilt(kernel, "fp16")[0].code

    def build(code):
        return CodeObject("", b"", 1, *((shared_bytes, stack_bytes) if code == favourite else (0, 0)))

    flavour = Flavour(ARCHS["sm_90"], "fp16")
    assert favourite not in [version.code for version in versions_of(kernel, flavour, build)]
    with pytest.raises(gk.UnsupportedError, match="more shared memory"):
        versions_of(kernel, flavour, lambda _: CodeObject("", b"", 1, 10**6, 0))


@pytest.mark.parametrize(
    "graph",
    [
        "(float[m, n] x, float[n] c) => (y) { y = Add(x, c) }",
        "(float[n] x) => (y) { y = Neg(x) }",
        "(float[n, 64, h, w] x) => (y) { y = Conv<pads = [1, 1, 1, 1]>(x, weights) }",
    ],
    ids=["rows", "flat", "conv"],
)
def test_dynamic_sizes_get_wide_loads_and_narrow_divisions(graph):
    """Each kernel has a version for any sizes too, but its first one is for the usual ones."""
    for texts in compiled(
        gpu_plan(parse(graph, weights=normal(64, 64, 3, 3)), "fp16"), "sm_90", "fp16"
    ).values():
        text = next(iter(texts.values()))
        assert re.search(r"ld\.global\.v4|cp\.async\.cg", text) and not re.search(r"(div|rem)\.[su]64", text)
        assert not all(version.code.assumptions for version in texts)


def test_what_a_model_names_stays_out_of_the_source():
    model = parse("(float[n] x) => (y) { y = Relu(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "words of the model's"
    (launch,) = launches(gpu_plan(model))
    assert "words" in repr(launch.kernel.symbols) and "words" not in unbuilt(launch.kernel)[0].code.source
