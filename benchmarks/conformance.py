"""Counts the node tests of the installed `onnx` package that graphkiln and ONNX Runtime pass."""

import argparse
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from rich.console import Console
from rich.progress import track

from benchmarks.timing import print_table
from graphkiln import backend

Run: TypeAlias = Callable[[list[Any]], Sequence[Any]]
Engine: TypeAlias = Callable[[onnx.ModelProto], Run]


def node_tests() -> list[TestCase]:
    """The package ships them as code, which takes several seconds to run."""
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def failure(test: TestCase, engine: Engine) -> str | None:
    """Why an engine fails a test, by ONNX's own comparison and the test's own tolerances."""
    try:
        run = engine(test.model)
        for inputs, outputs in test.data_sets:
            Runner.assert_similar_outputs(as_arrays(outputs), run(as_arrays(inputs)), test.rtol, test.atol)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return None


def as_arrays(values: Sequence[Any]) -> list[Any]:
    arrays = (onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values)
    return [np.asarray(x) if isinstance(x, np.generic) else x for x in arrays]


def graphkiln(model: onnx.ModelProto) -> Run:
    return backend.prepare(model, target="cpu").run


def onnxruntime(model: onnx.ModelProto) -> Run:
    import onnxruntime as ort

    ort.set_default_logger_severity(4)
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, {spec.name: x for spec, x in zip(session.get_inputs(), inputs)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the tests whose names match this")
    pattern = parser.parse_args().pattern
    tests = [test for test in node_tests() if re.search(pattern, test.name)]
    rows = []
    for name, engine in (("graphkiln", graphkiln), ("ONNX Runtime", onnxruntime)):
        steps = track(tests, name, console=Console(stderr=True), transient=True)
        failures = {test.name: why for test in steps if (why := failure(test, engine))}
        if engine is graphkiln:
            print(*(f"{test}: {why}\n" for test, why in failures.items()), sep="")
        rows.append([name, str(len(tests) - len(failures)), str(len(failures))])
    print_table([f"{len(tests)} node tests of onnx {onnx.__version__}", "pass", "fail"], rows)
