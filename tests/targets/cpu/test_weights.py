import numpy as np
import pytest
from support import normal

from graphkiln.ir.types import FLOAT32
from graphkiln.planner.plan import Buffer
from graphkiln.targets.cpu.weights import Weights, join

TABLE = normal(6, 10)


def constant(array):
    return Buffer("constant", array.dtype, array.size, array)


@pytest.mark.parametrize(
    "view",
    [TABLE, TABLE.T, TABLE[1:5:2, 3:], TABLE[::-1, 7:1:-3], TABLE[2, 3, ...], TABLE[:0]],
    ids=["whole", "transposed", "sliced", "reversed", "scalar", "empty"],
)
def test_a_constant_keeps_its_strides(view):
    weights = Weights([constant(np.ones(3, np.int8)), buffer := constant(view)])
    block = join(weights.size, weights.pieces())
    found = np.ndarray(view.shape, FLOAT32, block, weights.offsets[buffer], view.strides)
    np.testing.assert_array_equal(found, view)
    assert found.flags.aligned and buffer.contents is None


def test_views_of_the_same_bytes_share_them():
    assert Weights([constant(TABLE), constant(TABLE.T)]).size == Weights([constant(TABLE)]).size
