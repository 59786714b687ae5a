import numpy as np
import pytest
from support import assert_close, assert_native, normal, onnxruntime_outputs, parse

import graphkiln as gk

KEPT = "row = Gather(x, i) keep = Greater(row, zero) found = NonZero(keep)"


def looped(body):
    return parse(
        f"""(float[C, 3] x, int64 trips) => (y) {{
            y = Loop(trips, yes) <body = step (int64 i, bool go) => (bool more, total) {{
                more = Identity(go) {KEPT} {body}
            }}>
        }}""",
        zero=np.float32(0),
        yes=np.array(True),
        flat=np.array([-1]),
        first=np.array([0]),
        second=np.array([1]),
    )


BODIES = {
    "a sum": "at = Squeeze(found) kept = Gather(row, at) total = ReduceSum<keepdims = 0>(kept)",
    "the rank": "at = Squeeze(found) shape = Shape(at) total = Size(shape)",
    "a shape that is used again": """at = Squeeze(found) shape = Shape(at) ones = ConstantOfShape(shape)
        doubled = Add(row, row) kept = Gather(doubled, at) both = Add(ones, kept)
        total = ReduceSum<keepdims = 0>(both)""",
    "two lengths": """low = Less(row, zero) others = NonZero(low) across = Transpose(others)
        table = Add(found, across) squeezed = Squeeze(table) shape = Shape(squeezed) total = Size(shape)""",
    "one length five times": " ".join(f"s{n} = Squeeze(found)" for n in range(5))
    + " m = Max(s0, s1, s2, s3, s4) r = Reshape(m, flat) total = ReduceSum(r)",
    "five lengths": " ".join(
        f"t{n} = Constant<value_float = 0.{n}>() g{n} = Greater(row, t{n}) f{n} = NonZero(g{n})"
        f" s{n} = Squeeze(f{n})"
        for n in range(5)
    )
    + "".join(f" r{n} = Size(s{n})" for n in range(5))
    + " a = Add(r0, r1) b = Add(r2, r3) c = Add(a, b) total = Add(c, r4)",
    "PyTorch's squeeze": """size = Shape<start = 1>(found) one = Equal(size, second)
        at = If(one) <then_branch = t () => (s) { s = Squeeze(found, second) },
                      else_branch = e () => (k) { k = Identity(found) }>
        shape = Shape(at) total = ReduceSum(shape)""",
    "a new axis": """at = Squeeze(found) kept = Gather(row, at) column = Unsqueeze(kept, first)
        total = ReduceSum<keepdims = 0>(column)""",
}


@pytest.mark.parametrize("body", BODIES.values(), ids=list(BODIES))
def test_a_rank_may_change_from_trip_to_trip(body, target):
    source = looped(body)
    model = gk.compile(source, target=target)
    for seed in 0, 1:
        feeds = {"x": normal(40, 3, seed=seed), "trips": np.array(40)}
        assert set((feeds["x"] > 0).sum(1)) == {0, 1, 2, 3}
        assert_close(model.run(feeds)["y"], onnxruntime_outputs(source, feeds)[0])
    assert model.stats.compilations == 1


def test_a_side_that_is_invalid_stops_only_the_runs_that_take_it(target):
    source = looped("at = Squeeze(found) two = Concat<axis = 0>(at, at) total = ReduceSum(two)")
    model, feeds = gk.compile(source, target=target), {"x": np.ones((40, 3), "f"), "trips": np.array(40)}
    assert_close(model.run(feeds)["y"], np.full((40, 1), 6))
    feeds["x"][35, 1:] = 0
    with pytest.raises(gk.InputError, match="Concat"):
        model.run(feeds)


def drawn(tail):
    return parse(
        f"""(float[n] chance) => (y) {{
            draw = RandomUniformLike(chance) keep = Less(draw, chance) found = NonZero(keep)
            at = Squeeze(found) {tail}
        }}"""
    )


def test_a_rank_may_follow_from_a_random_draw(target):
    model = gk.compile(drawn("shape = Shape(at) y = Concat<axis = 0>(shape, shape)"), target=target)
    for chance, expected in ([0, 2, 0], []), ([2, 2, 0], [2, 2]), ([0, 0, 0], [0, 0]):
        assert model.run({"chance": np.float32(chance)})["y"].tolist() == expected
    assert_native(model, target)


def test_a_draw_that_changes_the_rank_of_an_output_stops_the_run(target):
    model = gk.compile(drawn("y = Neg(at)"), target=target)
    assert model.run({"chance": np.float32([2, 0, 2])})["y"].tolist() == [0, -2]
    with pytest.raises(gk.InputError, match=r"Squeeze 'at'.*rank of an output"):
        model.run({"chance": np.float32([0, 0, 2])})
