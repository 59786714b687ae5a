"""Forms that the standard forbids or leaves open, and that ONNX Runtime runs."""

import itertools

import numpy as np
import pytest
from support import Const, assert_close, node_model, normal, onnxruntime_outputs, parse, run

import graphkiln as gk

X = normal(1, 3, 4)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("ReduceSum", [X, Const([1, -2])], {"keepdims": 0}),
        ("ReduceMean", [X, Const([2, 1, 2, 2])], {}),
        ("ReduceMean", [X, np.array([2, 1, -1, 2])], {}),
        ("ReduceL2", [X], {"axes": [0, 2, 2], "keepdims": 0, "opset": 13}),
        ("Squeeze", [X, Const([0, -3])], {}),
        ("Squeeze", [X, np.array([0, 0])], {}),
        ("MeanVarianceNormalization", [X], {"axes": [1, 1, 2]}),
        ("FeatureVectorizer", [normal(2, 3, 2)], {"domain": "ai.onnx.ml", "inputdimensions": [5]}),
        (
            "FeatureVectorizer",
            [normal(2, 1, 2, 2), normal(2, 3)],
            {"domain": "ai.onnx.ml", "inputdimensions": [6, 3]},
        ),
    ],
)
def test_repeated_axes_and_features_of_any_rank(op_type, inputs, attributes, target):
    model, feeds = node_model(op_type, *inputs, symbolic=True, **attributes)
    assert_close(run(model, feeds, target)[0], onnxruntime_outputs(model, feeds)[0])


# ---------------------------------------------------------------- unknown operators


def choosing(chosen, otherwise="e = Neg(x)", condition="c = Identity(flag)"):
    return parse(
        f"""(float[n] x, bool flag) => (y) {{
            {condition}
            y = If(c) <then_branch = t () => (t) {{ {chosen} }}, else_branch = e () => (e) {{ {otherwise} }}>
        }}""",
        two=np.array(2),
        no=np.array(False),
    )


@pytest.mark.parametrize(
    "source",
    [
        choosing("t = Mystery<power = 3>(x)"),
        choosing("t = Mystery(x)", condition="n = Size(x) c = Greater(n, two)"),
        choosing(
            "t = If(flag) <then_branch = a () => (a) { a = Mystery(x) },"
            " else_branch = b () => (b) { b = Mystery(x) }>"
        ),
    ],
    ids=["on data", "on shapes", "nested"],
)
def test_an_unknown_operator_stops_only_the_runs_that_reach_it(source, target):
    model = gk.compile(source, target=target)
    assert model.run({"x": np.float32([1, 2]), "flag": np.array(False)})["y"].tolist() == [-1, -2]
    with pytest.raises(gk.Error, match="the operator 'Mystery' is not supported"):
        model.run({"x": np.float32([1, 2, 3]), "flag": np.array(True)})


def test_an_unknown_operator_behind_a_constant_is_never_reached():
    source = choosing("t = Mystery(x)", condition="c = Identity(no)")
    assert run(source, {"x": np.float32([1]), "flag": np.array(True)}, "ref")[0].tolist() == [-1]


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        (choosing("t = Mystery(x)", "e = Mystery(x)"), "Mystery"),
        (choosing("t = Mystery(x)", condition="c = Not(no)"), "Mystery"),
        (choosing("t = Mystery(x)", condition="c = Riddle(flag)"), "(?s)Riddle.*Mystery"),
        (choosing("t = Neg<power = 3>(x)"), "the attribute 'power'"),
    ],
)
def test_what_every_run_reaches_and_any_unknown_attribute_is_refused_at_once(source, complaint):
    with pytest.raises(gk.UnsupportedError, match=complaint):
        gk.compile(source, target="ref")


# ---------------------------------------------------------------- empty operands of Concat

JOINS = {
    "at the top": "y = Concat<axis = 0>(a, b, c)",
    "in a branch": """y = If(flag) <then_branch = t () => (t) { t = Concat<axis = 0>(a, b, c) },
                                    else_branch = e () => (e) { e = Identity(a) }>""",
    "with sizes from data": """hidden = Cast<to = 7>(flag) shape = Shape(b) same = Mul(shape, hidden)
        d = Reshape<allowzero = 1>(b, same) y = Concat<axis = -2>(a, d, c)""",
}


@pytest.mark.parametrize("join", JOINS.values(), ids=list(JOINS))
def test_an_empty_operand_need_not_fit(join, target):
    source = parse(f"(float[?, ?] a, float[?, ?] b, float[?, ?] c, bool flag) => (y) {{ {join} }}")
    model = gk.compile(source, target=target)
    for shapes in itertools.product([(2, 4), (0, 1)], [(3, 4), (0, 0)], [(1, 4), (0, 7)]):
        feeds = {name: normal(*shape) for name, shape in zip("abc", shapes)} | {"flag": np.array(True)}
        assert_close(model.run(feeds)["y"], onnxruntime_outputs(source, feeds)[0])
    with pytest.raises(gk.InputError, match="cannot be joined"):
        model.run({"a": normal(0, 4), "b": normal(2, 4), "c": normal(1, 3), "flag": np.array(True)})


@pytest.mark.parametrize("empty", [(0, 0), (0, 1), (0, 9)])
def test_a_loop_may_start_from_any_empty_tensor(empty, target):
    source = parse(
        """(float[n, 4] x, int64 trips) => (y) {
            y = Loop(trips, , start) <body = step (int64 i, bool go, float[?, ?] s) => (bool more, t) {
                more = Identity(go) t = Concat<axis = 0>(s, x)
            }>
        }""",
        start=normal(*empty),
    )
    model = gk.compile(source, target=target)
    for rows, trips in (2, 40), (2, 0), (0, 3):
        feeds = {"x": normal(rows, 4), "trips": np.array(trips)}
        assert_close(model.run(feeds)["y"], onnxruntime_outputs(source, feeds)[0])


def test_fixed_sizes_may_differ_while_one_operand_is_empty(target):
    source = parse(
        """(float[n, 1] a, float[3, 4] b, bool flag) => (y) {
            y = If(flag) <then_branch = t () => (t) { t = Concat<axis = 0>(a, b) },
                          else_branch = e () => (e) { e = Neg(b) }>
        }"""
    )
    model, feeds = gk.compile(source, target=target), {"b": normal(3, 4), "flag": np.array(True)}
    assert_close(model.run({**feeds, "a": normal(0, 1)})["y"], feeds["b"])
    with pytest.raises(gk.InputError, match="cannot be joined"):
        model.run({**feeds, "a": normal(2, 1)})
