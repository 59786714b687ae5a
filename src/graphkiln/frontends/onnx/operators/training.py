"""The losses, and the optimisers of `ai.onnx.preview.training`."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from graphkiln.frontends.onnx.operators.activations import wide_float
from graphkiln.frontends.onnx.operators.normalization import log_softmax
from graphkiln.frontends.onnx.operators.shapes import as_scalar
from graphkiln.frontends.onnx.registry import operator
from graphkiln.ir.module import Value
from graphkiln.ir.types import FLOAT64
from graphkiln.ops import Builder, Gather
from graphkiln.ops.rules import expect

TRAINING = "ai.onnx.preview.training"
LossReduction: TypeAlias = Literal["none", "sum", "mean"]

# ---------------------------------------------------------------- losses


@operator("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood(
    b: Builder,
    x: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: LossReduction = "mean",
) -> Value:
    complaint = f"the targets {target.type} do not suit the input {x.type}"
    expect(x.rank >= 2, complaint)
    target = b.conform(b.index(target), (x.shape[0], *x.shape[2:]), complaint)
    ignored = b.constant(False) if ignore_index is None else b.eq(target, ignore_index)
    classes = b.select(ignored, 0, target)
    b.require_all(b.le(0, classes), "a target is negative, and is not 'ignore_index'")
    losses = b.map("neg", wide_float(b, b.emit(Gather((0, None, *range(1, target.rank))), x, classes)))
    weights = b.full(target.shape, 1, losses.dtype)
    if weight is not None:
        weights = b.take(b.conform(b.widen(weight), x.shape[1:2]), classes, 0)
    losses = b.select(ignored, 0, b.mul(losses, weights))
    if reduction != "none":
        losses = b.reshape(b.reduce("add", losses, range(target.rank)), ())
    if reduction == "mean":
        mass = b.reduce("add", b.select(ignored, 0, weights), range(target.rank))
        losses = b.div(losses, b.reshape(mass, ()))
    return b.cast(losses, x.dtype)


@operator("SoftmaxCrossEntropyLoss", since=12)
def softmax_cross_entropy(
    b: Builder,
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: LossReduction = "mean",
) -> tuple[Value, Value]:
    logs = log_softmax(b, wide_float(b, scores), (1,))
    loss = negative_log_likelihood(b, logs, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return b.cast(loss, scores.dtype), b.cast(logs, scores.dtype)


# ---------------------------------------------------------------- optimisers


def _update_each(
    b: Builder, tensors: Sequence[Value], kinds: int, decay: float, update: Callable[..., Sequence[Value]]
) -> list[Value]:
    """The inputs are all the variables, then all the gradients, then each kind of state. So are the outputs.

    `update` gets one variable, its gradient with the weight decay added, and its states.
    """
    count = len(tensors) // kinds
    expect(
        0 < len(tensors) == count * kinds, f"there are {len(tensors)} tensors, but each variable has {kinds}"
    )
    updated = []
    for variable in range(count):
        x, gradient, *states = tensors[variable::count]
        updated.append(update(x, b.add(b.mul(x, decay), gradient), *states))
    return [result for kind in zip(*updated) for result in kind]


def _schedule(b: Builder, rate: Value, step: Value) -> tuple[Value, Value]:
    return b.cast(as_scalar(b, rate, "R"), FLOAT64), b.cast(as_scalar(b, step, "T"), FLOAT64)


def _descend(b: Builder, x: Value, rate: Value, direction: Value) -> Value:
    return b.sub(x, b.mul(b.cast(rate, x.dtype), direction))


@operator("Adagrad", domain=TRAINING)
def adagrad(
    b: Builder,
    rate: Value,
    step: Value,
    *tensors: Value,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Value]:
    rate, step = _schedule(b, rate, step)
    rate = b.div(rate, b.add(b.mul(step, decay_factor), 1))

    def update(x: Value, gradient: Value, squares: Value) -> tuple[Value, Value]:
        squares = b.add(squares, b.mul(gradient, gradient))
        return _descend(b, x, rate, b.div(gradient, b.add(b.map("sqrt", squares), epsilon))), squares

    return _update_each(b, tensors, 3, norm_coefficient, update)


@operator("Adam", domain=TRAINING)
def adam(
    b: Builder,
    rate: Value,
    step: Value,
    *tensors: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Value]:
    rate, step = _schedule(b, rate, step)
    unbiased = b.div(b.map("sqrt", b.sub(1, b.map("pow", beta, step))), b.sub(1, b.map("pow", alpha, step)))
    rate = b.select(b.lt(0, step), b.mul(rate, unbiased), rate)

    def update(x: Value, gradient: Value, mean: Value, squares: Value) -> tuple[Value, Value, Value]:
        mean = b.add(b.mul(mean, alpha), b.mul(gradient, 1 - alpha))
        squares = b.add(b.mul(squares, beta), b.mul(b.mul(gradient, gradient), 1 - beta))
        x = _descend(b, x, rate, b.div(mean, b.add(b.map("sqrt", squares), epsilon)))
        return b.mul(x, 1 - norm_coefficient_post), mean, squares

    return _update_each(b, tensors, 4, norm_coefficient, update)


@operator("Momentum", domain=TRAINING)
def momentum(
    b: Builder,
    rate: Value,
    step: Value,
    *tensors: Value,
    alpha: float,
    beta: float,
    mode: Literal["standard", "nesterov"],
    norm_coefficient: float,
) -> list[Value]:
    rate, step = _schedule(b, rate, step)

    def update(x: Value, gradient: Value, velocity: Value) -> tuple[Value, Value]:
        velocity = b.add(b.mul(velocity, alpha), b.select(b.lt(0, step), b.mul(gradient, beta), gradient))
        direction = velocity if mode == "standard" else b.add(gradient, b.mul(velocity, alpha))
        return _descend(b, x, rate, direction), velocity

    return _update_each(b, tensors, 3, norm_coefficient, update)
