from support.sizes import A

from graphkiln.ir.condition import equal
from graphkiln.ir.types import FLOAT32, INT64, TensorType
from graphkiln.ops import Builder


def kinds(module):
    return [type(instruction.op).__name__ for instruction in module.instructions]


def test_pruning_drops_what_no_output_needs():
    b = Builder()
    x = b.input("x", TensorType(FLOAT32, (A,)))
    b.map("exp", b.map("neg", x))
    b.sizes(b.input("n", TensorType(INT64, (1,))))
    assert kinds(b.finish([b.map("abs", x)])) == ["Map"]


def test_pruning_keeps_checks_and_what_binds_their_sizes():
    b = Builder()
    (size,) = b.sizes(b.input("n", TensorType(INT64, (1,))))
    b.require(equal(size, 3), "it must be 3")
    assert kinds(b.finish([]))[-2:] == ["Bind", "Check"]


def test_pruning_keeps_what_binds_the_size_of_an_output():
    b = Builder()
    (size,) = b.sizes(b.input("n", TensorType(INT64, (1,))), 0, 9)
    assert kinds(b.finish([b.iota(size)]))[-2:] == ["Bind", "Iota"]


def test_an_instruction_is_one_use_and_an_output_another():
    b = Builder()
    x = b.input("x", TensorType(FLOAT32, (A,)))
    square = b.mul(x, x)
    assert b.finish([square, x]).uses() == {x: 2, square: 1}
