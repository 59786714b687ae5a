import numpy as np
import pytest
from support import Const, assert_close, assert_native, node_model, normal, onnxruntime_outputs, run

import graphkiln as gk

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FEATURES, HIDDEN = 3, 5


def network(op_type, steps, batch, lengths=None, constant=Const, dtype=np.float32, **attributes):
    """A model with every input, and its feeds."""
    count, width = 1 + (attributes.get("direction") == "bidirectional"), GATES[op_type] * HIDDEN
    shapes = (count, width, FEATURES), (count, width, HIDDEN), (count, 2 * width)
    inputs = [
        normal(steps, batch, FEATURES, dtype=dtype),
        *(constant(normal(*s, dtype=dtype) / 2) for s in shapes),
    ]
    inputs += [None if lengths is None else np.int32(lengths), normal(count, batch, HIDDEN, dtype=dtype)]
    if op_type == "LSTM":
        inputs += [
            normal(count, batch, HIDDEN, dtype=dtype, seed=1),
            constant(normal(count, 3 * HIDDEN, dtype=dtype)),
        ]
    outputs = 2 + (op_type == "LSTM")
    return node_model(op_type, *inputs, outputs=outputs, symbolic=True, hidden_size=HIDDEN, **attributes)


def check(model, proto, feeds):
    for actual, expected in zip(model.run(feeds).values(), onnxruntime_outputs(proto, feeds), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("op_type", GATES)
def test_one_compilation_serves_every_batch_and_length(target, op_type):
    cases = [(4, 3, [4, 1, 2]), (1, 1, [1]), (9, 2, [3, 7]), (3, 2, [2, 0]), (2, 2, [0, 0])]
    model = gk.compile(network(op_type, *cases[0], direction="bidirectional")[0], target=target)
    for case in cases:
        check(model, *network(op_type, *case, direction="bidirectional"))
    assert_native(model, target)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("GRU", {"linear_before_reset": 1, "direction": "reverse", "clip": 0.8}),
        ("LSTM", {"input_forget": 1, "clip": 0.4}),
    ],
)
def test_variants_with_fed_weights(target, op_type, attributes):
    proto, feeds = network(op_type, 5, 2, constant=np.asarray, **attributes)
    check(gk.compile(proto, target=target), proto, feeds)


@pytest.mark.parametrize(
    ("names", "alphas", "betas"),
    [
        (
            ["HardSigmoid", "Relu", "Affine", "Sigmoid", "LeakyRelu", "ScaledTanh"],
            [0.3, 0.5, 0.1, 2],
            [0.4, -1, 0.7],
        ),
        (["Softsign", "Elu", "Softplus", "Tanh", "ThresholdedRelu", "Tanh"], [0.9, 0.2], [0.0]),
    ],
)
def test_activations_use_up_alphas_and_betas_in_order(names, alphas, betas):
    attributes = {
        "activation_alpha": np.float32(alphas).tolist(),
        "activation_beta": np.float32(betas).tolist(),
    }
    proto, feeds = network("LSTM", 3, 2, direction="bidirectional", activations=names, **attributes)
    check(gk.compile(proto, target="ref"), proto, feeds)


@pytest.mark.parametrize("op_type", GATES)
def test_the_batch_may_come_first(op_type):
    proto, feeds = network(op_type, 4, 3, [4, 1, 2], direction="bidirectional")
    history, *finals = onnxruntime_outputs(proto, feeds)
    proto, _ = network(op_type, 4, 3, [4, 1, 2], direction="bidirectional", layout=1)
    outputs = run(proto, {name: x.swapaxes(0, 1) if x.ndim == 3 else x for name, x in feeds.items()}, "ref")
    for actual, expected in zip(outputs, [np.moveaxis(history, 2, 0), *(y.swapaxes(0, 1) for y in finals)]):
        assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_floats(dtype):
    expected = onnxruntime_outputs(*network("GRU", 6, 2))
    for actual, wanted in zip(run(*network("GRU", 6, 2, dtype=dtype), "ref"), expected):
        assert_close(actual, wanted.astype(dtype), atol=1e-5 if dtype == np.float64 else None)


@pytest.mark.parametrize("lengths", [None, [0, 0]])
def test_an_input_without_steps_ends_in_zeros(target, lengths):
    history, *finals = run(*network("LSTM", 0, 2, lengths), target)
    assert history.shape == (0, 1, 2, HIDDEN)
    assert_close(np.stack(finals), np.zeros((2, 1, 2, HIDDEN), np.float32))


def test_lengths_beyond_the_input_are_refused(target):
    model = gk.compile(network("RNN", 2, 2, [0, 0])[0], target=target)
    for lengths in ([3, 1], [1, -1]):
        with pytest.raises(gk.InputError, match="'sequence_lens' must lie between"):
            model.run(network("RNN", 2, 2, lengths)[1])


def test_the_inputs_of_all_steps_are_projected_before_the_loop():
    before, after = str(gk.parse_onnx(network("LSTM", 4, 2)[0])).split(" loop{")
    assert before.count("matmul") == after.count("matmul") == 1


@pytest.mark.parametrize(
    ("attributes", "complaint"),
    [
        ({"hidden_size": 4}, "'W' must have the shape"),
        ({"direction": "bidirectional"}, "'W' must have the shape"),
        ({"activations": ["Tanh"] * 3}, "there must be 1 'activations'"),
        ({"activations": ["Gelu"]}, "the activation 'Gelu'"),
        ({"clip": -1.0}, "'clip' must be positive"),
    ],
)
def test_invalid_attributes_are_refused(attributes, complaint):
    proto, _ = node_model("RNN", normal(2, 1, 3), normal(1, 5, 3), normal(1, 5, 5), **attributes)
    with pytest.raises(gk.Error, match=complaint):
        gk.compile(proto, target="ref")
