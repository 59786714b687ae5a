import numpy as np
import pytest
from support import Const, assert_close, assert_native, node_model, normal, onnxruntime_outputs, run

import graphkiln as gk


def router(*inputs, **attributes):
    return node_model("MoEGroupRouter", *inputs, domain="com.microsoft", **attributes)


@pytest.mark.parametrize(
    "attributes",
    [
        {"top_k": 3},
        {"top_k": 4, "n_group": 4, "topk_group": 2},
        {"top_k": 2, "n_group": 3, "topk_group": 1, "group_topk": 1, "router_sentinel": -50.0},
        {"top_k": 7, "n_group": 6, "topk_group": 2, "group_topk": 5},
    ],
    ids=str,
)
def test_groups(target, attributes):
    logits, bias = normal(3, 7, 12), normal(12).round() / 4
    logits[0], logits[1, 0] = logits[0].round(), -100
    model, feeds = router(logits, Const(bias), **attributes)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "B"
    compiled = gk.compile(model, target=target)
    assert_close(compiled.run(feeds)["y0"], onnxruntime_outputs(model, feeds)[0])
    assert compiled.run({"x0": logits[:0]})["y0"].shape == (0, 12)
    assert_native(compiled, target)


def test_float16(target):
    model, feeds = router(normal(9, 8, dtype=np.float16), normal(8), top_k=2, n_group=2)
    assert_close(run(model, feeds, target)[0], onnxruntime_outputs(model, feeds)[0])


@pytest.mark.parametrize(
    "inputs", [(normal(5, 8), normal(8)), (normal(5, 256), normal(8), normal(8, 256) / 16)]
)
def test_all_the_scores(target, inputs):
    model, feeds = router(*inputs, top_k=2, outputs=3)
    model.graph.node[0].output[0] = ""
    del model.graph.output[0]
    for actual, expected in zip(run(model, feeds, target), onnxruntime_outputs(model, feeds), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("attributes", "complaint"),
    [
        ({"top_k": 9}, "'top_k' is 9"),
        ({"n_group": 3}, "equal groups"),
        ({"n_group": 2, "topk_group": 3}, "'topk_group' is 3"),
        ({"group_topk": 0}, "'group_topk' is 0"),
        ({"outputs": 3}, "together"),
    ],
)
def test_refusals(attributes, complaint):
    with pytest.raises(gk.Error, match=complaint):
        run(*router(normal(5, 8), normal(8), **{"top_k": 2} | attributes))
