import numpy as np
import onnx.parser
import pytest
from support import assert_close, normal, onnxruntime_outputs, parse, run

import graphkiln as gk
from graphkiln.frontends.onnx.operators import all_operators


def with_functions(graph, *functions, opset=21):
    header = f'<domain: "local", opset_import: ["" : {opset}, "local" : 1]> '
    model = parse(graph)
    model.opset_import.add(domain="local", version=1)
    model.functions.extend(onnx.parser.parse_function(header + function) for function in functions)
    return model


LEAKY = "Leaky <slope: float = 0.5> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }"
X = normal(2, 3)


def test_attributes_pass_through_nested_calls_and_have_defaults(target):
    model = with_functions(
        "(float[N, 3] x) => (a, b) { a = local.Twice <s = 0.25> (x)  b = local.Twice(x) }",
        "Twice <s> (y) => (x) { z = local.Leaky <slope: float = @s> (y)  x = Add(z, z) }",
        LEAKY,
    )
    given, defaulted = run(model, {"x": X}, target)
    assert_close(given, 2 * np.maximum(X, X / 4))
    assert_close(defaulted, 2 * np.maximum(X, X / 2))


def test_inputs_and_outputs_may_be_left_out():
    model = with_functions(
        '(float[2, 3] x, float top) => (a, b) { a = local.F(x)  "", b = local.F(x, "", top) }',
        "F (x, low, high) => (y, z) { y = Clip(x, low, high)  z = Neg(y) }",
    )
    whole, clipped = run(model, {"x": X, "top": 0.1}, "ref")
    assert_close(whole, X)
    assert_close(clipped, -np.minimum(X, 0.1))


def test_a_function_has_its_own_opset():
    model = with_functions(
        "(float[2, 3, 4] x) => (y) { y = local.F(x) }", "F (x) => (y) { y = Softmax(x) }", opset=11
    )
    (y,) = run(model, {"x": normal(2, 3, 4)}, "ref")
    assert_close(y.sum((1, 2)), np.ones(2, np.float32))


def test_overloads_are_told_apart():
    model = with_functions(
        "(float[2, 3] x) => (a, b) { a = local.F(x)  b = local.F(x) }",
        "F (x) => (y) { y = Neg(x) }",
        "F (x) => (y) { y = Abs(x) }",
    )
    model.functions[1].overload = model.graph.node[1].overload = "other"
    assert_close(np.stack(run(model, {"x": X}, "ref")), [-X, abs(X)])


def test_a_graph_given_to_a_function_reads_the_values_of_its_caller():
    model = with_functions(
        """(bool c, float[2, 3] x) => (y) {
            z = Abs(x)  y = local.When <then = g () => (a) { a = Neg(x) }> (c, z)
        }""",
        """When <then> (c, x) => (y) {
            y = If(c) <then_branch: graph = @then, else_branch = g () => (b) { b = Identity(x) }>
        }""",
    )
    assert_close(run(model, {"c": True, "x": X}, "ref")[0], -X)
    assert_close(run(model, {"c": False, "x": X}, "ref")[0], abs(X))


def test_each_call_draws_its_own_random_numbers():
    model = with_functions(
        "(float[2, 3] x) => (a, b) { a = local.F(x)  b = local.F(x) }",
        "F (x) => (y) { y = RandomNormalLike(x) }",
    )
    assert len(np.unique(run(model, {"x": X}, "ref"))) == 12


@pytest.mark.parametrize(
    ("call", "body", "error", "complaint"),
    [
        ("local.F(x)", "y = local.F(x)", gk.ModelError, "calls itself"),
        ("local.F(x)", "t = Nothing(x)  y = Else(t)", gk.UnsupportedError, "(?s)'Nothing'.*'Else'"),
        ("local.F <k = 1> (x)", "y = Neg(x)", gk.UnsupportedError, "the attribute 'k' of local.F"),
        ("local.F(x, x)", "y = Neg(x)", gk.UnsupportedError, "input 1 of local.F"),
        ("local.F(x)", "y = Add(x, outside)", gk.ModelError, "nothing defines the value 'outside'"),
        ("local.F(x)", "y = MatMul(x, x)", gk.ModelError, "F 'out': MatMul 'y'"),
    ],
)
def test_invalid_calls_are_refused(call, body, error, complaint):
    graph = f"(float[2, 3] x, float outside) => (out) {{ out = {call} }}"
    with pytest.raises(error, match=complaint):
        gk.compile(with_functions(graph, f"F (x) => (y) {{ {body} }}"), target="ref")


@pytest.mark.parametrize(
    "node", ["Elu(x)", "Elu <alpha = 0.3> (x)", "LogSoftmax <axis = 0> (x)", "Clip(x, , top)"]
)
def test_an_operator_without_an_importer_falls_back_on_its_body(monkeypatch, node):
    model = parse(f"(float[N, 3] x) => (y) {{ y = {node} }}", top=np.float32(0.2))
    monkeypatch.delitem(all_operators(), ("", model.graph.node[0].op_type))
    assert_close(run(model, {"x": X}, "ref")[0], onnxruntime_outputs(model, {"x": X})[0])


def test_a_fault_within_such_a_body_names_only_the_node_of_the_file(monkeypatch):
    monkeypatch.delitem(all_operators(), ("", "GreaterOrEqual"))
    with pytest.raises(gk.ModelError, match=r"^GreaterOrEqual 'y': the shapes"):
        gk.compile(parse("(float[2] a, float[3] b) => (y) { y = GreaterOrEqual(a, b) }"), target="ref")
