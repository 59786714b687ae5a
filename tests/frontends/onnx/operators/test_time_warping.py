from support import normal
from support.contrib import assert_agrees


def test_paths_with_and_without_ties(target):
    costs = [normal(*shape) for shape in [(9, 30), (30, 9), (1, 5), (5, 1), (1, 1), (0, 3), (3, 0)]]
    assert_agrees(target, "DynamicTimeWarping", *([x] for x in costs), *([x.round()] for x in costs))


def test_a_batch_of_one(target):
    assert_agrees(target, "DynamicTimeWarping", [normal(1, 4, 6)], symbolic=False)
