"""Small models that between them reach every kind of kernel, in every precision."""

import numpy as np
from ml_dtypes import bfloat16
from support import normal, parse
from support.moves import graph_of_views, random_graph
from support.quantized import nbits_model, random_codes, residual_network

PADDED = "pads = [1, 1, 1, 1]"


def layers():
    yield "gemm", parse("(float[m, 1031] x) => (y) { p = MatMul(x, w) y = Relu(p) }", w=normal(1031, 300))
    yield "network", residual_network()
    for name, groups, shape in (
        ("winograd", 1, (134, 132, 3, 3)),
        ("depthwise", 132, (132, 1, 3, 3)),
        ("grouped", 3, (60, 44, 3, 2)),
    ):
        graph = f"(float[n, 132, h, w] x) => (y) {{ y = Conv<group = {groups}, {PADDED}>(x, f) }}"
        yield name, parse(graph, f=normal(*shape))
    graph = """(float[b, 6, q, 64] x, float[b, 2, k, 64] c, bool[q, k] mask)
        => (y) { y = Attention<is_causal = 1, softcap = 3.0>(x, c, c, mask) }"""
    yield "attention", parse(graph, opset=23)


def quantized_layers():
    graph = "(uint8[m, 4099] x) => (y) { y = MatMulInteger(x, w) }"
    yield "bytes", parse(graph, w=random_codes(np.int8, 4099, 21))
    for channels in 3, 10:
        graph = f"(uint8[n, {2 * channels}, h, w] x) => (y) {{ y = ConvInteger<group = 2, {PADDED}>(x, f) }}"
        yield f"bytes-conv{channels}", parse(graph, f=random_codes(np.int8, 40, channels, 2, 3))
    for bits, level, zero_points, scale_type in (
        (4, 4, None, bfloat16),
        (4, 4, None, np.float32),
        (8, 4, "packed", np.float32),
        (4, 0, None, np.float32),
        (2, 0, "float", np.float32),
    ):
        model, _ = nbits_model(192, 77, bits, 32, level, zero_points, scale_type)
        yield f"blocks{bits}-{level}-{zero_points}-{scale_type.__name__}", model


def random_graphs(count):
    for make in random_graph, graph_of_views:
        for seed in range(count):
            graph = make(seed)
            yield f"{make.__name__}{seed}", graph.model(graph.outputs())


def write(folder, count):
    """Gives each model's path, and the precisions at which to compile it."""
    groups = (
        (layers(), ("fp32", "bf16", "fp16")),
        (quantized_layers(), ("fp32",)),
        (random_graphs(count), ("fp32",)),
    )
    for models, precisions in groups:
        for name, model in models:
            (folder / f"{name}.onnx").write_bytes(model.SerializeToString())
            yield str(folder / f"{name}.onnx"), precisions
