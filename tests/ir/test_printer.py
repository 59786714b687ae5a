from textwrap import dedent

import numpy as np
from support.sizes import A

from graphkiln.ir.printer import print_module
from graphkiln.ir.types import BOOL, FLOAT32, TensorType
from graphkiln.ops import Builder


def test_a_line_shows_attributes_operands_and_types_but_no_long_constant():
    b = Builder()
    x = b.input("x", TensorType(FLOAT32, (A, 5)))
    outputs = [b.reduce("add", x, [1]), b.constant([0.5, 2], FLOAT32), b.constant(np.ones(5, bool))]
    assert print_module(b.finish(outputs)) == dedent("""\
        %0 = input{x} : float32[a, 5]
        %1 = reduce{combine=add, axes=[1]}(%0) : float32[a, 1]
        %2 = constant{[0.5, 2.0]} : float32[2]
        %3 = constant : bool[5]
        return %1, %2, %3""")


def test_sub_modules_are_indented_and_reuse_no_name():
    b = Builder()
    flag, x = b.input("flag", TensorType(BOOL, ())), b.input("x", TensorType(FLOAT32, ()))
    results = b.branch(flag, lambda b: [b.map("neg", x)], lambda b: [x])
    assert print_module(b.finish(results)) == dedent("""\
        %0 = input{flag} : bool[]
        %1 = input{x} : float32[]
        %2 = if(%0, %1) : float32[]
            %3 = input{argument 0} : float32[]
            %4 = map{neg}(%3) : float32[]
            return %4
            %5 = input{argument 0} : float32[]
            return %5
        return %2""")
