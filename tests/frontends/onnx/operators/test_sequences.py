import numpy as np
import pytest
from support import assert_close, assert_native, normal, parse
from support.calls import assert_same, check_calls

import graphkiln as gk

RAGGED = [normal(2, 3), normal(0, 3), normal(4, 3)]


def test_a_fed_sequence_is_edited_at_positions_given_at_run_time(target):
    proto = parse("""(seq(float[N, 3]) s, float[M, 3] x, int64 at) => (seq(float[]) u, item, count, joined) {
        t = SequenceInsert(s, x, at)
        u = SequenceErase(t)
        picked = SequenceAt(u, at)
        item = Neg(picked)
        count = SequenceLength(t)
        joined = ConcatFromSequence <axis = 0> (t)
    }""")
    calls = [(RAGGED, normal(1, 3), at) for at in (0, 2, -1, -3)]
    model = check_calls(proto, target, *calls, (RAGGED[:1], normal(5, 3), 0))
    assert model.stats.compilations == 1
    with pytest.raises(gk.InputError, match="SequenceInsert 't': the position 4 is out of range"):
        model.run({"s": RAGGED, "x": normal(1, 3), "at": 4})
    with pytest.raises(gk.InputError, match="ConcatFromSequence 'joined'"):
        model.run({"s": [normal(2, 2)], "x": normal(1, 3), "at": 0})


def test_a_sequence_of_known_tensors_needs_no_host_step(target):
    proto = parse(
        """(float[N] x, float[N] y) => (item, stacked, count) {
            empty = SequenceEmpty()
            s = SequenceInsert(empty, x)
            t = SequenceInsert(s, y, zero)
            z = Add(x, y)
            u = SequenceInsert(t, z, last)
            v = SequenceErase(u, zero)
            item = SequenceAt(v, last)
            stacked = ConcatFromSequence <axis = -1, new_axis = 1> (u)
            count = SequenceLength(v)
        }""",
        zero=0,
        last=-1,
    )
    model = check_calls(proto, target, *((normal(n), normal(n, seed=1)) for n in (3, 1)))
    assert_native(model, target)


@pytest.mark.parametrize(
    "node",
    [
        "<axis = 1> (x)",
        "<axis = -1, keepdims = 0> (x)",
        "<axis = 1, keepdims = 0> (x, one)",
        "<axis = 1> (x, two)",
        "<axis = 1> (x, lengths)",
    ],
)
def test_split_to_sequence(target, node):
    graph = f"""(float[2, N] x, int64[2] lengths, int64 at) => (seq(float[]) s, item, count, joined) {{
        s = SplitToSequence {node}
        item = SequenceAt(s, at)
        count = SequenceLength(s)
        joined = ConcatFromSequence <axis = 0> (s)
    }}"""
    calls = [(normal(2, 4), np.array([2, 2]), at) for at in (0, -1)]
    check_calls(parse(graph, one=1, two=2), target, *calls)
    ragged = parse(graph.replace("<axis = 0>", "<axis = -1>"), one=1, two=2)
    check_calls(ragged, target, *((normal(2, 5), np.array([1, 4]), at) for at in (1, -1)))


def test_pieces_of_one_tensor_are_read_without_a_host_step(target):
    proto = parse(
        """(float[N, 2] x, int64 at) => (item) { s = SplitToSequence(x, three)  item = SequenceAt(s, at) }""",
        three=3,
    )
    model = check_calls(proto, target, *((normal(n, 2), at) for n, at in ((7, 2), (7, -2), (3, 0))))
    assert_native(model, target)
    for at in (3, -4):
        with pytest.raises(gk.InputError, match="out of range"):
            model.run({"x": normal(7, 2), "at": at})


def test_many_lengths_that_come_from_data(target):
    graph = """(float[N] x, int32[20] parts, int64 at) => (y)
        { s = SplitToSequence(x, parts) y = SequenceAt(s, at) }"""
    model, parts = gk.compile(parse(graph), target=target), np.arange(20, dtype=np.int32) % 3
    assert model.run({"x": np.arange(19.0), "parts": parts, "at": 17})["y"].tolist() == [16, 17]
    with pytest.raises(gk.InputError, match="cannot be split"):
        model.run({"x": np.arange(20.0), "parts": parts, "at": 0})


APPENDING = """(int64 m, float[N] x) => (joined) {{
    empty = SequenceEmpty()
    y, s = Loop(m, "", x, empty) <body = g (int64 i, bool c, a, seq(float[]) t) => (d, b, seq(float[]) u) {{
        d = Identity(c)  b = {step}  u = SequenceInsert(t, b)
    }}>
    joined = ConcatFromSequence <axis = 0, new_axis = {new_axis}> (s)
}}"""


@pytest.mark.parametrize("new_axis", [0, 1])
def test_a_list_that_a_loop_appends_to_needs_no_host_step(target, new_axis):
    proto = parse(APPENDING.format(step="Sin(a)", new_axis=new_axis))
    model = check_calls(proto, target, (3, normal(3)), (1, normal(5)))
    assert_native(model, target)
    with pytest.raises(gk.InputError, match="empty sequence"):
        model.run({"m": 0, "x": normal(3)})


def test_a_loop_appends_tensors_of_different_shapes(target):
    proto = parse(APPENDING.format(step="Concat <axis = 0> (a, x)", new_axis=0))
    model = check_calls(proto, target, (4, normal(3)), (1, normal(2)))
    assert target == "ref" or model.stats.native_steps > 0


def test_a_loop_reads_the_sequence_that_it_builds(target):
    proto = parse(
        """(int64 m, float[2] x) => (seq(float[2]) s) {
            empty = SequenceEmpty()
            s = Loop(m, "", empty) <body = g (int64 i, bool c, seq(float[2]) t) => (d, seq(float[2]) u) {
                d = Identity(c)
                is_first = Equal(i, zero)
                item = If(is_first) <then_branch = g () => (a) { a = Identity(x) },
                                     else_branch = g () => (b) {
                                         before = SequenceAt(t, last)  b = Add(before, x)
                                     }>
                u = SequenceInsert(t, item)
            }>
        }""",
        zero=0,
        last=-1,
    )
    assert check_calls(proto, target, *((m, normal(2)) for m in (3, 0, 1))).stats.compilations == 1


def test_the_tensors_of_a_sequence_may_differ_in_rank(target):
    proto = parse("(seq(float[]) s, int64 at) => (y) { x = SequenceAt(s, at)  y = Neg(x) }")
    mixed = [normal(2), normal(2, 3), normal(5), normal()]
    assert check_calls(proto, target, *((mixed, at) for at in range(4))).stats.compilations == 3


def test_sequence_map_takes_sequences_tensors_and_outer_values(target):
    proto = parse("""(seq(float[]) s, seq(float[]) t, float[3] x) => (seq(float[]) u, seq(int64[2]) v) {
        outside = Neg(x)
        u, v = SequenceMap(s, t, x) <body = g (float[N, 3] a, float[N, 3] b, float[3] c)
                => (float[N, 3] y, int64[2] z) {
            p = Mul(a, b)  q = Add(p, c)  y = Mul(q, outside)  z = Shape(a)
        }>
    }""")
    model, x = gk.compile(proto, target=target), normal(3)
    for items in (RAGGED, []):
        outputs = model.run({"s": items, "t": items, "x": x})
        assert_same(outputs["u"], [(item * item + x) * -x for item in items])
        assert_same(outputs["v"], [np.array(item.shape) for item in items])
    with pytest.raises(gk.InputError, match="equally long"):
        model.run({"s": RAGGED, "t": RAGGED[:2], "x": x})


def test_an_optional_input_may_be_none_or_left_out(target):
    proto = parse("""(float[N] x, optional(float[N]) extra) => (y, optional(float[N]) same) {
        has = OptionalHasElement(extra)
        y = If(has) <then_branch = g () => (a) { e = OptionalGetElement(extra)  a = Add(x, e) },
                     else_branch = g () => (b) { b = Neg(x) }>
        same = Identity(extra)
    }""")
    model, x = gk.compile(proto, target=target), normal(3)
    for feeds, y in (({"extra": x}, x + x), ({"extra": None}, -x), ({}, -x)):
        outputs = model.run({"x": x, **feeds})
        assert_close(outputs["y"], y)
        assert_same(outputs["same"], feeds.get("extra"))


@pytest.mark.parametrize(
    ("kind", "making"), [("float[2]", "Identity"), ("seq(float[2])", "SequenceConstruct")]
)
def test_a_branch_decides_whether_an_optional_is_empty(target, kind, making):
    graph = f"""(bool c, float[2] x) => (optional({kind}) y, has) {{
        y = If(c) <then_branch = g () => (a) {{ e = {making}(x)  a = Optional(e) }},
                   else_branch = g () => (b) {{ b = Optional <type: type_proto = {kind}> () }}>
        has = OptionalHasElement(y)
        element = OptionalGetElement(y)
    }}"""
    check_calls(
        parse(graph.replace("element = OptionalGetElement(y)", "")),
        target,
        (True, normal(2)),
        (False, normal(2)),
    )
    model = gk.compile(parse(graph.replace("y, has)", "y, element)")), target=target)
    with pytest.raises(gk.InputError, match="OptionalGetElement 'element': the optional is empty"):
        model.run({"c": False, "x": normal(2)})


def test_sequences_belong_to_the_caller(target):
    model = gk.compile(parse("(seq(float[]) s) => (seq(float[]) t) { t = Identity(s) }"), target=target)
    (item,) = model.run({"s": RAGGED[:1]})["t"]
    assert not np.shares_memory(item, RAGGED[0])
    assert_same(model.run({"s": [[1, 2]]})["t"], [np.float32([1, 2])])
    assert str(model.outputs[0]) == "t: sequence of float32[?]"
    for wrong in (normal(2), None, [np.array(["a"])]):
        with pytest.raises(gk.InputError, match="'s'"):
            model.run({"s": wrong})
    with pytest.raises(gk.InputError, match="not a plain tensor"):
        model.run({"s": RAGGED}, into={"t": np.empty((), object)})


@pytest.mark.parametrize(
    ("node", "complaint"),
    [
        ("Shape(s)", "must be a tensor, but is sequence of float32"),
        ("SequenceLength(x)", "must be a sequence"),
        ("ConcatFromSequence <axis = 0> (x)", "must be a sequence"),
        ("SequenceInsert(s, two)", "do not go together"),
        ("SequenceAt(s, two)", "out of range"),
    ],
)
def test_misused_sequences_are_refused(node, complaint):
    with pytest.raises(gk.ModelError, match=complaint):
        gk.compile(
            parse(f"(float[3] x) => (y) {{ s = SequenceConstruct(x)  y = {node} }}", two=2), target="ref"
        )
