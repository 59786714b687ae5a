"""All of ONNX's node tests, through `graphkiln.backend` on the CPU target.

They run in shares, because merely listing them takes seconds that other tests should not wait for.
To run some by name: `python -m benchmarks.conformance PATTERN`.
"""

import pytest
from onnx import TensorProto, helper

from benchmarks.conformance import failure, node_tests
from docs.operator_tables import how_it_runs
from graphkiln import backend
from graphkiln.frontends.onnx.catalogue import catalogue
from graphkiln.planner.native import NATIVE_TYPES

SHARES = 16

OTHER_DRAWS = "It expects the draws of NumPy's generator. ONNX leaves the generator open."
KNOWN_FAILURES = {
    "test_bernoulli": OTHER_DRAWS,
    "test_bernoulli_expanded": OTHER_DRAWS,
    "test_bernoulli_double": OTHER_DRAWS,
    "test_bernoulli_double_expanded": OTHER_DRAWS,
    "test_bernoulli_seed": OTHER_DRAWS,
    "test_bernoulli_seed_expanded": OTHER_DRAWS,
    "test_training_dropout": OTHER_DRAWS,
    "test_training_dropout_mask": OTHER_DRAWS,
    "test_training_dropout_default": OTHER_DRAWS,
    "test_training_dropout_default_mask": OTHER_DRAWS,
    "test_loop16_seq_none": "ONNX's comparison cannot take a sequence that holds a tensor of rank 0.",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "It counts what a window overhangs as padding. ONNX Runtime does not, and nor do we."
    ),
}


@pytest.fixture(scope="module")
def tests():
    return node_tests()


def should_be_native(graph, native_operators):
    """Whether the manual promises that no step of this graph runs in Python."""
    dtypes = [info.type.tensor_type.elem_type or TensorProto.STRING for info in (*graph.input, *graph.output)]
    return all(node.op_type in native_operators for node in graph.node) and all(
        helper.tensor_dtype_to_np_dtype(dtype) in NATIVE_TYPES for dtype in dtypes
    )


@pytest.mark.parametrize("share", range(SHARES))
def test_all_but_the_known_failures_pass(tests, share):
    native_operators = {entry.name for entry in catalogue() if how_it_runs(entry) == "native"}

    def engine(model):
        prepared = backend.prepare(model, target="cpu", seed=0)

        def run(inputs):
            outputs = prepared.run(inputs)
            assert prepared.model.stats.host_steps == 0 or not should_be_native(model.graph, native_operators)
            return outputs

        return run

    surprises = []
    for test in tests[share::SHARES]:
        why = failure(test, engine)
        if (why is not None) != (test.name in KNOWN_FAILURES):
            surprises.append(f"{test.name}: {why or 'it passes, so take it off the list'}")
    assert not surprises, "\n".join(surprises)


def test_each_known_failure_exists(tests):
    assert KNOWN_FAILURES.keys() <= {test.name for test in tests}
