import numpy as np
import pytest
from support import assert_close, node_model, normal, parse, run_node
from support.attention import attend, merge, split

import graphkiln as gk


def sizes(seed):
    """A batch, a number of queries and a number of keys."""
    yield from [(1, 1, 1), (2, 3, 0), (1, 70, 131)]
    yield from np.random.default_rng(seed).integers(1, [4, 20, 40], (4, 3)).tolist()


def compiled(target, inputs, **attributes):
    return gk.compile(
        parse(inputs % ", ".join(f"{k} = {v}" for k, v in attributes.items()), 25), target=target
    )


@pytest.mark.parametrize(("causal", "left", "right"), [(1, -1, -1), (0, 2, 1), (1, 5, -1)])
def test_masks_and_windows_on_a_past(target, causal, left, right):
    graph = """(float[B,Q,32] q, float[B,Q,16] k, float[B,Q,10] v, bool[B,1,Q,M] mask, float[B,2,P,8] pk,
        float[B,2,P,5] pv) => (y, keys, values) { y, keys, values = Attention<%s>(q, k, v, mask, pk, pv) }"""
    windows = {"left_window_size": left, "right_window_size": right}
    model = compiled(target, graph, q_num_heads=4, kv_num_heads=2, is_causal=causal, softcap=2.0, **windows)
    for batch, tokens, past in sizes(left + 1):
        q, k, v = (normal(batch, tokens, width) for width in (32, 16, 10))
        pk, pv = normal(batch, 2, past, 8), normal(batch, 2, past, 5)
        mask = normal(batch, 1, tokens, past + tokens - 1) > -0.5  # One short: the last key is hidden.
        keys, values = np.concatenate([pk, split(k, 2)], 2), np.concatenate([pv, split(v, 2)], 2)

        def sees(n, i, j, mask=mask, past=past):
            ahead = j - past - i
            inside = (left < 0 or ahead >= -left) and (right < 0 or ahead <= right)
            return inside and not (causal and ahead > 0) and j < mask.shape[3] and mask[n, 0, i, j]

        expected = merge(attend(split(q, 4), keys, values, sees, softcap=2)[0]).astype(np.float32)
        outputs = model.run({"q": q, "k": k, "v": v, "mask": mask, "pk": pk, "pv": pv})
        for actual, wanted in zip(outputs.values(), (expected, keys, values)):
            assert_close(actual, wanted)
    assert model.stats.compilations == 1
    assert target == "ref" or model.stats.host_steps == 0


def test_a_cache_that_is_kept_outside(target):
    graph = """(float[B,3,Q,8] q, float[B,1,K,8] k, float[B,1,K,8] v, float[Q,K] bias, int64[B] valid)
        => (y, weights) { y, "", "", weights = Attention<%s>(q, k, v, bias, "", "", valid) }"""
    model = compiled(target, graph, is_causal=1, scale=0.5, qk_matmul_output_mode=3)
    for batch, tokens, length in sizes(0):
        q, k, v = normal(batch, 3, tokens, 8), *normal(2, batch, 1, length, 8)
        bias, valid = normal(tokens, length), np.random.default_rng(length).integers(0, length + 1, batch)
        for n in range(batch):
            k[n, :, valid[n] :] = v[n, :, valid[n] :] = np.nan
        expected = attend(q, k, v, lambda n, i, j, last=valid - tokens: j <= i + last[n], 0.5, bias=bias)
        outputs = model.run({"q": q, "k": k, "v": v, "bias": bias, "valid": valid})
        for actual, wanted in zip(outputs.values(), expected):
            assert_close(actual, wanted.astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_floats(target, dtype):
    q, k, v = normal(3, 1, 2, 5, 8, dtype=dtype)
    assert_close(run_node(target, "Attention", q, k, v, opset=23), attend(q, k, v)[0].astype(dtype))


def test_half_precision_scores_do_not_overflow(target):
    q, v = np.full((1, 1, 2, 16), 200, np.float16), normal(1, 1, 2, 16, dtype=np.float16)
    assert_close(run_node(target, "Attention", q, q, v, opset=23), attend(q, q, v)[0].astype(np.float16))


@pytest.mark.parametrize(
    ("shapes", "complaint"),
    [
        ([(1, 2, 8)] * 3, "need 'q_num_heads'"),
        ([(1, 3, 2, 8), (1, 2, 2, 8), (1, 2, 2, 8)], "cannot be shared evenly"),
        ([(1, 2, 2, 8), (1, 2, 2, 4), (1, 2, 2, 8)], "'key' must have the shape"),
        ([(1, 2, 2, 8), (1, 2, 2, 8), (1, 2, 3, 8)], "'value' must have the shape"),
        ([*[(1, 2, 2, 8)] * 3, (2, 3)], "longer than the 2 keys"),
    ],
)
def test_refusals(shapes, complaint):
    model, _ = node_model("Attention", *(normal(*shape) for shape in shapes), opset=23)
    with pytest.raises(gk.ModelError, match=complaint):
        gk.compile(model, target="ref")
