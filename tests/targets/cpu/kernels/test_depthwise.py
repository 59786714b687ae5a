"""Depthwise convolutions and pools, on images that a convolution has left with their channels last."""

import numpy as np
import pytest
from support import normal, parse
from support.native import Checked
from support.plans import launches, planned

from graphkiln.planner.ir.kernels import LoopNest
from graphkiln.targets.cpu.kernels.depthwise import is_depthwise

WINDOWS = {
    "3 by 3": ("Conv<group = 19, pads = [1, 1, 1, 1]>(wide, weights)", (3, 3)),
    "strided": ("Conv<group = 19, pads = [2, 2, 2, 1], strides = [2, 2]>(wide, weights)", (5, 5)),
    "dilated": ("Conv<group = 19, pads = [0, 3, 0, 3], dilations = [1, 3]>(wide, weights)", (1, 3)),
    "long": ("Conv<group = 19, pads = [1, 8, 0, 0]>(wide, weights)", (2, 9)),
    "maximum": ("MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(wide)", (1, 1)),
}


def sliding(name, width):
    node, window = WINDOWS[name]
    graph = f"""(float[n, 8, h, {width}] x) => (y) {{
        wide = Conv(x, widening)  slid = {node}  active = Relu(slid)  y = Conv(active, narrowing) }}"""
    weights = {"widening": normal(19, 8, 1, 1), "narrowing": np.eye(19, dtype=np.float32)[..., None, None]}
    model = parse(graph, weights=normal(19, 1, *window), **weights)
    assert any(
        isinstance(step.kernel, LoopNest) and is_depthwise(step.kernel) for step in launches(planned(model))
    )
    return Checked(model, atol=1e-4)


@pytest.mark.parametrize("name", WINDOWS)
def test_any_width(isa, name):
    sliding(name, "w").sweep(n=[2], h=[1, 4], w=[2, 6, 8, 17, 33])


@pytest.mark.parametrize("width", [4, 14, 23])
def test_a_fixed_width(width):
    sliding("3 by 3", width).sweep(n=[0, 1], h=[3])
