import numpy as np
import pytest
from support import assert_close, node_model, normal, run_node

import graphkiln as gk


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 4, 5)]),
        ("ij,jk,kl->li", [(3, 3), (3, 3), (3, 3)]),
        ("iji->j", [(3, 2, 3)]),
        ("iii", [(3, 3, 3)]),
        ("bA, aB", [(2, 3), (4, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...j,j->...i", [(2, 3, 4, 5), (5,)]),
        ("ij,ij->i", [(1, 4), (3, 1)]),
        ("ab,cd->", [(2, 3), (4, 5)]),
        (",i->i", [(), (3,)]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
def test_agrees_with_numpy(target, equation, shapes):
    operands = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    result = run_node(target, "Einsum", *operands, equation=equation, symbolic=True)
    assert_close(result, np.einsum(equation, *operands))


def test_integers_are_exact():
    x = np.array([2**40 + 1, 3])
    assert_close(run_node("ref", "Einsum", x, np.array([1025, 1]), equation="i,i"), x @ [1025, 1])


def test_the_cheapest_pair_is_multiplied_first():
    model, _ = node_model("Einsum", normal(90, 2), normal(2, 90), normal(90), equation="ij,jk,k->i")
    assert "[90, 90]" not in str(gk.parse_onnx(model))


@pytest.mark.parametrize(
    "equation", ["ij", "ijk,jk", "ij,jk->iz", "ij,jk->ii", "i1,jk", "ij,jk->k->i", "ii,ik", "ij,ij"]
)
def test_bad_equations_are_refused(equation):
    with pytest.raises(gk.ModelError, match="Einsum 'node'"):
        run_node("ref", "Einsum", normal(2, 3), normal(3, 4), equation=equation)
