import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support import assert_close, node_model, run, run_node

import graphkiln as gk
from graphkiln.frontends.onnx.operators.quantized.gguf import FORMATS


def check(name, target):
    elements, size, _ = FORMATS[name]
    packed = np.random.default_rng(0).integers(0, 256, 64 * size, np.uint8)
    model, feeds = node_model("DequantizePacked", packed, format=name, shape=[32, 2 * elements], opset=29)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, feeds)
    assert_close(*run(model, feeds, target), expected, atol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_random_blocks_agree_with_the_reference(name):
    check(name, "ref")


def test_the_commonest_format_on_each_target(target):
    check("gguf:q4_k", target)


@pytest.mark.parametrize(
    ("name", "size", "shape", "error"),
    [
        ("gguf:q4_0", 17, [32], gk.ModelError),
        ("gguf:q4_0", 18, [2, 16], gk.ModelError),
        ("gguf:iq1_s", 50, [256], gk.UnsupportedError),
    ],
)
def test_refusals(name, size, shape, error):
    with pytest.raises(error, match="DequantizePacked 'node'"):
        run_node("ref", "DequantizePacked", np.zeros(size, np.uint8), format=name, shape=shape, opset=29)
