"""An image whose elements are each read many times is first given a layout that vectors can read."""

import numpy as np
import pytest
from support import normal, parse
from support.native import Checked
from support.plans import launches, planned

from graphkiln.ir.size import stride_of
from graphkiln.planner.ir.indices import leading_load
from graphkiln.planner.ir.plan import Label

CASES = {
    "grid": "y = GridSample(x, grid)",
    "linear": 'y = Resize<mode = "linear">(x, , scales)',
    "large window": "y = Conv<group = 20, pads = [2, 2, 2, 2]>(x, depthwise)",
    "small groups": "y = Conv<group = 5, strides = [2, 2]>(x, grouped)",
    "regions": "y = RoiAlign<output_height = 3, output_width = 3>(x, regions, images)",
}
CONSTANTS = {
    "grid": normal(2, 11, 13, 2),
    "scales": np.array([1, 1, 2.5, 2], np.float32),
    "depthwise": normal(20, 1, 5, 5),
    "grouped": normal(20, 4, 3, 3),
    "regions": np.array([[0, 1, 9, 8], [2, 2, 5, 11]], np.float32),
    "images": np.array([1, 0]),
}


def model(name):
    return parse(f"(float[2, 20, 10, 12] x) => (y) {{ {CASES[name]} }}", **CONSTANTS)


@pytest.mark.parametrize("name", CASES)
def test_the_results(name):
    Checked(model(name), atol=1e-4).at()


@pytest.mark.parametrize("name", ["grid", "linear", "large window", "regions"])
def test_vectors_read_and_write_along_memory(name):
    kernels = [step.kernel for step in launches(planned(model(name)))]
    sampling = [kernel for kernel in kernels if kernel.kind == "reduce" and len(kernel.rows) > 1]
    assert sampling
    for kernel in sampling:
        accesses = leading_load(*kernel.reductions), kernel.store
        assert [stride_of(access.offset, kernel.rows[-1]) for access in accesses] == [1, 1]


def test_a_loop_has_its_image_transposed_once():
    plan = planned(model("regions"))
    start = next(n for n, step in enumerate(plan.steps) if isinstance(step, Label))
    assert [n < start for n, step in enumerate(plan.steps) if plan.inputs[0] in step.buffers] == [True]


def test_a_few_samples_are_read_where_they_lie():
    plan = planned(parse("(float[2, 20, 50, 50] x) => (y) { y = GridSample(x, grid) }", **CONSTANTS))
    assert [step.kernel.kind for step in launches(plan) if plan.inputs[0] in step.buffers] == ["reduce"]


def test_the_image_leads_even_where_the_table_of_weights_is_larger():
    source = parse("(float[1, 32, 4, 4] x, float[1, 90, 90, 2] grid) => (y) { y = GridSample(x, grid) }")
    (kernel,) = (step.kernel for step in launches(planned(source)) if step.kernel.kind == "reduce")
    assert kernel.rows[-1].extent == 32
