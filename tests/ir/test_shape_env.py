import random

import pytest
from support.sizes import A, B, reader, value_of

from graphkiln.ir.condition import equal, less_equal
from graphkiln.ir.shape_env import Example, Guard, ShapeEnv
from graphkiln.ir.size import Symbol, bounds, floor_div, maximum, minimum
from graphkiln.ir.types import FLOAT32, TensorType

C = Symbol("c")


def test_an_equality_replaces_a_symbol_within_a_type():
    shape_env = ShapeEnv()
    shape_env.assume(equal(B, 2 * A), "they must fit")
    assert shape_env.resolve(TensorType(FLOAT32, (B + 1, B // 2))).shape == (2 * A + 1, A)
    assert shape_env.guards == [Guard(equal(B, 2 * A), "they must fit")]


def test_the_names_of_the_model_outlive_made_up_ones():
    shape_env, batch, made_up = ShapeEnv(), Symbol("z"), Symbol("x.0")
    shape_env.assume(equal(batch, made_up))
    assert shape_env.resolve((batch, made_up)) == (batch, batch)


def test_bounds_simplify_and_need_no_second_guard():
    shape_env = ShapeEnv()
    for condition in (less_equal(A, 512), less_equal(A, 600), less_equal(3, A // 2)):
        shape_env.assume(condition)
    assert bounds(shape_env.resolve(A)) == (6, 512)
    assert shape_env.resolve(minimum(A, 512)) == shape_env.resolve(A)
    assert len(shape_env.guards) == 2


def test_an_equality_with_a_minimum_becomes_a_bound():
    shape_env = ShapeEnv()
    shape_env.assume(equal(minimum(A, 512), A))
    assert [guard.condition for guard in shape_env.guards] == [less_equal(A, 512)]


def test_without_an_example_the_first_possible_option_is_guessed():
    shape_env = ShapeEnv()
    assert shape_env.choose([equal(A, -1), equal(A, B), equal(A, 1)]) == 1
    assert shape_env.guessed


def test_an_example_settles_a_choice():
    shape_env = ShapeEnv(Example([], {"a": 1, "b": 3}))
    assert shape_env.choose([equal(A, B), equal(A, 1)]) == 1
    assert (shape_env.resolve(A), shape_env.guessed) == (1, False)
    assert shape_env.choose([equal(B, 2)]) is None
    assert shape_env.guards[-1].condition == ~equal(B, 2)


def random_claim(rng):
    def side():
        x, y, z = (rng.choice([A, B, C, rng.randint(0, 4)]) for _ in range(3))
        return rng.choice([x, x + y, x * y, 2 * x - y, floor_div(x + y, 2), minimum(x, y), maximum(x, y) - z])

    return rng.choice([equal, equal, less_equal])(side(), side())


@pytest.mark.parametrize("seed", range(3))
def test_where_the_guards_hold_so_does_all_that_was_assumed_and_learnt(seed):
    rng = random.Random(seed)
    grid = [{"a": a, "b": b, "c": c} for a in range(5) for b in range(5) for c in range(5)]
    for _ in range(150):
        example = rng.choice(grid)
        shape_env = ShapeEnv(Example([], example))
        claims = [claim for claim in (random_claim(rng) for _ in range(8)) if claim.holds(reader(example))]
        for claim in claims:
            shape_env.assume(claim)
        admitted = [
            values for values in grid if all(g.condition.holds(reader(values)) for g in shape_env.guards)
        ]
        assert example in admitted, claims
        for values in admitted:
            assert all(claim.holds(reader(values)) for claim in claims), (claims, values)
            for symbol in (A, B, C):
                low, high = bounds(resolved := shape_env.resolve(symbol))
                assert low <= value_of(resolved, values) == values[symbol.name] <= high, (claims, values)
