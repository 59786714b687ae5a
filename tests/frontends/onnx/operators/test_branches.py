import numpy as np
import onnx
import pytest
from support import assert_close, assert_native, normal, parse
from support.calls import check_calls

import graphkiln as gk
from graphkiln.ops import MatMul


def test_a_condition_on_data_is_a_branch_whose_results_may_differ_in_size(target):
    proto = parse("""(bool c, float[N, 3] x) => (float[?, 3] y, float[?, 3] z, float[?, 3] same) {
        doubled = Add(x, x)
        y, same = If(c) <
            then_branch = g () => (float[?, 3] a, float[?, 3] b) {
                a = Concat <axis = 0> (x, doubled)  b = Identity(x)
            },
            else_branch = g () => (float[?, 3] a, float[?, 3] b) { a = Neg(doubled)  b = Identity(a) }>
        z = Mul(y, y)
    }""")
    model = check_calls(proto, target, *((c, normal(n, 3)) for c in (True, False) for n in (2, 0, 5)))
    assert_native(model, target)


def test_nested_branches_read_values_and_initializers_from_outside(target):
    proto = parse(
        """(bool[1] c, bool d, float[N, 4] x) => (float[N, 4] y) {
            y = If(c) <
                then_branch = g () => (float[N, 4] a) {
                    r = Relu(x)
                    a = If(d) <then_branch = g () => (float[N, 4] t) { t = MatMul(r, w) },
                               else_branch = g () => (float[N, 4] t) { t = Sub(x, r) }> },
                else_branch = g () => (float[N, 4] a) { a = MatMul(x, w) }>
        }""",
        w=normal(4, 4),
    )
    calls = [(np.array([c]), d, normal(3, 4)) for c in (True, False) for d in (True, False)]
    assert_native(check_calls(proto, target, *calls), target)


SQUEEZE_IF_ONE = """
    count = Shape <start = 0, end = 1> (kept)
    is_one = Equal(count, one)
    y = If(is_one) <then_branch = g () => (a) { a = Squeeze(kept, zero) },
                    else_branch = g () => (b) { b = Identity(kept) }>
"""


def test_a_condition_on_shapes_is_a_guard(target):
    proto = parse(f"(float[N, 2] x) => (y) {{ kept = Neg(x) {SQUEEZE_IF_ONE} }}", one=[1], zero=[0])
    model = gk.compile(proto, target=target)
    for length, compilations in ((3, 1), (5, 1), (1, 2), (0, 2), (1, 2)):
        x = normal(length, 2)
        assert_close(model.run({"x": x})["y"], -x[0] if length == 1 else -x)
        assert model.stats.compilations == compilations


def test_a_rank_that_depends_on_data_compiles_once_for_each_rank(target):
    graph = (
        f"(float[4, 2] x, bool[4] mask) => (y) {{ kept = Compress <axis = 0> (x, mask) {SQUEEZE_IF_ONE} }}"
    )
    model, x = gk.compile(parse(graph, one=[1], zero=[0]), target=target), normal(4, 2)
    for mask in np.array([[1, 1, 0, 0], [0, 1, 0, 0], [1, 1, 1, 0], [0, 0, 0, 1], [0, 0, 0, 0]], bool):
        assert_close(model.run({"x": x, "mask": mask})["y"], x[mask][0] if mask.sum() == 1 else x[mask])
    assert model.stats.compilations == 2


def test_a_branch_that_does_not_suit_the_shapes_fails_only_when_taken(target):
    proto = parse(
        """(bool c, float[2, 3] x) => (y) {
            y = If(c) <then_branch = g () => (a) { a = MatMul(x, w) },
                       else_branch = g () => (b) { b = Neg(x) }>
        }""",
        w=normal(4, 3),
    )
    model, x = gk.compile(proto, target=target), normal(2, 3)
    assert_close(model.run({"c": False, "x": x})["y"], -x)
    with pytest.raises(gk.InputError, match=r"If 'y': MatMul 'a'.*cannot be multiplied"):
        model.run({"c": True, "x": x})


def test_each_branch_may_need_its_own_shape(target):
    proto = parse(
        """(bool c, float[2, K] x) => (y) {
            y = If(c) <then_branch = g () => (a) { a = MatMul(x, w) },
                       else_branch = g () => (b) { b = MatMul(x, v) }>
        }""",
        w=normal(4, 3),
        v=normal(6, 3),
    )
    model = check_calls(proto, target, (True, normal(2, 4)), (False, normal(2, 6)))
    assert_native(model, target)
    with pytest.raises(gk.InputError, match="MatMul 'b'"):
        model.run({"c": False, "x": normal(2, 4)})


def test_what_a_branch_needs_to_know_is_not_computed_unless_it_is_taken(target):
    proto = parse(
        """(bool c, int64[1] pick, float[3] x) => (y) {
            y = If(c) <
                then_branch = g () => (a) {
                    axes = Gather(table, pick)  u = Unsqueeze(x, axes)  a = Shape(u)
                },
                else_branch = g () => (b) { b = Identity(table) }>
        }""",
        table=[0, 1],
    )
    x = normal(3)
    calls = [(c, np.array([pick]), x) for c, pick in ((False, 9), (True, 1), (False, 9), (True, 0))]
    check_calls(proto, target, *calls)


def test_strings_pass_through_a_branch(target):
    proto = parse("""(bool c, string[N] s) => (y) {
        y = If(c) <then_branch = g () => (a) { a = StringConcat(s, s) },
                   else_branch = g () => (b) { b = Identity(s) }>
    }""")
    check_calls(proto, target, *((c, np.array(["a", "bc"], object)) for c in (True, False)))


@pytest.mark.parametrize(
    ("condition", "otherwise", "complaint"),
    [
        ("bool c", "(b) { b = Cast <to = 7> (x) }", "on one path"),
        ("bool c", "(b, d) { b = Neg(x)  d = Abs(x) }", "1 outputs, the other 2"),
        ("bool c", "(b) { b = Neg(nowhere) }", "nothing defines the value 'nowhere'"),
        ("bool[2] c", "(b) { b = Neg(x) }", "must be a single value"),
        ("float c", "(b) { b = Neg(x) }", "must be boolean"),
    ],
)
def test_invalid_branches_are_refused(condition, otherwise, complaint):
    proto = parse(f"""({condition}, float[3] x) => (y) {{
        y = If(c) <then_branch = g () => (a) {{ a = Abs(x) }}, else_branch = g () => {otherwise}>
    }}""")
    with pytest.raises(gk.ModelError, match=complaint):
        gk.compile(proto, target="ref")


def test_a_product_that_decides_a_rank_runs_natively_also_from_the_cache(monkeypatch, tmp_path):
    graph = f"""(float[N, 2] x) => (y) {{
        scores = MatMul(x, w)  mask = Greater(scores, bar)
        kept = Compress <axis = 0> (x, mask) {SQUEEZE_IF_ONE}
    }}"""
    proto = parse(graph, w=np.float32([1, -1]), bar=np.float32(0), one=[1], zero=[0])
    onnx.save(proto, path := tmp_path / "model.onnx")
    x, first = np.float32([[2, 1], [0, 1], [5, 3]]), gk.compile(path)
    for model in (first, first, gk.compile(path)):
        assert_close(model.run({"x": x})["y"], x[[0, 2]])
        assert_close(model.run({"x": x[:2]})["y"], x[0])
        monkeypatch.setattr(MatMul, "evaluate", None)


def test_a_random_number_cannot_decide_a_rank():
    graph = f"""(float[4] x) => (y) {{
        drawn = Bernoulli(x)  mask = Cast <to = 9> (drawn)  kept = Compress(x, mask) {SQUEEZE_IF_ONE}
    }}"""
    with pytest.raises(gk.UnsupportedError, match="a random number decides a rank"):
        gk.compile(parse(graph, one=[1], zero=[0]), target="ref").run({"x": [0.5] * 4})
