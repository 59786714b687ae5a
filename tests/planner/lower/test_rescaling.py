import numpy as np
import pytest
from support import normal, parse
from support.native import Checked
from support.plans import launches, planned

from graphkiln.planner.ir.expressions import Apply, walk

GRAPH = """(uint8[m, 8] x, float[m, 8] other) => (y) {{
    a = DequantizeLinear(x, step)  b = DequantizeLinear(weights, step)  p = MatMul(a, b)
    {codes}  back = DequantizeLinear(codes, coarse, zero)  y = Add(back, other) }}"""


def roundings_and_casts(codes, zero):
    """The steps are powers of two, so that the reference must be matched exactly. Some codes saturate."""
    weights = (40 * normal(8, 8)).astype(np.int8)
    model = parse(
        GRAPH.format(codes=codes), weights=weights, step=np.float32(0.5), coarse=np.float32(32), zero=zero
    )
    Checked(model, rtol=0, atol=0).sweep(m=[1, 50])
    (launch,) = launches(planned(model))
    functions = [node.function for node in walk(launch.kernel.store) if isinstance(node, Apply)]
    return functions.count("round"), functions.count("cast")


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(200), np.int8(-128), np.int8(43)], ids=repr)
def test_codes_that_never_reach_memory_are_only_rounded(zero):
    assert roundings_and_casts("codes = QuantizeLinear(p, coarse, zero)", zero) == (1, 1)


def test_codes_that_may_wrap_around_stay_integers():
    codes = """low = Constant<value = float {-300}>()  high = Constant<value = float {300}>()
        above = Less(low, p)  raised = Where(above, p, low)  c = Min(raised, high)
        r = Round(c)  i = Cast<to = 6>(r)  codes = Cast<to = 2>(i)"""
    assert roundings_and_casts(codes, np.uint8(3))[1] > 1
