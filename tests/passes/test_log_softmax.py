import numpy as np
import pytest
from support import assert_close

from graphkiln.ir.types import TensorType
from graphkiln.ops import Builder, LogSoftmax
from graphkiln.ops.interpreter import interpret
from graphkiln.passes import optimize

SQUARE = np.array([[0, -12, -13], [1, 2, 3], [-1, 5, 5]])


def spelt_out(dtype, peak_axis=1, combine="max"):
    b = Builder()
    x = b.input("x", TensorType(np.dtype(dtype), SQUARE.shape))
    shifted = b.sub(x, b.reduce(combine, x, [peak_axis]))
    return b.finish([b.sub(shifted, b.map("log", b.reduce("add", b.map("exp", shifted), [1])))])


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_primitives_become_the_composite_which_keeps_values_near_zero(dtype):
    module = optimize(spelt_out(dtype))
    assert LogSoftmax((1,)) in [instruction.op for instruction in module.instructions]
    expected = SQUARE - np.logaddexp.reduce(SQUARE.astype(float), 1, keepdims=True)
    assert_close(interpret(module, [SQUARE.astype(dtype)], {})[0], expected.astype(dtype), atol=0)


@pytest.mark.parametrize("change", [{"peak_axis": 0}, {"combine": "min"}], ids=str)
def test_another_shift_is_left_alone(change):
    module = optimize(spelt_out(np.float32, **change))
    assert not any(isinstance(instruction.op, LogSoftmax) for instruction in module.instructions)
