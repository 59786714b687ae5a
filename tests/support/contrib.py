"""Holds a node of `com.microsoft` to ONNX Runtime."""

import numpy as np

import graphkiln as gk
from support import assert_close, assert_native, node_model, onnxruntime_session


def integers(high, *shape, low=0, dtype=np.int32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, dtype)


def contrib_model(op_type, *inputs, **keywords):
    return node_model(op_type, *inputs, domain="com.microsoft", **keywords)


def assert_agrees(target, op_type, *calls, symbolic=True, **keywords):
    """Each call is a list of inputs. One native compilation must serve them all."""
    model, named = contrib_model(op_type, *calls[0], symbolic=symbolic, **keywords)
    ours, theirs = gk.compile(model, target=target), onnxruntime_session(model)
    for inputs in calls:
        feeds = {f"x{n}": x for n, x in enumerate(inputs) if f"x{n}" in named}
        for actual, expected in zip(ours.run(feeds).values(), theirs.run(None, feeds), strict=True):
            assert_close(actual, expected)
    assert_native(ours, target)
