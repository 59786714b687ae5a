"""Every function of `Map` and every cast, for every type, against its NumPy meaning."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support.gpu import ARCHS, MATRIX_INSTRUCTIONS, versions
from support.native import IN_MEMORY
from support.plans import launches
from targets.cpu.codegen.test_arithmetic import (
    ROUNDED_EXACTLY,
    TYPES,
    assert_same,
    cast_values,
    operands,
    special_values,
)

from graphkiln.ir.size import Symbol
from graphkiln.ir.types import BOOL, UINT64, TensorType, is_float
from graphkiln.ops import Builder
from graphkiln.ops.elementwise import FUNCTIONS
from graphkiln.ops.interpreter import interpret
from graphkiln.planner.scheduler import make_plan
from graphkiln.targets.gpu.compile import compile_module
from graphkiln.targets.gpu.runtime.device import open_device
from graphkiln.targets.gpu.runtime.executable import GpuExecutable
from graphkiln.targets.gpu.runtime.resident import SharedWeights

pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")


def every_function(b, condition, x, y):
    return {
        f: b.map(f, *operands(f, condition, x, y)) for f, (takes, _) in FUNCTIONS.items() if takes(x.dtype)
    }


def every_cast(b, condition, x, y):
    return {dtype: b.cast(x, dtype) for dtype in TYPES}


def written(write, dtype):
    b = Builder()
    return b, write(b, *(b.input("", TensorType(each, (Symbol("n"),))) for each in (BOOL, dtype, dtype)))


def results(write, x, y):
    """For each of the values written, its name, what the GPU makes of it, and what NumPy does."""
    b, values = written(write, x.dtype)
    module, arch = b.finish(list(values.values())), ARCHS[open_device().driver.arch]
    code = compile_module(module, arch, replace(IN_MEMORY, threads=8), "fp32", tune=False)
    executable = GpuExecutable(code.binary, code.weights, (), 0, SharedWeights())
    job = [np.arange(len(x)) % 3 == 0, x, y], {"n": len(x)}
    assert executable.host_steps == 0
    return zip(values, executable.run(*job, [None] * len(values)), interpret(module, *job))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_function(gpu, dtype):
    x, y = (grid.ravel() for grid in np.meshgrid(*[special_values(dtype)] * 2))
    for function, actual, expected in results(every_function, x, y):
        if function in ROUNDED_EXACTLY or not is_float(actual.dtype):
            assert_same(actual, expected, function)
            continue
        info, steps = ml_dtypes.finfo(dtype), 1 if dtype.itemsize == 2 else 8
        floor = {"gelu": 2e-6, "sigmoid": 1e-37}.get(function, 0) if dtype.itemsize < 8 else 0
        rtol, atol = steps * float(info.eps), max(floor, steps * float(info.smallest_subnormal))
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, atol, err_msg=function)


@pytest.mark.parametrize("source", TYPES, ids=str)
def test_every_cast(gpu, source):
    x = cast_values(source)
    x = np.concatenate([x[:40], x[40 :: len(x) // 700 | 1], x[-100:]])
    for dtype, actual, expected in results(every_cast, x, x):
        assert_same(actual, expected, f"to {dtype}")


@pytest.mark.parametrize("arch", MATRIX_INSTRUCTIONS)
@pytest.mark.parametrize(
    "dtype", [t if t.name == "int8" else pytest.param(t, marks=pytest.mark.long) for t in TYPES], ids=str
)
def test_all_of_them_compile(arch, dtype):
    """The interpreter has no use for the vendors' libraries, and checks few types."""
    b, values = written(lambda *args: every_function(*args) | every_cast(*args), dtype)
    bits = [x if x.dtype == BOOL else b.bitcast(x, np.dtype(f"u{x.dtype.itemsize}")) for x in values.values()]
    total = b.cast(bits[0], UINT64)
    for x in bits[1:]:
        total = b.add(total, b.cast(x, UINT64))
    for launch in launches(make_plan(b.finish([total]), ARCHS[arch])):
        assert versions(launch.kernel, arch)[0].built.contents.startswith(b"\x7fELF")
