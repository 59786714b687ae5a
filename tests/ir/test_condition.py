import operator
import random
from contextlib import suppress

import pytest
from support.sizes import POSITIVE, A, B, random_size, random_values, reader, value_of

from graphkiln.ir.condition import equal, less, less_equal


@pytest.mark.parametrize(
    ("make", "compare"), [(equal, operator.eq), (less_equal, operator.le), (less, operator.lt)]
)
def test_every_reading_of_a_condition_agrees_with_python(make, compare):
    rng = random.Random(0)
    for _ in range(400):
        (left, first), (right, second) = random_size(rng, 2), random_size(rng, 2)
        condition = make(left, right)
        for values in (random_values(rng) for _ in range(8)):
            with suppress(ZeroDivisionError):
                truth = compare(first(values), second(values))
                for spelling, expected in ((condition, truth), (~condition, not truth)):
                    assert spelling.holds(reader(values)) == expected, spelling
                    assert spelling.known in (None, expected), spelling
                    assert value_of(spelling.select(5, 7), values) == (5 if expected else 7), spelling


def test_ranges_settle_conditions():
    assert [c.known for c in (less(A, A + POSITIVE), equal(POSITIVE, 0), equal(A, B))] == [True, False, None]


def test_a_complaint_shows_the_values():
    assert equal(B, A).explain("they differ", reader({"a": 1, "b": 2})) == "they differ (here a = 1, b = 2)"
