import pickle
import random
from contextlib import suppress

import pytest
from support.sizes import COLUMN, POSITIVE, ROW, SIGNED, A, B, random_size, random_values, value_of

from graphkiln.ir.size import (
    Symbol,
    bounds,
    ceil_div,
    clamp,
    maximum,
    minimum,
    never_negative,
    stride_of,
    substitute,
)

SEEDS = range(4)


def samples(seed, count=500):
    """Sizes, each with values of the symbols for which it divides by no zero, and what it then comes to."""
    rng = random.Random(seed)
    for _ in range(count):
        size, meaning = random_size(rng, rng.randint(1, 4))
        for _ in range(8):
            values = random_values(rng)
            with suppress(ZeroDivisionError):
                yield size, values, meaning(values)


@pytest.mark.parametrize("seed", SEEDS)
def test_simplifying_keeps_the_value_and_what_is_proved_holds(seed):
    for size, values, expected in samples(seed):
        assert value_of(size, values) == expected, (size, values)
        assert bounds(size)[0] <= expected <= bounds(size)[1], (size, values)
        assert expected >= 0 or not never_negative(size), (size, values)


@pytest.mark.parametrize("seed", SEEDS)
def test_substituting_a_value_changes_nothing(seed):
    for size, values, expected in samples(seed, 200):
        assert value_of(substitute(size, {A: values["a"], SIGNED: values["s"]}), values) == expected, size


@pytest.mark.parametrize("seed", SEEDS)
def test_a_stride_is_the_growth_of_one_step(seed):
    for size, values, expected in samples(seed, 200):
        if (stride := stride_of(size, A)) is not None:
            assert value_of(size, values | {"a": values["a"] + 1}) - expected == value_of(stride, values), (
                size
            )


def test_sizes_survive_pickling():
    for size, _, _ in samples(0, 50):
        copy = pickle.loads(pickle.dumps(size))
        assert (copy, hash(copy), bounds(copy)) == (size, hash(size), bounds(size))


@pytest.mark.parametrize(
    ("size", "simplest"),
    [
        ((A + B) * (A - B), A * A - B * B),
        (A + 3 - A, 3),
        (12 * A * B // (3 * B), 4 * A),
        ((2 * A + 5) // 2, A + 2),
        (A // 2 // 3, A // 6),
        (A // 4 * 4 + A % 4, A),
        ((ROW * 6 + COLUMN) // 6, ROW),
        ((A * POSITIVE + ROW) % POSITIVE, ROW),
        (ceil_div(4 * A, 4), A),
        (minimum(A, A + B), A),
        (maximum(A, B), maximum(B, A)),
        (clamp(POSITIVE, 0, 9), POSITIVE),
        (minimum(minimum(A, 5), A), minimum(A, 5)),
        (A + (7 - A % 7) % 7, 7 * ceil_div(A, 7)),
        (clamp(A // 4 % 7, 0, 6), A // 4 % 7),
        (maximum(A % 7, -(A % 7)), A % 7),
    ],
)
def test_equal_sizes_are_spelt_alike(size, simplest):
    assert size == simplest


def test_symbols_of_one_name_differ_by_their_range():
    assert Symbol("a") == A != Symbol("a", high=512)


def test_sizes_print_as_people_write_them():
    assert str(2 * A * B - A + 1) == "2*a*b + 1 - a"
    assert str(minimum((A + 1) // 2, 7)) == "min(((a + 1) // 2), 7)"
    assert str(-A) == "-a"
