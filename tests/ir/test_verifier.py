import pytest
from support.sizes import A

from graphkiln.ir.types import BOOL, FLOAT32, INT64, TensorType
from graphkiln.ir.verifier import verify
from graphkiln.ops import Bind, Builder


@pytest.fixture
def module():
    b = Builder()
    x, flag = b.input("x", TensorType(FLOAT32, (A,))), b.input("flag", TensorType(BOOL, ()))
    (size,) = b.sizes(b.input("n", TensorType(INT64, (1,))), 0, 9)
    negated = b.map("neg", x)
    (chosen,) = b.branch(flag, lambda b: [b.map("exp", negated)], lambda b: [x])
    made = b.finish([b.iota(size), chosen])
    verify(made)
    return made


def test_a_value_that_is_read_before_it_is_made(module):
    module.instructions.insert(0, module.instructions.pop(-2))
    with pytest.raises(AssertionError, match="not defined yet"):
        verify(module)


def test_an_output_that_nothing_makes(module):
    module.instructions.pop()
    with pytest.raises(AssertionError, match="an output is not defined"):
        verify(module)


def test_a_size_that_nothing_binds(module):
    module.instructions = [i for i in module.instructions if not isinstance(i.op, Bind)]
    with pytest.raises(AssertionError, match="before anything binds it"):
        verify(module)


def test_a_wrong_type_within_a_branch(module):
    module.outputs[1].op.chosen.outputs[0].type = TensorType(FLOAT32, (A + 1,))
    with pytest.raises(AssertionError, match="but its rule gives"):
        verify(module)
