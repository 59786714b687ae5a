import json

import pytest
from support import normal, parse

import graphkiln as gk


def stating(text):
    model = parse("(float[n, m] x) => (y) { y = Neg(x) }")
    model.metadata_props.add(key="graphkiln.requirements", value=text)
    return model


@pytest.mark.parametrize(
    "condition",
    [
        "size('x', 0) % 2 == 0",
        "size('x', 0) * 2 - 1 < size('x', 1) + -1",
        "max(size('x', 0) // 2, 1) != min(size('x', 1), 2, 3)",
        "size('x', 0) <= 1 or (3 <= size('x', 0) and size('x', 1) == 2)",
    ],
)
def test_a_call_is_refused_just_where_python_finds_the_condition_false(condition):
    model = gk.compile(stating(json.dumps([condition])), target="ref")
    for shape in [(n, m) for n in range(5) for m in range(5)]:
        if eval(condition, {"size": lambda _, axis, shape=shape: shape[axis]}):
            assert model.run({"x": normal(*shape)})["y"].shape == shape
        else:
            with pytest.raises(gk.InputError, match="was traced for inputs with"):
                model.run({"x": normal(*shape)})


@pytest.mark.parametrize(
    "text",
    ["", "3", "[3]", '["1 +"]', '["exit() == 1"]', "[\"size('z', 0) == 1\"]", "[\"size('x', 2) == 1\"]"],
)
def test_bad_metadata(text):
    with pytest.raises(gk.ModelError, match="does not suit"):
        gk.compile(stating(text), target="ref")


@pytest.mark.parametrize("target", ["cpu", "ref"])
def test_an_assertion_is_checked_though_nothing_reads_it(target):
    model = parse("(float[n] x) => (y) { y = Neg(x) is_nan = IsNaN(x) holds = Not(is_nan) }")
    model.graph.node[-1].name = "graphkiln.assertion 0: no NaN"
    compiled, x = gk.compile(model, target=target), normal(5)
    assert compiled.run({"x": x})["y"].tolist() == (-x).tolist()
    x[3] = float("nan")
    with pytest.raises(gk.InputError, match=r"no NaN.*does not hold"):
        compiled.run({"x": x})
