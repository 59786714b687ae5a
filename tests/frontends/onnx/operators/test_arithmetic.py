import math

import ml_dtypes
import numpy as np
import pytest
from support import Const, assert_close, normal, parse, run, run_node

import graphkiln as gk

SPECIAL = np.array([0.0, -0.0, 0.3, -0.5, 1, -1, 1.5, -2.5, 7, 1e-8, 80, np.inf, -np.inf, np.nan], np.float32)
UNARY = {
    **{name: getattr(np, name.lower()) for name in ("Abs", "Floor", "Ceil", "Round", "Sqrt", "Exp", "Log")},
    **{name: getattr(np, name.lower()) for name in ("Expm1", "Log1p", "Sign", "Reciprocal")},
    **{name: getattr(np, name.lower()) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")},
    **{f"A{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "Neg": np.negative,
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def test_unary_functions_of_ordinary_and_special_values(target):
    nodes = "\n".join(f"y{name} = {name}(x)" for name in UNARY)
    model = parse(f"(float[N] x) => ({', '.join(f'y{name}' for name in UNARY)}) {{ {nodes} }}", 29)
    with np.errstate(all="ignore"):
        for actual, function in zip(run(model, {"x": SPECIAL}, target), UNARY.values()):
            assert_close(actual, function(SPECIAL.astype(np.float64)).astype(np.float32), atol=0)


def test_comparisons_are_false_for_nan(target):
    model = parse("""(float[N, 1] x, float[M] y) => (a, b, c, d, e) {
        a = Less(x, y) b = LessOrEqual(x, y) c = Greater(x, y) d = GreaterOrEqual(x, y) e = Equal(x, y) }""")
    x, y = SPECIAL[:, None], SPECIAL
    for actual, expected in zip(run(model, {"x": x, "y": y}, target), (x < y, x <= y, x > y, x >= y, x == y)):
        assert_close(actual, expected)


@pytest.mark.parametrize(("negative", "positive"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_is_inf(target, negative, positive):
    actual = run_node(target, "IsInf", SPECIAL, detect_negative=negative, detect_positive=positive)
    assert_close(actual, np.isinf(SPECIAL) & np.where(SPECIAL < 0, negative, positive).astype(bool))


def test_variadic_operators_broadcast_and_spread_nan(target):
    model = parse("""(float[N] x, float[2, 1] y, float z) => (a, b, c, d, e) {
        a = Sum(x, y, z) b = Mean(x, y, z) c = Min(x, y, z) d = Max(x, y, z) e = IsNaN(d) }""")
    x, y, z = SPECIAL, normal(2, 1), np.float32(0.25)
    highest = np.maximum(np.maximum(x, y), z)
    expected = x + y + z, (x + y + z) / 3, np.minimum(np.minimum(x, y), z), highest, np.isnan(highest)
    for actual, wanted in zip(run(model, {"x": x, "y": y, "z": z}, target), expected):
        assert_close(actual, wanted)


def test_the_mean_of_halves_does_not_overflow(target):
    x = np.full(3, 60000, np.float16)
    assert_close(run_node(target, "Mean", x, x), x)


@pytest.mark.parametrize("name", ["int8", "int64"])
def test_integer_division_rounds_towards_zero_and_never_traps(target, name):
    model = parse(f"""({name}[N] x, {name}[N] y) => (q, m, f) {{
        q = Div(x, y) m = Mod(x, y) f = Mod<fmod = 1>(x, y) }}""")
    lowest = np.iinfo(name).min
    x, y = np.array([7, -7, 7, -7, -6, 5, lowest], name), np.array([2, 2, -2, -2, 3, 0, -1], name)
    quotient, modulus, remainder = run(model, {"x": x, "y": y}, target)
    assert quotient.tolist() == [3, -3, -3, 3, -2, 0, lowest]
    assert modulus.tolist() == [1, 1, -1, -1, 0, 0, 0]
    assert remainder.tolist() == [1, -1, 1, -1, 0, 0, 0]


def test_the_modulus_of_floats_has_the_sign_of_the_divisor(target):
    x, y = SPECIAL[:, None], SPECIAL
    actual = run_node(target, "Mod", x, y, opset=28)
    with np.errstate(all="ignore"):
        expected = np.mod(x, y)
    assert_close(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize(
    ("direction", "expected"), [("LEFT", [-6, -128, 0, 0, 0]), ("RIGHT", [-2, 0, 0, -1, 0])]
)
def test_shifts_by_the_width_or_more_move_every_bit_out(target, direction, expected):
    x, y = np.array([-3, 1, 5, -5, 5], np.int8), np.array([1, 7, 8, 100, -1], np.int8)
    assert run_node(target, "BitShift", x, y, direction=direction, opset=28).tolist() == expected


@pytest.mark.parametrize(
    ("base", "exponent", "expected"),
    [
        (np.int64([3, -1, 2, 1]), np.int64([39, -3, -1, -5]), [3**39, -1, 0, 1]),
        (np.int32([4, 10]), np.float32([0.5, 2]), [2, 100]),
        (np.float32([-2, -1]), np.int64([3, 2**24 + 1]), [-8, -1]),
        (np.float16([-3, 4]), Const([[2], [2]], np.float32), [[9, 16], [9, 16]]),
        (np.array([2, 3], ml_dtypes.bfloat16), np.uint8([3, 2]), [8, 9]),
    ],
)
def test_pow_mixes_types(target, base, exponent, expected):
    assert_close(run_node(target, "Pow", base, exponent), np.array(expected, base.dtype))


@pytest.mark.parametrize(
    ("op_type", "function"), [("Add", np.add), ("Greater", np.greater), ("Pow", np.power)]
)
def test_before_opset_7_an_axis_aligns_the_second_operand(target, op_type, function):
    x, y = abs(normal(2, 3, 3)), normal(3)
    actual = run_node(target, op_type, x, y, opset=6, broadcast=1, axis=1)
    assert_close(actual, function(x, y[:, None]))


@pytest.mark.parametrize(
    ("op_type", "inputs", "message"),
    [
        ("Add", [normal(2), np.int32([1, 2])], "one element type"),
        ("Add", [normal(2), normal(3)], r"\[2\] and \[3\] cannot be broadcast"),
        ("Sqrt", [np.int32([4])], "not defined for int32"),
        ("Where", [normal(2), normal(2), normal(2)], "must be boolean"),
        ("Max", [], "at least one input"),
    ],
)
def test_refusals(op_type, inputs, message):
    with pytest.raises(gk.ModelError, match=f"{op_type} 'node'.*{message}"):
        run_node("ref", op_type, *inputs)
