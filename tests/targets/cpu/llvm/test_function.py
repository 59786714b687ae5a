from graphkiln.targets.cpu.llvm.function import Function
from graphkiln.targets.cpu.llvm.values import F32, I64, PTR, Pointer


def start():
    fn = Function("test", [I64, I64, PTR])
    a, b, address = fn.parameters
    return fn, a, b, Pointer(address, F32, constant=True)


def loops_around(fn, value):
    return sum(region.is_loop for region in fn.regions[: value.region.depth + 1])


def test_equal_arithmetic_is_written_once_where_the_first_is_in_reach():
    fn, a, b, _ = start()
    with fn.when(a < b):
        assert (a * b).name == (a * b).name
    outside = a * b
    with fn.when(a > b):
        assert (a * b).name == outside.name
    assert str(fn).count(" mul ") == 2


def test_arithmetic_leaves_each_loop_that_it_does_not_depend_on():
    fn, a, b, _ = start()
    for i in fn.range(0, a):
        for j in fn.range(0, b):
            with fn.when(i < j):
                assert [loops_around(fn, x * 3) for x in (a, i, j)] == [0, 1, 2]


def test_what_may_trap_moves_only_to_where_it_is_certain_to_be_needed():
    fn, a, b, constants = start()
    for i in fn.range(0, a):
        for _ in fn.range(0, b):  # It may take no trip.
            assert [loops_around(fn, x) for x in (a // b, constants[a], a // 3)] == [1, 1, 0]
            with fn.when(i < b):
                assert loops_around(fn, b // a) == 2
        for _ in fn.range(0, 4):
            assert loops_around(fn, a % b) == 0
    with fn.repeat() as leave_if:
        leave_if(b.eq(0))
        assert loops_around(fn, (a + 1) // b) == 1


def test_memory_that_may_change_is_read_where_and_as_often_as_it_is_written():
    fn, a, _, constants = start()
    changing = constants.address.pointing_at(F32)
    for _ in fn.range(0, a):
        first, second = changing[0], changing[0]
        assert first.name != second.name and loops_around(fn, first) == 1


def test_constants_are_folded_as_the_machine_would_compute_them():
    fn, a, _, _ = start()
    assert (fn.integer(2**62) * 4 + 3 - 5).number == -2
    assert (fn.integer(0) + fn.integer(1) * a).name == a.name


def test_a_range_of_one_trip_is_no_loop():
    fn, a, _, _ = start()
    for stop, loops in (4, 0), (7, 0), (8, 1), (3, 1), (a, 1):
        for position in fn.range(3, stop, 4):
            assert sum(region.is_loop for region in fn.regions) == loops
            assert position.number == (None if loops else 3)
