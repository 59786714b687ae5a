"""Collects sound models with their feeds: `python -m mutation.corpus FILE`.

They are the ones that the importer's tests run, ONNX's node tests, and some random graphs.
"""

import copy
import pickle
import sys
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from support.moves import random_graph

import graphkiln as gk
from benchmarks.conformance import as_arrays, node_tests

LARGEST_MODEL = 100_000
LARGEST_FEED = 20_000
RANDOM_GRAPHS = 60
IMPORTER_TESTS = Path(__file__).parents[1] / "frontends" / "onnx"


def from_importer_tests():
    """The first call of each model that they compile from memory."""
    found, compile_ = [], gk.compile

    def compile_and_watch(source, **options):
        model = compile_(source, **options)

        def run_and_note(feeds, *args, **keywords):
            del model.run
            results = model.run(feeds, *args, **keywords)
            found.append((copy.copy(source), copy.deepcopy(feeds)))
            return results

        if isinstance(source, onnx.ModelProto):
            model.run = run_and_note
        return model

    with mock.patch.object(gk, "compile", compile_and_watch):
        assert pytest.main([str(IMPORTER_TESTS), "--quiet", "-k", "not cpu and not test_limits"]) == 0
    return found


def from_node_tests():
    for test in node_tests():
        yield (
            test.model,
            dict(zip((info.name for info in test.model.graph.input), as_arrays(test.data_sets[0][0]))),
        )


def from_random_graphs():
    for graph in map(random_graph, range(RANDOM_GRAPHS)):
        yield graph.model(graph.outputs()), graph.feeds(0)


def collect():
    """Lists of examples. Each has one set of operators, so that a rare operator is drawn as often as any."""
    groups = defaultdict(list)
    for model, feeds in (*from_importer_tests(), *from_node_tests(), *from_random_graphs()):
        sizes = [x.size for x in feeds.values() if isinstance(x, np.ndarray)]
        if model.ByteSize() <= LARGEST_MODEL and max(sizes, default=0) <= LARGEST_FEED:
            operators = frozenset((node.domain, node.op_type) for node in model.graph.node)
            groups[operators].append((model.SerializeToString(), feeds))
    return list(groups.values())


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(collect()))
