"""Each engine as a function that loads a model, and returns a call that runs it on fixed feeds."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

Feeds = Mapping[str, np.ndarray]
Call = Callable[[], list[np.ndarray]]


def graphkiln(model: Path | bytes, feeds: Feeds, threads: int) -> Call:
    import graphkiln as gk

    compiled = gk.compile(model, threads=threads)
    return lambda: list(compiled.run(feeds).values())


def saved(model: Path, feeds: Feeds, threads: int) -> Call:
    import graphkiln as gk

    loaded = gk.load(model, threads=threads)
    return lambda: list(loaded.run(feeds).values())


def onnxruntime(model: Path | bytes, feeds: Feeds, threads: int) -> Call:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)


def openvino(model: Path | bytes, feeds: Feeds, threads: int, precision: str = "f32") -> Call:
    """It is given the shapes of the feeds, and held to a precision, since it would choose one by itself."""
    import openvino as ov

    core = ov.Core()
    graph = core.read_model(model)
    graph.reshape({name: list(array.shape) for name, array in feeds.items()})
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return lambda: list(request.infer(dict(feeds), share_inputs=True).values())
