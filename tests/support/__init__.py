"""Small ONNX models for tests, and oracles to compare with."""

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

import graphkiln as gk


def parse(graph, opset=21, **constants):
    """A model from ONNX's text syntax, `(float[N] x) => (y) { y = Relu(x) }`, with arrays as initializers."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "ai.onnx.ml" : 3]> test '
    model = onnx.parser.parse_model(header + graph)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items())
    return model


class Const:
    """Marks an input of `node_model` as an initializer."""

    def __init__(self, contents, dtype=None):
        self.array = np.asarray(contents, dtype)


def node_model(op_type, *inputs, outputs=1, opset=21, domain="", symbolic=False, **attributes):
    """A model of one node, and its feeds. An input is an array, a `Const` or None.

    With `symbolic`, every axis of every fed input gets a symbol of its own.
    """
    names = ["" if given is None else f"x{n}" for n, given in enumerate(inputs)]
    feeds = {name: np.asarray(x) for name, x in zip(names, inputs) if name and not isinstance(x, Const)}
    results = [f"y{n}" for n in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, "node", domain=domain, **attributes)],
        "test",
        [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim if symbolic else x.shape
            )
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(x.array, name) for name, x in zip(names, inputs) if isinstance(x, Const)],
    )
    opsets = [helper.make_opsetid(*entry) for entry in (("", opset), ("com.microsoft", 1), ("ai.onnx.ml", 3))]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def run(model, feeds, target="cpu", **options):
    return list(gk.compile(model, target=target, **options).run(feeds).values())


def run_node(target, op_type, *inputs, **keywords):
    """The output of one node, or the list of them if it has several."""
    results = run(*node_model(op_type, *inputs, **keywords), target)
    return results if len(results) > 1 else results[0]


def assert_native(model, target):
    """One compilation served every call so far, and on the CPU it has no host step."""
    assert model.stats.compilations == 1
    assert target != "cpu" or model.stats.host_steps == 0


def onnxruntime_session(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options)


def onnxruntime_outputs(model, feeds):
    return onnxruntime_session(model).run(None, feeds)


TOLERANCES = {8: (1e-9, 1e-11), 4: (1e-4, 1e-5), 2: (2e-2, 2e-2), 1: (0, 0)}
"""Relative and absolute, by the width of the float in bytes."""


def assert_close(actual, expected, rtol=None, atol=None):
    """The same shape and type. Floats agree within the tolerance of their width, and all else exactly."""
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if "float" not in actual.dtype.name:
        np.testing.assert_array_equal(actual, expected)
        return
    default_rtol, default_atol = TOLERANCES[actual.itemsize]
    np.testing.assert_allclose(
        actual.astype(np.float64),
        expected.astype(np.float64),
        rtol=default_rtol if rtol is None else rtol,
        atol=default_atol if atol is None else atol,
    )


def normal(*shape, dtype=np.float32, seed=0):
    """Seeded values. Different shapes or seeds give unrelated ones."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)
