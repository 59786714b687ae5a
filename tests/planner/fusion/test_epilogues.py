from support import normal, parse
from support.calls import check_calls


def test_a_transposed_result_is_an_output_and_the_operand_of_another_product():
    graph = (
        """(float[4, 4] x) => (t, y) { p = MatMul(x, w)  s = Sin(p)  t = Transpose(s)  y = MatMul(t, w) }"""
    )
    check_calls(parse(graph, w=normal(4, 4, seed=1)), "cpu", (normal(4, 4),))
