"""Depthwise convolutions and pools, on images that a convolution has left with their channels last."""

import numpy as np
import pytest
from support import normal, parse
from support.native import Checked
from support.plans import launches, planned

import graphkiln as gk
from graphkiln.planner.ir.kernels import LoopNest
from graphkiln.targets.cpu.host import host_target
from graphkiln.targets.cpu.kernels.depthwise import as_depthwise

WINDOWS = {
    "3 by 3": ("Conv<group = 19, pads = [1, 1, 1, 1]>(wide, weights)", (3, 3)),
    "strided": ("Conv<group = 19, pads = [2, 2, 2, 1], strides = [2, 2]>(wide, weights)", (5, 5)),
    "dilated": ("Conv<group = 19, pads = [0, 3, 0, 3], dilations = [1, 3]>(wide, weights)", (1, 3)),
    "long": ("Conv<group = 19, pads = [0, 32, 0, 0]>(wide, weights)", (1, 33)),
    "maximum": ("MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(wide)", (1, 1)),
}


def has_depthwise_kernel(model):
    kernels = (step.kernel for step in launches(planned(model)))
    return any(isinstance(kernel, LoopNest) and as_depthwise(kernel, host_target()) for kernel in kernels)


def sliding(name, width):
    node, window = WINDOWS[name]
    graph = f"""(float[n, 8, h, {width}] x) => (y) {{
        wide = Conv(x, widening)  slid = {node}  active = Relu(slid)  y = Conv(active, narrowing) }}"""
    weights = {"widening": normal(19, 8, 1, 1), "narrowing": np.eye(19, dtype=np.float32)[..., None, None]}
    model = parse(graph, weights=normal(19, 1, *window), **weights)
    assert has_depthwise_kernel(model)
    return Checked(model, atol=1e-4)


@pytest.mark.parametrize("name", WINDOWS)
def test_any_width(isa, name):
    sliding(name, "w").sweep(n=[2], h=[1, 4], w=[2, 6, 8, 17, 33])


@pytest.mark.parametrize("width", [4, 14, 23])
def test_a_fixed_width(width):
    sliding("3 by 3", width).sweep(n=[0, 1], h=[3])


def grouped(groups, maps, channels, attributes="pads = [1, 1, 1, 1]"):
    graph = f"""(float[n, 3, h, w] x) => (y) {{
        wide = Conv(x, widening)  slid = Conv<group = {groups}, {attributes}>(wide, weights, bias)
        y = Tanh(slid) }}"""
    widening, weights = normal(groups * channels, 3, 1, 1), normal(groups * maps, channels, 3, 3) / 4
    return parse(graph, widening=widening, weights=weights, bias=normal(groups * maps))


@pytest.mark.parametrize(
    ("groups", "maps", "channels"), [(7, 2, 1), (8, 2, 2), (5, 4, 4), (3, 4, 7), (3, 8, 8)]
)
def test_small_groups(isa, groups, maps, channels):
    Checked(grouped(groups, maps, channels), atol=1e-4).sweep(n=[2], h=[1, 3], w=[1, 8, 11])


def test_small_groups_have_this_kernel():
    assert has_depthwise_kernel(grouped(5, 4, 4, "strides = [2, 2]"))


def test_more_channels_than_one_list_serves(isa):
    Checked(grouped(4111, 1, 1), atol=1e-4).sweep(n=[1], h=[2], w=[9])


def test_an_infinity_stays_in_its_group():
    graph = "(float[1, 16, 5, 5] x) => (y) { y = Conv<group = 4, pads = [1, 1, 1, 1]>(x, weights) }"
    x = normal(1, 16, 5, 5)
    x[0, 5, 2, 2] = np.inf
    y = gk.compile(parse(graph, weights=normal(16, 4, 3, 3))).run({"x": x})["y"]
    assert np.isfinite(y).all((0, 2, 3)).tolist() == [True] * 4 + [False] * 4 + [True] * 8


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(200), np.int8(-7)])
@pytest.mark.parametrize(
    "nodes",
    [
        "f = DequantizeLinear(x, scale, zero)  y = Conv<group = 19, pads = [1, 1, 1, 1]>(f, floats)",
        "y = ConvInteger<group = 19, pads = [1, 1, 1, 1]>(x, codes, zero)",
    ],
)
def test_bytes_are_padded_with_their_zero_point(isa, zero, nodes):
    codes = (normal(19, 1, 3, 3) * 30).astype(np.int8)
    constants = {"zero": zero, "scale": np.float32(0.01), "floats": normal(19, 1, 3, 3), "codes": codes}
    model = parse(f"({zero.dtype}[2, 19, 5, w] x) => (y) {{ {nodes} }}", **constants)
    assert has_depthwise_kernel(model)
    for width in 1, 11:
        Checked(model, atol=1e-4).run(
            {"x": np.random.default_rng(0).integers(-128, 256, (2, 19, 5, width)).astype(zero.dtype)}
        )
