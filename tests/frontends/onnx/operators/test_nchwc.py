import itertools
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime.capi import _pybind_state
from support import Const, assert_close, node_model, normal, onnxruntime_outputs, parse, run
from support.saved import saved_by_onnxruntime

import graphkiln as gk
from graphkiln.frontends.onnx.channel_blocks import NCHWC, VARIABLE
from graphkiln.system import topology

pytestmark = pytest.mark.filterwarnings("ignore:the model does not show")
needs_kernels = pytest.mark.skipif(
    all(kernel.domain != NCHWC for kernel in _pybind_state.get_all_opkernel_def()),
    reason="ONNX Runtime has no blocked kernels for this processor",
)


def weights(*shape):
    return normal(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))


def network(body, channels, **constants):
    graph = f"(float[n, {channels}, h, w] x) => (float[?, ?, ?, ?] y) {{ {body} }}"
    return parse(graph, **constants), channels


NETWORKS = {
    "residual": network(
        """c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, stem, bias) r = Relu(c)
        p = MaxPool<kernel_shape = [2, 2], ceil_mode = 1>(r)
        d = Conv<pads = [1, 0, 1, 0]>(p, tall) s = Add(d, p) t = Relu(s) y = GlobalAveragePool(t)""",
        3,
        stem=weights(32, 3, 3, 3),
        bias=normal(32),
        tall=weights(32, 32, 3, 1),
    ),
    "padded channels": network(
        """c = Conv(x, wide) h1 = HardSigmoid(c) m = Mul(c, h1)
        d = Conv<group = 24, pads = [1, 1, 1, 1]>(m, deep, bias) t = Tanh(d)
        k = BatchNormalization<epsilon = 0.01>(t, bias, bias, bias, spread)
        e = Conv(k, narrow) y = Transpose<perm = [0, 2, 3, 1]>(e)""",
        20,
        wide=weights(24, 20, 1, 1),
        deep=weights(24, 1, 3, 3),
        bias=normal(24),
        spread=normal(24) ** 2,
        narrow=weights(5, 24, 1, 1),
    ),
    "broadcast sum": network(
        """c = Conv(x, first) g = GlobalMaxPool(c) e = Conv(g, second) s = Add(c, e) r = Relu(s)
        y = Conv(r, second)""",
        8,
        first=weights(32, 8, 2, 3),
        second=weights(32, 32, 1, 1),
    ),
    "pyramid": network(
        """c = Conv(x, first) g = Conv<group = 2, dilations = [2, 1], pads = [2, 1, 2, 1]>(c, grouped)
        s = Sigmoid(g) m = Mul(g, s) j = Concat<axis = 1>(c, m) a = AveragePool<kernel_shape = [2, 2]>(j)
        u = Resize<mode = "linear">(a, , scales) y = Conv(u, last)""",
        16,
        first=weights(32, 16, 1, 1),
        grouped=weights(32, 16, 3, 3),
        scales=np.float32([1, 1, 2, 3]),
        last=weights(16, 64, 1, 1),
    ),
}


@needs_kernels
@pytest.mark.parametrize("name", NETWORKS)
def test_an_optimised_network_is_the_original_again(name, target, tmp_path):
    original, channels = NETWORKS[name]
    path = saved_by_onnxruntime(original, tmp_path / "model.onnx")
    assert any(node.domain == NCHWC for node in onnx.load(path).graph.node)
    assert "[0, 1, 3, 4, 2]" not in str(gk.parse_onnx(path))
    model = gk.compile(path, target=target)
    for batch, height, width in (1, 7, 6), (2, 8, 11):
        feeds = {"x": normal(batch, channels, height, width)}
        assert_close(model.run(feeds)["y"], onnxruntime_outputs(original, feeds)[0])


def blocked_node(op_type, *inputs, **attributes):
    model, feeds = node_model(op_type, *inputs, domain=NCHWC, symbolic=True, **attributes)
    model.opset_import.append(helper.make_opsetid(NCHWC, 1))
    return model, feeds


X = normal(2, 32, 6, 7)
WINDOWS = [
    {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 0, 1]},
    {"kernel_shape": [3, 2], "strides": [2, 3], "auto_pad": "SAME_LOWER"},
    {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1},
    {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "pads": [1, 1, 1, 1]},
    {"kernel_shape": [7, 2], "strides": [2, 2]},
]
NODES = [
    ("ReorderInput", [normal(2, 20, 3, 5)], {}),
    ("ReorderInput", [normal(2, 3, 5, 20)], {"channels_last": 1}),
    ("ReorderInput", [normal(0, 16, 3, 5)], {}),
    ("ReorderOutput", [X], {"channels": 27}),
    ("ReorderOutput", [X], {"channels": 32, "channels_last": 1}),
    ("GlobalMaxPool", [X], {}),
    ("GlobalAveragePool", [X], {}),
    ("Upsample", [X], {"scales": [1, 1, 3, 2]}),
    *(
        ("Upsample", [X], {"scales": [1, 1, 3, 2], "mode": "linear", "coordinate_transformation_mode": mode})
        for mode in ("asymmetric", "align_corners", "half_pixel")
    ),
    *(("MaxPool", [X], window) for window in WINDOWS),
    ("MaxPool", [X], {"kernel_shape": [2, 2], "dilations": [2, 3], "storage_order": 1}),
    *(
        ("AveragePool", [X], {**window, "count_include_pad": counts})
        for window, counts in itertools.product(WINDOWS, (0, 1))
    ),
    ("Conv", [X, weights(48, 32, 2, 3)], {"auto_pad": "SAME_UPPER", "activation": "Tanh"}),
    ("Conv", [X, Const(weights(32, 1, 3, 3))], {"group": 32, "strides": [1, 2]}),
    ("Conv", [normal(2, 1, 5, 5), Const(weights(32, 1, 3, 3))], {}),
    (
        "Conv",
        [X, Const(weights(32, 16, 1, 1)), Const(normal(32)), normal(2, 32, 6, 7, seed=1)],
        {"group": 2, "activation": "Clip", "activation_params": [0.0, 1.5]},
    ),
]


@needs_kernels
@pytest.mark.parametrize(("op_type", "inputs", "attributes"), NODES)
def test_one_node_reads_and_writes_the_blocks_as_onnx_runtime_does(op_type, inputs, attributes):
    model, feeds = blocked_node(op_type, *inputs, **attributes)
    assert_close(run(model, feeds, "ref")[0], onnxruntime_outputs(model, feeds)[0])


@needs_kernels
@pytest.mark.parametrize(
    "between",
    [
        "m = Add(p, row)",
        "m = Concat<axis = 2>(p, p)",
        "a, b = Split<axis = 1, num_outputs = 2>(p) m = Concat<axis = 1>(b, a)",
        "m = Softmax<axis = 1>(p)",
    ],
)
def test_other_operators_see_the_blocks_as_they_lie(between, target):
    model = parse(
        f"""(float[1, 32, 3, 4] x) => (y) {{
            p = {NCHWC}.ReorderInput(x) {between} y = {NCHWC}.ReorderOutput<channels = 32>(m)
        }}""",
        row=normal(32, 1, 4),
    )
    model.opset_import.append(helper.make_opsetid(NCHWC, 1))
    feeds = {"x": normal(1, 32, 3, 4)}
    assert_close(run(model, feeds, target)[0], onnxruntime_outputs(model, feeds)[0])


def saved_with(block, maps, channels):
    """A convolution as a processor with this block would save it, its feeds, and the result."""
    kernel, feeds = weights(maps, channels, 2, 2), {"x": normal(1, channels, 3, 3)}
    head = f"(float[1, {channels}, 3, 3] x) => (y)"
    (expected,) = onnxruntime_outputs(parse(head + "{ y = Conv(x, w) }", w=kernel), feeds)
    inner = block if channels >= block else 1
    padded = np.pad(kernel, [(0, -maps % block), (0, -channels % inner), (0, 0), (0, 0)])
    order = [
        padded[first + m, start + c, row, column]
        for first in range(0, len(padded), block)
        for start in range(0, padded.shape[1], inner)
        for row, column, c, m in np.ndindex(2, 2, inner, block)
    ]
    first = f"{NCHWC}.ReorderInput" if channels >= block else "Identity"
    model = parse(
        head + f"{{ p = {first}(x) c = {NCHWC}.Conv(p, w) y = {NCHWC}.ReorderOutput<channels = {maps}>(c) }}",
        w=np.reshape(order, padded.shape),
    )
    model.opset_import.append(helper.make_opsetid(NCHWC, 1))
    return model, feeds, expected


@pytest.mark.parametrize("block", [8, 16])
@pytest.mark.parametrize(("maps", "channels"), [(24, 16), (5, 3), (16, 8), (32, 20)])
def test_the_shapes_tell_the_block(block, maps, channels, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(24 - block))
    model, feeds, expected = saved_with(block, maps, channels)
    assert_close(run(model, feeds, "ref")[0], expected)


@pytest.mark.parametrize(("block", "features"), [(8, {"avx2"}), (16, {"avx2", "avx512f"})])
def test_where_they_do_not_the_processor_does_with_a_warning(block, features, monkeypatch):
    monkeypatch.setattr(topology, "host_triple", lambda: "x86_64-unknown-linux-gnu")
    monkeypatch.setattr(topology, "host_features", lambda: features)
    model, feeds, expected = saved_with(block, 32, 16)
    with pytest.warns(match=f"read with {block}.*{VARIABLE}"):
        assert_close(run(model, feeds, "ref")[0], expected)


@pytest.mark.parametrize("block", [8, 16])
def test_a_processor_without_blocks_needs_to_be_told(block, monkeypatch):
    monkeypatch.setattr(topology, "host_triple", lambda: "aarch64-unknown-linux-gnu")
    model, feeds, expected = saved_with(block, 32, 16)
    with pytest.raises(gk.UnsupportedError, match=VARIABLE):
        run(model, feeds, "ref")
    monkeypatch.setenv(VARIABLE, "4")
    with pytest.raises(gk.UnsupportedError, match="must be 8 or 16"):
        run(model, feeds, "ref")
    monkeypatch.setenv(VARIABLE, str(block))
    with warnings.catch_warnings(action="error"):
        assert_close(run(model, feeds, "ref")[0], expected)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "complaint"),
    [
        ("ReorderInput", [normal(4, 4)], {}, "rank 4"),
        ("ReorderOutput", [X], {"channels": 3}, "does not hold 3 channels"),
        ("GlobalMaxPool", [normal(1, 12, 2, 2)], {}, "do not make blocks"),
        ("Conv", [X, Const(weights(12, 32, 1, 1))], {}, "do not make blocks"),
        ("Conv", [X, Const(weights(32, 32, 1, 1))], {"group": 0}, "do not make blocks"),
        ("Upsample", [X], {"scales": [1, 2, 2, 2]}, "scales"),
    ],
)
def test_what_makes_no_blocks_is_refused(op_type, inputs, attributes, complaint, monkeypatch):
    monkeypatch.setenv(VARIABLE, "16")
    with pytest.raises(gk.Error, match=complaint):
        run(*blocked_node(op_type, *inputs, **attributes), "ref")
