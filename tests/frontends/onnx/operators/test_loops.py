import numpy as np
import pytest
from support import assert_close, assert_native, normal, parse
from support.calls import check_calls, feeds_for

import graphkiln as gk


def test_carried_values_change_together(target):
    proto = parse("""(int64 m, bool go, float[N] a, float[N] b) => (x, y, rows, numbers) {
        x, y, rows, numbers = Loop(m, go, a, b) <body = g (int64 i, bool c, float[N] p, float[N] q)
                => (bool d, float[N] p2, float[N] q2, float[3] row, int64 n) {
            d = Identity(c)  p2 = Identity(q)  q2 = Add(p, q)  row = Identity(p)  n = Identity(i)
        }>
    }""")
    calls = [
        (m, go, normal(3), normal(3, seed=1)) for m, go in ((5, True), (0, True), (4, False), (-2, True))
    ]
    model = check_calls(proto, target, *calls, (1, True, normal(3), normal(3)))
    assert_native(model, target)


def test_a_while_loop_stacks_as_many_rows_as_it_makes_trips(target):
    proto = parse(
        """(int64 start) => (last, path) {
            go = Greater(start, one)
            last, path = Loop("", go, start) <body = g (int64 i, bool c, int64 n)
                    => (bool d, int64 m, int64 row) {
                rest = Mod(n, two)
                is_odd = Equal(rest, one)
                m = If(is_odd) <then_branch = g () => (a) { t = Mul(n, three)  a = Add(t, one) },
                                else_branch = g () => (b) { b = Div(n, two) }>
                d = Greater(m, one)
                row = Identity(m)
            }>
        }""",
        one=1,
        two=2,
        three=3,
    )
    assert_native(check_calls(proto, target, (1,), (6,), (27,), (2,), (6171,)), target)


def test_carried_values_may_grow_and_shrink(target):
    proto = parse(
        """(int64 m, float[N, 2] x) => (grown, shrunk, total) {
            grown, shrunk = Loop(m, "", x, x) <body = g (int64 i, bool c, a, b) => (d, a2, b2) {
                d = Identity(c)
                scaled = Mul(b, b)
                a2 = Concat <axis = 0> (a, scaled)
                b2 = Slice(b, one, far)
            }>
            total = ReduceSum(grown)
        }""",
        one=[1],
        far=[1000],
    )
    model = gk.compile(proto, target=target)
    for trips, length in ((3, 4), (0, 2), (6, 3), (40, 50), (2, 0)):
        x = normal(length, 2)
        grown = np.concatenate([x, *(x[n:] ** 2 for n in range(trips))])
        outputs = model.run({"m": trips, "x": x})
        assert_close(outputs["grown"], grown)
        assert_close(outputs["shrunk"], x[trips:])
        assert_close(outputs["total"], grown.sum(keepdims=True))
    assert_native(model, target)


def test_nested_loops_read_the_values_of_both_scopes(target):
    proto = parse(
        """(int64 m, float[2, 4] x) => (y, sums) {
            outside = Tanh(x)
            y, sums = Loop(m, "", x) <body = g (int64 i, bool c, float[2, 4] a)
                    => (bool d, a2, float[2, 4] sum) {
                d = Identity(c)
                half = Mul(a, factor)
                a2, rows = Loop(i, "", half) <body = g (int64 j, bool e, b) => (bool f, b2, float[2, 4] row) {
                    f = Identity(e)  t = MatMul(b, w)  u = Add(t, outside)  b2 = Sin(u)  row = Mul(b2, half)
                }>
                sum = ReduceSum <keepdims = 0> (rows, zero)
            }>
        }""",
        w=normal(4, 4) / 2,
        factor=np.float32(0.5),
        zero=[0],
    )
    assert_native(check_calls(proto, target, *((m, normal(2, 4)) for m in (4, 0, 1, 7))), target)


def test_a_stack_keeps_its_rows_while_the_body_needs_other_memory(target):
    proto = parse("""(float[T, 8, 8] xs, float[8, 8] w) => (y) {
        rows = Scan(xs) <num_scan_inputs = 1, body = g (x) => (row) {
            a = MatMul(x, w)  b = MatMul(a, w)  c = MatMul(b, w)  row = Tanh(c)
        }>
        y = MatMul(rows, w)
    }""")
    check_calls(proto, target, *((normal(steps, 8, 8), normal(8, 8) / 3) for steps in (3, 1, 9)))


SLICES = """(int64 m, float[N] x) => (rows) {{
    rows = Loop(m, "") <body = g (int64 i, bool c) => (bool d, float[2] row) {{
        d = Identity(c)  first = Unsqueeze(i, zero)  last = Add(first, two)  row = Slice(x, {start}, last)
    }}>
}}"""


def test_rows_whose_size_only_the_body_knows(target):
    proto = parse(SLICES.format(start="first"), zero=[0], two=[2])
    assert_native(check_calls(proto, target, *((m, normal(6)) for m in (4, 0, 1))), target)


def test_rows_of_different_shapes_are_an_error(target):
    model = gk.compile(parse(SLICES.format(start="zero"), zero=[0], two=[2]), target=target)
    with pytest.raises(gk.InputError, match=r"Loop 'rows'.*same shape on every trip"):
        model.run({"m": 3, "x": normal(6)})


def test_the_body_can_end_a_loop_that_has_only_a_trip_count(target):
    proto = parse("""(int64 m) => (rows) {
        rows = Loop(m, "") <body = g (int64 i, bool c) => (d, row) { d = Not(c)  row = Identity(i) }>
    }""")
    check_calls(proto, target, (3,))


def test_the_largest_trip_count_stands_for_no_limit(target):
    proto = parse(
        """(int64 m, int64 stop) => (rows) {
            rows = Loop(m, go) <body = g (int64 i, bool c) => (d, int64 row) {
                d = Less(i, stop)  row = Identity(i)
            }>
        }""",
        go=True,
    )
    check_calls(proto, target, (2**63 - 1, 3), (-(2**63), 3), (2, 9))


def test_a_carried_scalar_may_become_a_matrix(target):
    proto = parse(
        """(int64 m, float[2, 3] x) => (y, rows) {
            y, rows = Loop(m, "", start) <body = g (int64 i, bool c, a) => (d, b, float[2, 3] row) {
                d = Identity(c)  b = Add(a, x)  row = Neg(b)
            }>
        }""",
        start=np.float32(1),
    )
    model, x = gk.compile(proto, target=target), normal(2, 3)
    for trips in (3, 200, 0, 1):
        outputs = model.run({"m": trips, "x": x})
        sums = 1 + np.arange(1, trips + 1, dtype=np.float32)[:, None, None] * x
        assert_close(outputs["y"], sums[-1] if trips else np.float32(1))
        assert_close(outputs["rows"], -sums)
    assert model.stats.compilations <= 3


def test_a_rank_that_changes_on_every_trip_unrolls_the_loop():
    proto = parse(
        """(int64 m, float[2] x) => (y) {
            y = Loop(m, "", x) <body = g (int64 i, bool c, a) => (d, b) {
                d = Identity(c)  b = Unsqueeze(a, zero)
            }>
        }""",
        zero=[0],
    )
    model = gk.compile(proto, target="ref")
    assert model.run({"m": 3, "x": normal(2)})["y"].shape == (1, 1, 1, 2)
    with pytest.raises(gk.Error, match="33 axes"):
        model.run({"m": 1000, "x": normal(2)})


def test_a_rank_that_never_settles_is_refused():
    graph = """(int64 m, float[2] x) => (y) {
        y = Loop(m, "", x) <body = g (int64 i, bool c, a) => (c, b) {
            odd = Mod(i, two)  s = Slice(shape, odd, two)  b = Reshape(a, s)
        }>
    }"""
    model = gk.compile(parse(graph, two=[2], shape=[1, 2]), target="ref")
    with pytest.raises(gk.UnsupportedError, match="still changes after"):
        model.run({"m": 1000, "x": normal(2)})


def test_a_body_that_never_runs_need_not_suit_the_shapes(target):
    proto = parse("""(int64 m, float[2, 3] x) => (y) {
        y = Loop(m, "", x) <body = g (int64 i, bool c, a) => (d, b) { d = Identity(c)  b = MatMul(a, x) }>
    }""")
    model, x = gk.compile(proto, target=target), normal(2, 3)
    assert_close(model.run({"m": 0, "x": x})["y"], x)
    with pytest.raises(gk.Error, match="Loop 'y': MatMul 'b'"):
        model.run({"m": 1, "x": x})


def test_a_value_that_is_carried_unchanged_stays_a_constant():
    proto = parse(
        """(int64 m, float[2, 3] x) => (y, same) {
            y, same = Loop(m, "", x, w) <body = g (int64 i, bool c, a, v) => (d, b, v2) {
                d = Identity(c)  t = Transpose(v)  b = MatMul(a, t)  v2 = Identity(v)
            }>
        }""",
        w=normal(3, 3),
    )
    check_calls(proto, "ref", (2, normal(2, 3)))
    assert "transpose" not in str(gk.parse_onnx(proto))


def test_a_bad_index_on_a_later_trip_names_its_node(target):
    proto = parse("""(int64 m, float[N] x) => (rows) {
        rows = Loop(m, "") <body = g (int64 i, bool c) => (d, row) { d = Identity(c)  row = Gather(x, i) }>
    }""")
    model, x = gk.compile(proto, target=target), normal(3)
    with pytest.raises(gk.InputError, match="Gather 'row'"):
        model.run({"m": 4, "x": x})
    assert_close(model.run({"m": 3, "x": x})["rows"], x)


def test_strings_are_carried_and_stacked(target):
    proto = parse("""(int64 m, string[2] s) => (y, z, rows) {
        y = Loop(m, "", s) <body = g (int64 i, bool c, a) => (d, b) {
            d = Identity(c)  b = StringConcat(a, s)
        }>
        z, rows = Loop(m, "", s) <body = g (int64 i, bool c, a) => (d, b, string[2] row) {
            d = Identity(c)  b = StringConcat(a, y)  row = Identity(a)
        }>
    }""")
    check_calls(proto, target, *((m, np.array(["a", "bc"], object)) for m in (2, 0)))


@pytest.mark.parametrize("seed", ["", ", seed = 3.0"])
def test_each_trip_draws_other_random_numbers(seed):
    proto = parse(f"""(int64 m) => (rows) {{
        rows = Loop(m, "") <body = g (int64 i, bool c) => (d, inner) {{
            d = Identity(c)
            inner = Loop(m, "") <body = g (int64 j, bool e) => (f, row) {{
                f = Identity(e)  row = RandomUniform <shape = [2], dtype = 11 {seed}> ()
            }}>
        }}>
    }}""")
    model = gk.compile(proto, target="ref")
    assert len(np.unique([model.run({"m": 4})["rows"] for _ in range(3)])) == 3 * 4 * 4 * 2


def test_scan_takes_any_axis_in_either_direction(target):
    proto = parse("""(float[B] start, float[B, T] x, float[T, B] y) => (last, forward, backward) {
        last, forward, backward = Scan(start, x, y) <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [0, -1], scan_output_directions = [0, 1],
            body = g (s, a, b) => (t, u, v) { p = Mul(s, a)  t = Add(p, b)  u = Identity(t)  v = Neg(s) }>
    }""")
    calls = [(normal(b), normal(b, t), normal(t, b, seed=1)) for b, t in ((3, 3), (2, 5), (1, 1))]
    model = check_calls(proto, target, *calls)
    outputs = model.run(feeds_for(proto, (normal(2), normal(2, 0), normal(0, 2))))
    assert [y.shape for y in outputs.values()] == [(2,), (0, 2), (2, 0)]
    assert_native(model, target)
    with pytest.raises(gk.InputError):
        model.run(feeds_for(proto, (normal(2), normal(2, 3), normal(4, 2))))


def test_the_scan_of_opset_8_has_a_batch_and_lengths(target):
    proto = parse(
        """(int64[B] lengths, float[B, 2] start, float[B, T, 2] x) => (last, sums) {
            last, sums = Scan(lengths, start, x) <num_scan_inputs = 1, directions = [1],
                body = g (float[2] s, float[2] a) => (float[2] t, float[2] u) {
                    t = Add(s, a)  u = Identity(t)
                }>
        }""",
        opset=8,
    )
    model = check_calls(proto, target, (np.array([4, 1, 3]), normal(3, 2), normal(3, 4, 2)))
    with pytest.raises(gk.InputError, match="longer than the inputs"):
        model.run(feeds_for(proto, (np.array([5]), normal(1, 2), normal(1, 4, 2))))


@pytest.mark.parametrize("counter", ["int64", "int64[1]", "int64[one]"])
@pytest.mark.parametrize(
    ("given", "taken"), [("bool", "bool"), ("bool[1]", "bool[1]"), ("bool[1]", ""), (None, "bool[1]")]
)
def test_the_counter_and_the_condition_have_the_ranks_that_the_body_declares(target, counter, given, taken):
    proto = parse(f"""(float[T, 3] x, int64[1] m, {given or "bool"} go) => (rows, flags) {{
        rows, flags = Loop(m, {"go" if given else '""'}) <body = g ({counter} i, {taken} c)
                => (d, row, flag) {{
            d = Identity(c)  row = Gather(x, i)  flag = Not(c)
        }}>
    }}""")
    go = np.full([1] if given == "bool[1]" else [], True)
    assert_native(check_calls(proto, target, (normal(4, 3), [4], go), (normal(5, 3), [2], go)), target)


def test_an_unrolled_trip_gets_the_declared_counter_too(target):
    proto = parse("""(int64 m, int64 start) => (total) {
        total = Loop(m, "", start) <body = g (int64[1] i, bool c, a) => (d, b) {
            d = Identity(c)  b = Add(a, i)
        }>
    }""")
    assert_close(gk.compile(proto, target=target).run({"m": 4, "start": 10})["total"], np.int64([16]))
