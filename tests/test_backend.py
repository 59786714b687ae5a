import numpy as np
import pytest
from onnx import helper
from support import assert_close, normal, parse

import graphkiln as gk
from graphkiln import backend

MODEL = parse("(float[N] x, float[N] y) => (sum, difference) { sum = Add(x, y) difference = Sub(x, y) }")


def test_feeds_and_outputs_go_by_position_or_by_name(target):
    x, y = normal(3), normal(3, seed=1)
    prepared = backend.prepare(MODEL, target=target)
    for outputs in (prepared.run([x, y]), prepared.run({"y": y, "x": x})):
        assert_close(outputs[0], x + y)
        assert_close(outputs["difference"], x - y)


def test_run_node_skips_omitted_inputs():
    clip = helper.make_node("Clip", ["x", "", "high"], ["y"])
    (clipped,) = backend.run_node(clip, [np.float32([-3, 3]), np.float32(1)], target="ref")
    assert_close(clipped, np.float32([-3, 1]))


def test_run_node_honours_the_opset():
    softmax, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 2), np.float32)
    assert_close(*backend.run_node(softmax, x, opset_version=11, target="ref"), x + 0.25)
    assert_close(*backend.run_node(softmax, x, target="ref"), x + 0.5)


def test_a_gpu_request_does_not_run_on_the_cpu():
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA:0")
    with pytest.raises(gk.UnsupportedError, match="CUDA"):
        backend.prepare(MODEL, "CUDA")


def test_too_few_feeds_are_an_error():
    with pytest.raises(gk.InputError, match="1 are fed"):
        backend.run_model(MODEL, [normal(3)], target="ref")
