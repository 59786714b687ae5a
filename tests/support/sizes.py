"""Random size expressions, each with a plain Python function that says what it should come to."""

import operator

from graphkiln.ir.size import Symbol, evaluate, floor_div, index_symbol, maximum, minimum

A, B = Symbol("a"), Symbol("b")
POSITIVE, SIGNED = Symbol("p", low=1, high=9), Symbol("s", "data", -9, 9)
ROW, COLUMN = index_symbol("row", POSITIVE), index_symbol("column", 6)
SYMBOLS = A, B, POSITIVE, SIGNED, ROW, COLUMN

_OPERATIONS = [
    *[(function, function) for function in (operator.add, operator.add, operator.sub, operator.mul)],
    *[(floor_div, operator.floordiv)] * 2,
    (lambda x, y: x - y * floor_div(x, y), operator.mod),
    (minimum, min),
    (maximum, max),
]


def random_size(rng, depth):
    """A size, and its meaning as a function of the symbols' values. That may raise `ZeroDivisionError`."""
    if depth == 0 or rng.random() < 0.15:
        if rng.random() < 0.4:
            number = rng.choice([-3, -1, 0, 1, 2, 2, 3, 4, 6, 12])
            return number, lambda values: number
        symbol = rng.choice(SYMBOLS)
        return symbol, lambda values: values[symbol.name]
    symbolic, plain = rng.choice(_OPERATIONS)
    (left, first), (right, second) = (random_size(rng, depth - 1) for _ in range(2))
    return symbolic(left, right), lambda values: plain(first(values), second(values))


def random_values(rng):
    values = {name: rng.choice([0, 1, 2, 3, 4, 6, 7, 12, 1000]) for name in "ab"}
    values |= {"p": rng.randint(1, 9), "s": rng.randint(-9, 9)}
    return values | {"row": rng.randrange(values["p"]), "column": rng.randrange(6)}


def reader(values):
    return lambda symbol: values[symbol.name]


def value_of(size, values):
    return evaluate(size, reader(values))
