import pytest
from support import parse
from support.rewrites import Rewritten

from graphkiln.ops import Broadcast, Concat, Map, Reshape, Transpose

SPREAD = "rows = Expand(row, square) columns = Expand(column, square) others = Expand(other, square)"


def moved(nodes):
    inputs = "(float[1, 4] row, float[4, 1] column, float[1, 4] other)"
    return Rewritten(
        parse(f"{inputs} => (y) {{ {SPREAD} {nodes} }}", square=[4, 4], cube=[2, 2, 4], line=[16])
    )


@pytest.mark.parametrize(
    ("op_type", "nodes", "shape"),
    [
        (Map, "y = Sub(rows, others)", (1, 4)),
        (Concat, "y = Concat<axis = 1>(rows, others)", (1, 8)),
        (Transpose, "y = Transpose(rows)", (4, 1)),
        (Reshape, "y = Reshape(rows, cube)", (1, 1, 4)),
    ],
)
def test_work_on_what_repeats_is_done_once(op_type, nodes, shape):
    found = moved(nodes)
    assert [value.shape for value in found.values(op_type)] == [shape]
    assert isinstance(found.module.outputs[0].op, Broadcast)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Sub(rows, columns)",
        "y = Concat<axis = 1>(rows, columns)",
        "y = Concat<axis = 0>(rows, others)",
        "y = Reshape(rows, line)",
    ],
)
def test_a_result_that_does_not_repeat_is_left_alone(nodes):
    assert not moved(nodes).fired


def test_parts_keep_their_length_along_the_joined_axis():
    graph = """(float[1, 1] x, float[1, 4] z) => (y) {
        a = Expand(x, s) b = Expand(z, s) y = Concat<axis = 1>(a, b)
    }"""
    assert [value.shape for value in Rewritten(parse(graph, s=[4, 4])).values(Concat)] == [(1, 8)]
