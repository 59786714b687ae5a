"""Holds the GPU's kernels to the reference target, and looks at what they compile to."""

import re

import numpy as np

import graphkiln as gk
from graphkiln.planner.scheduler import make_plan
from graphkiln.targets.gpu.compile import lower
from graphkiln.targets.gpu.kernels import emit
from graphkiln.targets.gpu.target import ARCHS
from graphkiln.targets.gpu.toolchain.build import assembly, best
from support import assert_close
from support.native import Checked
from support.plans import launches
from support.rewrites import imported

MATRIX_INSTRUCTIONS = {"sm_90": "wgmma.mma_async", "gfx942": "v_mfma"}
ROUNDINGS = {"fp16": 2.0**-11, "bf16": 2.0**-8, "tf32": 2.0**-10}


class OnGpu(Checked):
    """With a narrow precision, results must agree to a few of its roundings, relative to their norm."""

    def __init__(self, source, precision="fp32", **tolerance):
        self.native = gk.compile(source, target="gpu", precision=precision)
        self.reference, self.tolerance = gk.compile(source, target="ref"), tolerance
        self.rounding = ROUNDINGS.get(precision)

    def run(self, feeds):
        results = self.native.run(feeds)
        for actual, expected in zip(results.values(), self.reference.run(feeds).values(), strict=True):
            if self.rounding:
                assert actual.shape == expected.shape
                assert np.linalg.norm(actual - expected) <= 4 * self.rounding * np.linalg.norm(expected)
            else:
                assert_close(actual, expected, **self.tolerance)
        return results


def gpu_plan(model, precision="fp32", arch="sm_90"):
    return make_plan(lower(imported(model), precision), ARCHS[arch])


def compiled(plan, arch, precision="fp32"):
    """Each distinct kernel with its assembly. Whatever is chosen must fit the GPU, without spills."""
    found = {}
    for kernel in dict.fromkeys(launch.kernel for launch in launches(plan)):
        code, built = best(emit(kernel, ARCHS[arch], precision), ARCHS[arch])
        assert built.contents.startswith(b"\x7fELF")
        assert built.stack_bytes == 0 and built.shared_bytes <= ARCHS[arch].shared_bytes, code.source
        found[kernel] = assembly(code, ARCHS[arch])
    return found


def assert_on_matrix_units(kernels, arch):
    products = [text for kernel, text in kernels.items() if kernel.kind in ("matmul", "conv", "attention")]
    assert products and all(re.search(MATRIX_INSTRUCTIONS[arch], text) for text in products)
