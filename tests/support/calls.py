"""Compile once, and compare many calls with ONNX Runtime."""

import numpy as np

import graphkiln as gk
from support import assert_close, onnxruntime_outputs


def assert_same(actual, expected):
    """Like `assert_close`, for sequences and empty optionals too."""
    if expected is None:
        assert actual is None
    elif isinstance(expected, list):
        assert isinstance(actual, list)
        for item, wanted in zip(actual, expected, strict=True):
            assert_close(item, wanted)
    else:
        assert_close(actual, expected)


def feeds_for(proto, values):
    """Feeds from values in the order of the inputs. Lists stay sequences."""
    arrays = (value if isinstance(value, list | None) else np.asarray(value) for value in values)
    return {info.name: array for info, array in zip(proto.graph.input, arrays)}


def check_calls(proto, target, *calls):
    """Each call is a tuple of inputs. Returns the compiled model."""
    model = gk.compile(proto, target=target)
    for values in calls:
        feeds = feeds_for(proto, values)
        for actual, expected in zip(
            model.run(feeds).values(), onnxruntime_outputs(proto, feeds), strict=True
        ):
            assert_same(actual, expected)
    return model
