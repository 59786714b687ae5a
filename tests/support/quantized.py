"""Helps to judge quantised models."""

import numpy as np
import onnx
from onnx import numpy_helper

from graphkiln.planner.ir.kernels import Bands, Gemm
from support import normal, parse, run
from support.plans import launches, planned


def residual_network():
    """It has channels of very different loudness, as trained networks do."""
    graph = """(float[N, 3, H, W] x) => (float[N, 10] y) {
        [stem] a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
        b = Relu(a)
        c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
        [inner] d = Conv<pads = [1, 1, 1, 1]>(c, w2)
        [sum] e = Add(d, c)
        [rectifier] f = Relu(e)
        [last] g = Conv(f, w3)
        h = GlobalAveragePool(g)
        i = Flatten(h)
        [head] y = Gemm<transB = 1>(i, w4, b4)
    }"""
    loudness = np.geomspace(1, 30, 16, dtype=np.float32).reshape(16, 1, 1)
    return parse(
        graph,
        w1=normal(16, 3, 3, 3) * loudness[:, None],
        b1=normal(16),
        w2=normal(16, 16, 3, 3) * loudness[:, None] / loudness / 12,
        w3=normal(24, 16, 1, 1) / loudness,
        w4=normal(10, 24),
        b4=normal(10),
    )


def images(count, seed=0):
    return [{"x": normal(2, 3, 8, 8, seed=seed + number)} for number in range(count)]


def relative_error(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    return np.linalg.norm(actual.astype(float) - expected) / np.linalg.norm(expected.astype(float))


def _subgraphs(graph):
    return [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]


def with_unsigned_weights(model):
    """A copy that means the same, with 128 added to each int8 weight and zero point.

    Without VNNI, ONNX Runtime's sums of uint8 times int8 saturate. Those of uint8 times uint8 are exact
    on every processor. The activations must be uint8 already.
    """
    model = onnx.ModelProto.FromString(model.SerializeToString())
    signed = {tensor.name for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.INT8}
    for tensor in model.graph.initializer:
        if tensor.name in signed:
            shifted = numpy_helper.to_array(tensor).view(np.uint8) ^ 128
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(shifted), tensor.name))
    model.graph.initializer.append(numpy_helper.from_array(np.array(128, np.uint8), "shifted_zero"))
    graphs = [model.graph]
    for graph in graphs:
        graphs += _subgraphs(graph)
        for node in graph.node:
            if node.op_type == "MatMulInteger" and len(node.input) == 3 and node.input[1] in signed:
                node.input.append("shifted_zero")
    return model


def loss(quantized, original, feeds):
    """The largest error of an output, on our reference target and on ONNX Runtime as users run it."""
    import onnxruntime

    onnx.checker.check_model(quantized, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")  # Without VNNI, its sums saturate.
    options.log_severity_level = 3
    theirs = onnxruntime.InferenceSession(quantized.SerializeToString(), options).run(None, feeds)
    if _subgraphs(quantized.graph):  # That entry does not reach weights that a subgraph reads from outside.
        unsigned = with_unsigned_weights(quantized).SerializeToString()
        theirs = onnxruntime.InferenceSession(unsigned, options).run(None, feeds)
    expected = run(original, feeds, "ref")
    return max(map(relative_error, [*run(quantized, feeds, "ref"), *theirs], 2 * expected))


def gemms(model, precision="fp32"):
    kernels = (launch.kernel for launch in launches(planned(model, precision=precision)))
    return [k.gemm if isinstance(k, Bands) else k for k in kernels if isinstance(k, Gemm | Bands)]


def operand_types(model, precision="fp32"):
    """The type in which each product kernel reads its activations."""
    return [kernel.lhs.dtype.name for kernel in gemms(model, precision)]


def stored_types(model, precision="fp32"):
    """The type that each kernel writes."""
    return [launch.kernel.store.dtype.name for launch in launches(planned(model, precision=precision))]


def random_codes(dtype, *shape, seed=0):
    """Every code is as likely as any other. Integers narrower than a byte wrap around."""
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape, np.uint8).astype(dtype)


def nbits_model(K, N, bits, size, level=0, zero_points=None, scale_type=np.float32):
    """A MatMulNBits, and the weights that it stands for. Its zero points are "packed", "float" or absent."""
    blocks, shifts = -(-K // size), np.arange(0, 8, bits, dtype=np.uint8)
    constants = {"w": random_codes(np.uint8, N, blocks, size * bits // 8), "s": normal(N, blocks) / 2**bits}
    constants["s"] = constants["s"].astype(scale_type).astype(np.float32)

    def unpacked(packed):
        return (packed[..., None] >> shifts & 2**bits - 1).reshape(*packed.shape[:-1], -1).astype(float)

    offsets = np.full((N, blocks), 2.0 ** (bits - 1))
    if zero_points == "packed":
        constants["z"] = random_codes(np.uint8, N, -(-blocks * bits // 8))
        offsets = unpacked(constants["z"])[:, :blocks]
    elif zero_points == "float":
        offsets = constants["z"] = (offsets + normal(N, blocks, seed=1)).astype(np.float32)
    attributes = f"K = {K}, N = {N}, bits = {bits}, block_size = {size}, accuracy_level = {level}"
    node = f"y = com.microsoft.MatMulNBits<{attributes}>(x, {', '.join(constants)})"
    weights = (unpacked(constants["w"]) - offsets[..., None]) * constants["s"][..., None]
    return parse(f"(float[m, {K}] x) => (y) {{ {node} }}", **constants), weights.reshape(N, -1)[:, :K].T
