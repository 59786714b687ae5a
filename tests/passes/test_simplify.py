import numpy as np
import pytest
from support import parse
from support.rewrites import Rewritten

from graphkiln.ops import Constant, Map

CONSTANTS = {"one": np.float32(1), "zero": np.float32(0), "none": 0, "unit": 1, "yes": True, "no": False}
INPUTS = "(float[n, n] x, float[n, n] z, int64[n, n] i, bool[n, n] c, float16[n, n] h)"
POSITIONS = "s = Size(x) r = Range(none, s, unit)"


def simplified(nodes, **keywords):
    return Rewritten(parse(f"{INPUTS} => (y) {{ {nodes} }}", **CONSTANTS), **keywords)


@pytest.mark.parametrize(
    ("rewrite", "nodes", "near_miss"),
    [
        ("neutral_operand", "y = Mul(one, x)", "y = Mul(zero, x)"),
        ("neutral_operand", "y = Div(x, one)", "y = Div(one, x)"),
        ("neutral_operand", "y = Add(i, none)", "y = Add(x, zero)"),
        ("neutral_operand", "y = And(c, yes)", "y = And(c, no)"),
        ("neutral_operand", "y = Or(no, c)", "y = Or(yes, c)"),
        ("settled_select", "y = Where(no, x, z)", "y = Where(c, x, z)"),
        ("settled_select", "d = Not(c) y = Where(d, x, z)", "d = Less(x, z) y = Where(d, x, z)"),
        (
            "position_is_not_negative",
            f"{POSITIONS} y = GreaterOrEqual(r, none)",
            f"{POSITIONS} y = GreaterOrEqual(r, unit)",
        ),
        (
            "position_is_not_negative",
            f"{POSITIONS} y = LessOrEqual(none, r)",
            f"{POSITIONS} y = LessOrEqual(r, none)",
        ),
        (
            "cast_of_cast",
            "w = Cast<to = 1>(h) y = Cast<to = 10>(w)",
            "w = Cast<to = 10>(x) y = Cast<to = 1>(w)",
        ),
        (
            "view_of_view",
            "t = Transpose(x) p = Mul(t, one) y = Transpose(p)",
            "t = Transpose(x) p = Neg(t) y = Transpose(p)",
        ),
    ],
)
def test_an_identity_and_its_near_miss(rewrite, nodes, near_miss):
    assert rewrite in simplified(nodes, rtol=0, atol=0).fired
    assert rewrite not in simplified(near_miss, rtol=0, atol=0).fired


def test_adding_zero_still_loses_the_sign_of_a_zero():
    (y,) = simplified("y = Add(x, zero)", given={"x": np.full((4, 4), -0.0, np.float32)}).results
    assert not np.signbit(y).any()


def test_constants_are_folded_repeats_merged_and_dead_code_dropped():
    found = simplified("two = Add(one, one) a = Mul(x, two) b = Mul(x, two) dead = Sin(x) y = Sub(a, b)")
    assert [value.op.function for value in found.values(Map)] == ["mul", "sub"]
    assert [value.op.array.item() for value in found.values(Constant)] == [2]
