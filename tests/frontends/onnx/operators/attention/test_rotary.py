import numpy as np
import pytest
from support import Const, assert_close, node_model, normal, onnxruntime_outputs, parse, run
from support.attention import merge, rotary_tables, rotate, split

import graphkiln as gk


@pytest.mark.parametrize(("interleaved", "pairs"), [(0, 10), (1, 10), (0, 3), (1, 3)])
def test_any_length(target, interleaved, pairs):
    cos, sin = rotary_tables(30, pairs)
    attributes = f"num_heads = 3, interleaved = {interleaved}, rotary_embedding_dim = {2 * pairs}"
    graph = f"(float[B,T,60] x, int64[B,T] ids) => (y) {{ y = RotaryEmbedding<{attributes}>(x, c, s, ids) }}"
    model = gk.compile(parse(graph, 23, c=cos, s=sin), target=target)
    for shape in (1, 1), (2, 17), (3, 0):
        x, ids = normal(*shape, 60), np.random.default_rng(0).integers(0, 30, shape)
        expected = merge(rotate(split(x, 3), cos, sin, ids, interleaved)).astype(np.float32)
        assert_close(model.run({"x": x, "ids": ids})["y"], expected)
    for position in 30, -1:
        with pytest.raises(gk.InputError, match="out of range"):
            model.run({"x": normal(1, 1, 60), "ids": [[position]]})
    assert model.stats.compilations == 1


@pytest.mark.parametrize(
    ("shape", "ids", "attributes"),
    [
        ((2, 3, 32), [[4, 0, 2], [1, 1, 7]], {}),
        ((2, 3, 32), [5], {"interleaved": 1}),
        ((1, 2, 3, 16), [[3, 2, 1]], {"num_heads": 2, "rotary_embedding_dim": 8}),
    ],
)
def test_the_contrib_operator(target, shape, ids, attributes):
    tables = map(Const, rotary_tables(10, 4))
    inputs = normal(*shape), np.array(ids), *tables
    model, feeds = node_model("RotaryEmbedding", *inputs, domain="com.microsoft", **attributes)
    assert_close(run(model, feeds, target)[0], onnxruntime_outputs(model, feeds)[0])
