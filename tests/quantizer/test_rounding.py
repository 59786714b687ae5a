import numpy as np
from support import normal

from graphkiln.quantizer.rounding import filters_to_int8, to_int4


def test_the_errors_in_a_window_cancel_out():
    filters = normal(8, 3, 7, 7)
    codes, scales = filters_to_int8(filters, 0.0)
    errors = filters / scales - codes
    assert abs(errors.sum((2, 3))).max() <= 0.5001
    assert errors.std() < 1.05 * np.sqrt(1 / 12)


def test_four_bits_lose_less_than_if_each_block_were_scaled_by_its_extreme():
    rows = normal(16, 64)
    rows[3] = 0
    packed, scales = to_int4(rows)
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(16, 2, 32) - 8.0
    blocks = rows.reshape(16, 2, 32)
    steps = np.take_along_axis(blocks, abs(blocks).argmax(-1, keepdims=True), -1) / -8 + 1e-20
    plain = np.rint(blocks / steps).clip(-8, 7) * steps
    assert np.linalg.norm(codes * scales[..., None] - blocks) < 0.97 * np.linalg.norm(plain - blocks)
