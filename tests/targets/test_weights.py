import math

import numpy as np
import pytest
from support import normal

from graphkiln.ir.types import FLOAT32
from graphkiln.planner.ir.packing import Packing, Unpacked
from graphkiln.planner.ir.plan import Buffer
from graphkiln.targets import packing, weights
from graphkiln.targets.weights import Weights, join

TABLE = normal(6, 10)


def constant(array):
    return Buffer("constant", array.dtype, array.size, array)


@pytest.mark.parametrize(
    "view",
    [TABLE, TABLE.T, TABLE[1:5:2, 3:], TABLE[::-1, 7:1:-3], TABLE[2, 3, ...], TABLE[:0]],
    ids=["whole", "transposed", "sliced", "reversed", "scalar", "empty"],
)
def test_a_constant_keeps_its_strides(view):
    both = Weights([constant(np.ones(3, np.int8)), buffer := constant(view)])
    block = join(both.size, both.pieces())
    found = np.ndarray(view.shape, FLOAT32, block, both.offsets[buffer], view.strides)
    np.testing.assert_array_equal(found, view)
    assert found.flags.aligned and buffer.contents is None


def test_views_of_the_same_bytes_share_them():
    assert Weights([constant(TABLE), constant(TABLE.T)]).size == Weights([constant(TABLE)]).size


@pytest.mark.parametrize(("shape", "batch_rank"), [((6, 37), 0), ((1, 6, 40), 1), ((1, 5, 3, 6, 9), 3)])
def test_a_large_weight_is_made_in_pieces_that_add_up_to_the_same(monkeypatch, shape, batch_rank):
    def pieces():
        array, count = normal(*shape), math.prod(shape[:-1]) * (shape[-1] + -shape[-1] % 8)
        packed = Buffer(
            "packed", FLOAT32, count, unpacked=Unpacked(array[..., None, :], Packing(FLOAT32, 8), batch_rank)
        )
        return list(Weights([packed, constant(array)]).pieces())

    whole = pieces()
    for module in weights, packing:
        monkeypatch.setattr(module, "PIECE_BYTES", 100)
    monkeypatch.setattr(packing, "STAGED_BYTES", 100)
    assert b"".join(pieces()) == b"".join(whole)
    assert max(map(len, pieces())) < max(map(len, whole)) / 2


@pytest.mark.parametrize("staged_bytes", [1, 20_000, 1 << 20])
@pytest.mark.parametrize(("dtype", "kr"), [("float32", 1), ("int8", 4)])
@pytest.mark.parametrize("direction", [1, -1])
def test_columns_that_would_conflict_in_the_cache_are_packed_like_any_others(
    monkeypatch, staged_bytes, dtype, kr, direction
):
    monkeypatch.setattr(packing, "STAGED_BYTES", staged_bytes)
    stored = (normal(2, 37, 128, kr, 3) * 20).astype(dtype)[:, ::direction]
    matrices = stored.transpose(0, 4, 2, 3, 1)
    assert matrices.strides[-1] % packing.CONFLICTING_PITCH == 0
    padded = np.pad(matrices, [(0, 0)] * 4 + [(0, 3)]).reshape(2, 3, 128, kr, 5, 8)
    packed = np.concatenate([*packing.pack(Unpacked(matrices, Packing(stored.dtype, 8, kr), 1))])
    np.testing.assert_array_equal(packed, padded.transpose(0, 4, 1, 2, 5, 3).ravel())
