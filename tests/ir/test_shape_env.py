import random

import pytest
from support.sizes import A, B, reader, value_of

from graphkiln.ir.condition import at_most, equal
from graphkiln.ir.shape_env import Example, Facts, Guard
from graphkiln.ir.size import Symbol, bounds, floor_div, maximum, minimum
from graphkiln.ir.types import FLOAT32, TensorType

C = Symbol("c")


def test_an_equality_replaces_a_symbol_within_a_type():
    facts = Facts()
    facts.assume(equal(B, 2 * A), "they must fit")
    assert facts.resolve(TensorType(FLOAT32, (B + 1, B // 2))).shape == (2 * A + 1, A)
    assert facts.guards == [Guard(equal(B, 2 * A), "they must fit")]


def test_the_names_of_the_model_outlive_made_up_ones():
    facts, batch, made_up = Facts(), Symbol("z"), Symbol("x.0")
    facts.assume(equal(batch, made_up))
    assert facts.resolve((batch, made_up)) == (batch, batch)


def test_bounds_simplify_and_need_no_second_guard():
    facts = Facts()
    for condition in (at_most(A, 512), at_most(A, 600), at_most(3, A // 2)):
        facts.assume(condition)
    assert bounds(facts.resolve(A)) == (6, 512)
    assert facts.resolve(minimum(A, 512)) == facts.resolve(A)
    assert len(facts.guards) == 2


def test_an_equality_with_a_minimum_becomes_a_bound():
    facts = Facts()
    facts.assume(equal(minimum(A, 512), A))
    assert [guard.condition for guard in facts.guards] == [at_most(A, 512)]


def test_without_an_example_the_first_possible_option_is_guessed():
    facts = Facts()
    assert facts.choose([equal(A, -1), equal(A, B), equal(A, 1)]) == 1
    assert facts.guessed


def test_an_example_settles_a_choice():
    facts = Facts(Example([], {"a": 1, "b": 3}))
    assert facts.choose([equal(A, B), equal(A, 1)]) == 1
    assert (facts.resolve(A), facts.guessed) == (1, False)
    assert facts.choose([equal(B, 2)]) is None
    assert facts.guards[-1].condition == ~equal(B, 2)


def random_claim(rng):
    def side():
        x, y, z = (rng.choice([A, B, C, rng.randint(0, 4)]) for _ in range(3))
        return rng.choice([x, x + y, x * y, 2 * x - y, floor_div(x + y, 2), minimum(x, y), maximum(x, y) - z])

    return rng.choice([equal, equal, at_most])(side(), side())


@pytest.mark.parametrize("seed", range(3))
def test_where_the_guards_hold_so_does_all_that_was_assumed_and_learnt(seed):
    rng = random.Random(seed)
    grid = [{"a": a, "b": b, "c": c} for a in range(5) for b in range(5) for c in range(5)]
    for _ in range(150):
        example = rng.choice(grid)
        facts = Facts(Example([], example))
        claims = [claim for claim in (random_claim(rng) for _ in range(8)) if claim.holds(reader(example))]
        for claim in claims:
            facts.assume(claim)
        admitted = [values for values in grid if all(g.condition.holds(reader(values)) for g in facts.guards)]
        assert example in admitted, claims
        for values in admitted:
            assert all(claim.holds(reader(values)) for claim in claims), (claims, values)
            for symbol in (A, B, C):
                low, high = bounds(resolved := facts.resolve(symbol))
                assert low <= value_of(resolved, values) == values[symbol.name] <= high, (claims, values)
