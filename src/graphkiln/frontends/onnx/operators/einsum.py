"""Einsum, as a series of matrix products."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import operator
from graphkiln.ir.condition import equal
from graphkiln.ir.immutable import unique
from graphkiln.ir.module import Value
from graphkiln.ir.size import Size, product, typical
from graphkiln.ops import Builder
from graphkiln.ops.rules import expect, expect_same_dtype

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@unique
class _Term:
    """A tensor with a label for each axis: a letter, or one like `.2` for an axis under an ellipsis."""

    value: Value
    labels: Sequence[str]

    def arranged(self, b: Builder, labels: Sequence[str]) -> Value:
        return b.transpose(self.value, [self.labels.index(label) for label in labels])


@operator("Einsum", since=12)
def einsum(b: Builder, *inputs: Value, equation: str) -> Value:
    labelled, output = _parse(equation, inputs)
    expect_same_dtype(*(x.type for x in inputs))
    terms = [_diagonal(b, b.widen(x), labels) for x, labels in zip(inputs, labelled)]
    sizes: dict[str, Size] = {}
    for term in terms:
        for label, size in zip(term.labels, term.value.shape):
            (sizes[label],) = b.broadcast_shape([sizes.get(label, 1)], [size])

    def needed_after(*done: _Term) -> set[str]:
        return set(output).union(*(term.labels for term in terms if term not in done))

    def cost(pair: tuple[_Term, _Term]) -> int:
        return typical(product(sizes[label] for label in {*pair[0].labels, *pair[1].labels}))

    terms = [_Term(b.broadcast(t.value, [sizes[label] for label in t.labels]), t.labels) for t in terms]
    terms = [_sum_others(b, term, needed_after(term)) for term in terms]
    while len(terms) > 1:
        pair = min(itertools.combinations(terms, 2), key=cost)
        terms = [_contract(b, *pair, needed_after(*pair), sizes), *(t for t in terms if t not in pair)]
    return b.cast(terms[0].arranged(b, output), inputs[0].dtype)


def _parse(equation: str, inputs: Sequence[Value]) -> tuple[list[list[str]], list[str]]:
    """The labels of each input, and those of the output."""
    complaint = f"the equation {equation!r} does not suit {', '.join(str(x.type) for x in inputs)}"

    def labels_of(text: str, hidden: int) -> list[str]:
        match = _TERM.fullmatch(text)
        if match is None:
            raise ModelError(f"{text!r} is not a valid term of the equation {equation!r}")
        # An ellipsis is counted from its end, so that a shorter one broadcasts as in NumPy.
        return [*match[1], *(f".{n}" for n in range(hidden, 0, -1) if match[2]), *match[3]]

    sources, arrow, result = equation.replace(" ", "").partition("->")
    texts = sources.split(",")
    expect(len(texts) == len(inputs), complaint)
    hidden = [x.rank - len(text.replace("...", "")) for x, text in zip(inputs, texts)]
    labelled = [labels_of(text, count) for text, count in zip(texts, hidden)]
    expect(all(len(labels) == x.rank for labels, x in zip(labelled, inputs)), complaint)
    counts = Counter(itertools.chain(*labelled))
    if not arrow:
        result = "..." + "".join(sorted(label for label in counts if counts[label] == 1 and label.isalpha()))
    output = labels_of(result, max(hidden))
    expect(len(set(output)) == len(output) and counts.keys() >= set(output), complaint)
    return labelled, output


def _diagonal(b: Builder, x: Value, labels: list[str]) -> _Term:
    """Where a label repeats, keep only the elements whose positions along those axes are equal."""
    for first, second in itertools.combinations(range(len(labels)), 2):
        if labels[first] == labels[second]:
            b.require(equal(x.shape[first], x.shape[second]), f"{x.type} has no diagonal {labels[first]!r}")
            others = [axis for axis in range(x.rank) if axis not in (first, second)]
            square, side = b.transpose(x, [*others, first, second]), x.shape[first]
            flat = b.reshape(square, (*square.shape[:-2], side * side))
            return _diagonal(b, b.narrow(flat, -1, 0, side, side + 1), [labels[n] for n in (*others, first)])
    return _Term(x, labels)


def _sum_others(b: Builder, term: _Term, needed: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    summed = b.squeeze(b.reduce("add", term.value, axes), *axes)
    return _Term(summed, [label for label in term.labels if label in needed])


def _contract(
    b: Builder, left: _Term, right: _Term, needed: Collection[str], sizes: Mapping[str, Size]
) -> _Term:
    """Multiply two terms, and sum over the labels that they share and that nothing else needs."""
    batch = [label for label in left.labels if label in right.labels and label in needed]
    summed = [label for label in left.labels if label in right.labels and label not in needed]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]

    def as_matrices(term: _Term, first: list[str], second: list[str]) -> Value:
        groups = [*([label] for label in batch), first, second]
        shape = [product(sizes[label] for label in group) for group in groups]
        return b.reshape(term.arranged(b, batch + first + second), shape)

    multiply = b.matmul if summed else b.mul
    result = multiply(as_matrices(left, rows, summed), as_matrices(right, summed, columns))
    labels = batch + rows + columns
    return _Term(b.reshape(result, [sizes[label] for label in labels]), labels)
