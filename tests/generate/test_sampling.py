import numpy as np
import pytest

import graphkiln as gk
from graphkiln.generate.sampling import Sampler

SHARES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
LOGITS = (np.log(SHARES) + 100).astype(np.float32)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "kept"),
    [
        (1, None, None, [0, 1, 2, 3, 4]),
        (2, 99, 1, [0, 1, 2, 3, 4]),
        (1, 3, None, [1, 3, 4]),
        (1, None, 0.75, [1, 3, 4]),
        (0.5, None, 0.75, [1, 3]),  # The temperature comes first,
        (1, 3, 0.75, [1, 3]),  # and the share is of what top_k leaves.
        (1, None, 0, [1]),
        (1e-320, None, None, [1]),
    ],
)
def test_frequencies(temperature, top_k, top_p, kept):
    sampler, draws = Sampler(5, temperature, top_k, top_p, seed=3), 600
    counts = np.bincount([sampler.choose(LOGITS) for _ in range(draws)], minlength=5)
    assert np.flatnonzero(counts).tolist() == kept
    weights = (SHARES[kept] / SHARES.max()) ** (1 / temperature)
    expected = draws * weights / weights.sum()
    assert ((counts[kept] - expected) ** 2 / expected).sum() < 18.5  # Chi-square, 4 degrees, p = 0.001.


@pytest.mark.parametrize("top_p", [None, 0.5])
def test_logits_that_are_nan(top_p):
    with pytest.raises(gk.InputError, match="NaN"):
        Sampler(5, 1, None, top_p, 0).choose(LOGITS * np.nan)
