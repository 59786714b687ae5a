"""RNN, GRU and LSTM: one product projects the inputs of all steps, and a loop runs a cell over the steps."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, TypeAlias

from graphkiln.errors import UnsupportedError
from graphkiln.frontends.onnx.operators import activations as standard
from graphkiln.frontends.onnx.operators.control import element_at, flipped
from graphkiln.frontends.onnx.operators.experimental import affine, scaled_tanh
from graphkiln.frontends.onnx.operators.quantized.matmul import dynamic_quantize_matmul
from graphkiln.frontends.onnx.registry import Floats, Strings, operator
from graphkiln.ir.condition import less_equal
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Value
from graphkiln.ir.size import Size
from graphkiln.ir.types import INT64, show
from graphkiln.ops import Builder, Softmax, Trip
from graphkiln.ops.rules import expect, expect_same_dtype

Activation: TypeAlias = Callable[[Builder, Value], Value]
Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]


_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "relu": standard.relu,
    "tanh": lambda b, x: b.map("tanh", x),
    "sigmoid": lambda b, x: b.map("sigmoid", x),
    "affine": affine,
    "leakyrelu": standard.leaky_relu,
    "thresholdedrelu": standard.thresholded_relu,
    "scaledtanh": scaled_tanh,
    "hardsigmoid": standard.hard_sigmoid,
    "elu": standard.elu,
    "softsign": standard.softsign,
    "softplus": standard.softplus,
}


def _activations(
    defaults: Sequence[str], direction: Direction, names: Sequence[str], alphas: Floats, betas: Floats
) -> list[Sequence[Activation]]:
    """The functions of each direction. Each that takes an alpha or a beta uses up the next, if any."""
    share, count = len(defaults), 2 if direction == "bidirectional" else 1
    expect(len(names) in (0, share * count, share * 2), f"there must be {share * count} 'activations'")
    unused = {"alpha": list(alphas), "beta": list(betas)}
    found = []
    for name in names or [*defaults] * count:
        if (function := _ACTIVATIONS.get(name.lower())) is None:
            raise UnsupportedError(f"the activation {name!r} is not one of {list(_ACTIVATIONS)}")
        taken = inspect.signature(function).parameters
        found.append(partial(function, **{key: unused[key].pop(0) for key in taken if unused.get(key)}))
    return [found[n * share : (n + 1) * share] for n in range(count)]


Multiply: TypeAlias = Callable[[Builder, Value, Value, str, int], Value]
"""Multiplies by a matrix that comes from "W" or "R", for the direction of this number."""


def _plain_product(b: Builder, x: Value, matrix: Value, name: str, direction: int) -> Value:
    return b.matmul(x, matrix)


@immutable
class _Layer:
    """What a cell needs for one direction. Its gates lie side by side along the last axis of everything."""

    number: int
    recurrence: Value
    """[hidden, gates * hidden]"""
    bias: Value
    """[gates * hidden]: that of the recurrence."""
    activations: Sequence[Activation]
    clip: float | None
    multiply: Multiply

    def gates(self, b: Builder, x: Value, first: int, count: int = 1) -> Value:
        hidden = self.recurrence.shape[0]
        return b.narrow(x, -1, first * hidden, count * hidden)

    def recur(self, b: Builder, h: Value, first: int, count: int) -> Value:
        """What the state adds to some of the gates."""
        weights, bias = (self.gates(b, x, first, count) for x in (self.recurrence, self.bias))
        return b.add(self.multiply(b, h, weights, "R", self.number), bias)

    def activate(self, b: Builder, which: int, x: Value) -> Value:
        clipped = x if self.clip is None else standard.clip(b, x, -self.clip, self.clip)
        return self.activations[which](b, clipped)


Cell: TypeAlias = Callable[[Builder, _Layer, Value, Sequence[Value]], Sequence[Value]]
"""Makes the next states, the hidden one first, from one step's projected input and the last states."""


@immutable
class _Network:
    cell: Cell
    gates: int
    activations: Sequence[Sequence[Activation]]
    clip: float | None
    direction: Direction
    hidden_size: int | None
    layout: int
    """The axis of the steps in X, and of the directions in a state."""
    multiply: Multiply = _plain_product

    @property
    def directions(self) -> int:
        return len(self.activations)

    def run(
        self,
        b: Builder,
        x: Value,
        weights: Value,
        recurrence: Value,
        bias: Value | None,
        lengths: Value | None,
        initial: Sequence[Value | None],
    ) -> list[Value]:
        expect_same_dtype(*(given.type for given in (x, weights, recurrence, bias, *initial) if given))
        for name, given in (("X", x), ("W", weights), ("R", recurrence)):
            expect(given.rank == 3, f"{name!r} must have three axes, but is {given.type}")
        expect(self.clip is None or self.clip > 0, "'clip' must be positive")
        dtype, x = x.dtype, standard.wide_float(b, b.move_axis(x, self.layout, 0))
        (steps, batch, _), count = x.shape, self.directions
        hidden = recurrence.shape[2] if self.hidden_size is None else self.hidden_size
        width = self.gates * hidden

        def shaped(name: str, given: Value | None, *shape: Size) -> Value:
            return b.full(shape, 0, x.dtype) if given is None else _conform(b, name, given, shape)

        x = shaped("'X'", x, steps, batch, weights.shape[2])
        weights = b.move_axis(shaped("'W'", weights, count, width, weights.shape[2]), 1, 2)
        recurrence = b.move_axis(shaped("'R'", recurrence, count, width, hidden), 1, 2)
        bias = b.reshape(shaped("'B'", bias, count, 2 * width), (2 * count, width))
        state_shape = (batch, count, hidden) if self.layout else (count, batch, hidden)
        states = [b.move_axis(shaped("an initial state", s, *state_shape), self.layout, 0) for s in initial]
        if lengths is not None:
            lengths = b.index(_conform(b, "'sequence_lens'", lengths, [batch]))
            complaint = "'sequence_lens' must lie between 0 and the number of steps"
            b.require_all(b.map("and", b.le(0, lengths), b.le(lengths, steps)), complaint)

        results = []
        for n, functions in enumerate(self.activations):
            projected = self.multiply(b, x, element_at(b, weights, n), "W", n)
            projected = b.add(projected, element_at(b, bias, 2 * n))
            parameters = element_at(b, recurrence, n), element_at(b, bias, 2 * n + 1)
            layer = _Layer(n, *parameters, functions, self.clip, self.multiply)
            results.append(self._sweep(b, layer, projected, [element_at(b, s, n) for s in states], lengths))
        outputs = [b.concat([b.unsqueeze(y, -3) for y in both], -3) for both in zip(*results)]
        return [b.cast(b.move_axis(y, -2, 0) if self.layout else y, dtype) for y in outputs]

    def _sweep(
        self, b: Builder, layer: _Layer, projected: Value, initial: Sequence[Value], lengths: Value | None
    ) -> list[Value]:
        """The hidden state of every step, and then the last states.

        Beyond its length a sequence keeps its states, so a backward sweep starts in effect at its true end.
        One of length 0 has no last states, and gets zeros as in ONNX Runtime.
        """
        steps, backwards = projected.shape[0], layer.number == 1 or self.direction == "reverse"

        def trip(b: Builder, number: Size, states: Sequence[Value]) -> Trip:
            step = steps - 1 - number if backwards else number
            new = self.cell(b, layer, element_at(b, projected, step), states)
            if lengths is None:
                return Trip(new, new[:1])
            within = b.lt(step, b.unsqueeze(lengths, 1))
            kept = [b.select(within, after, before) for after, before in zip(new, states)]
            return Trip(kept, [b.select(within, kept[0], 0)])

        finals, (history,) = b.loop(trip, initial, steps)
        has_steps = b.lt(0, b.scalar(steps, INT64) if lengths is None else b.unsqueeze(lengths, 1))
        return [flipped(b, history) if backwards else history, *(b.select(has_steps, x, 0) for x in finals)]


def _conform(b: Builder, name: str, x: Value, shape: Sequence[Size]) -> Value:
    return b.widen(b.conform(x, shape, f"{name} must have the shape {show(shape)}, but is {x.type}"))


@operator("RNN")
def rnn(
    b: Builder,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    output_sequence: bool = True,  # Before opset 7. It only says whether Y is wanted.
) -> list[Value]:
    def cell(b: Builder, layer: _Layer, projected: Value, states: Sequence[Value]) -> list[Value]:
        return [layer.activate(b, 0, b.add(projected, layer.recur(b, states[0], 0, 1)))]

    functions = _activations(["Tanh"], direction, activations, activation_alpha, activation_beta)
    network = _Network(cell, 1, functions, clip, direction, hidden_size, layout)
    return network.run(b, x, weights, recurrence, bias, sequence_lens, [initial_h])


@operator("GRU")
def gru(
    b: Builder,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    output_sequence: bool = True,
    linear_before_reset: bool = False,
) -> list[Value]:
    def cell(b: Builder, layer: _Layer, projected: Value, states: Sequence[Value]) -> list[Value]:
        (h,) = states
        recurred = layer.recur(b, h, 0, 3 if linear_before_reset else 2)
        update, reset = (
            layer.activate(b, 0, b.add(layer.gates(b, projected, n), layer.gates(b, recurred, n)))
            for n in (0, 1)
        )
        if linear_before_reset:
            remembered = b.mul(reset, layer.gates(b, recurred, 2))
        else:
            remembered = layer.recur(b, b.mul(reset, h), 2, 1)
        candidate = layer.activate(b, 1, b.add(layer.gates(b, projected, 2), remembered))
        return [b.add(b.mul(b.sub(1, update), candidate), b.mul(update, h))]

    functions = _activations(["Sigmoid", "Tanh"], direction, activations, activation_alpha, activation_beta)
    network = _Network(cell, 3, functions, clip, direction, hidden_size, layout)
    return network.run(b, x, weights, recurrence, bias, sequence_lens, [initial_h])


def _lstm_cell(peepholes: Value | None, input_forget: bool, directions: int) -> Cell:
    """The gates are in the order input, output, forget, cell. Only their inputs are clipped."""

    def cell(b: Builder, layer: _Layer, projected: Value, states: Sequence[Value]) -> list[Value]:
        h, c = states
        summed = b.add(layer.recur(b, h, 0, 4), projected)

        def gate(n: int, peeped: Value) -> Value:
            total = layer.gates(b, summed, n)
            if peepholes is not None:
                checked = _conform(b, "'P'", peepholes, (directions, 3 * c.shape[1]))
                total = b.add(total, b.mul(layer.gates(b, element_at(b, checked, layer.number), n), peeped))
            return layer.activate(b, 0, total)

        admit = gate(0, c)
        keep = b.sub(1, admit) if input_forget else gate(2, c)
        c = b.add(b.mul(keep, c), b.mul(admit, layer.activate(b, 1, layer.gates(b, summed, 3))))
        return [b.mul(gate(1, c), layer.activations[2](b, c)), c]

    return cell


@operator("LSTM")
def lstm(
    b: Builder,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    output_sequence: bool = True,
    input_forget: bool = False,
) -> list[Value]:
    defaults = ["Sigmoid", "Tanh", "Tanh"]
    functions = _activations(defaults, direction, activations, activation_alpha, activation_beta)
    cell = _lstm_cell(peepholes, input_forget, len(functions))
    network = _Network(cell, 4, functions, clip, direction, hidden_size, layout)
    return network.run(b, x, weights, recurrence, bias, sequence_lens, [initial_h, initial_c])


@operator("DynamicQuantizeLSTM", domain="com.microsoft")
def dynamic_quantize_lstm(
    b: Builder,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None,
    sequence_lens: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero_point: Value,
    r_scale: Value,
    r_zero_point: Value,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: bool = False,
) -> list[Value]:
    """The weights are quantised and transposed. What they multiply is rounded to 8 bits too."""

    quantized = {"W": (weights, w_scale, w_zero_point), "R": (recurrence, r_scale, r_zero_point)}

    def in_floats(codes: Value, *parameters: Value) -> Value:
        """Only the shape of this is used."""
        expect(codes.rank == 3 and all(p.rank in (1, 2) for p in parameters), "the weights' ranks are wrong")
        return b.full((codes.shape[0], codes.shape[2], codes.shape[1]), 0, x.dtype)

    def multiply(b: Builder, x: Value, _: Value, name: str, direction: int) -> Value:
        codes, *parameters = quantized[name]
        each = (b.broadcast(p, (codes.shape[0], *p.shape[1:])) for p in parameters)
        product = dynamic_quantize_matmul(
            b, x, *(element_at(b, given, direction) for given in (codes, *each))
        )
        return b.cast(product, x.dtype)

    defaults = ["Sigmoid", "Tanh", "Tanh"]
    functions = _activations(defaults, direction, activations, activation_alpha, activation_beta)
    cell = _lstm_cell(peepholes, input_forget, len(functions))
    network = _Network(cell, 4, functions, clip, direction, hidden_size, layout=0, multiply=multiply)
    matrices = in_floats(*quantized["W"]), in_floats(*quantized["R"])
    return network.run(b, x, *matrices, bias, sequence_lens, [initial_h, initial_c])


@operator("AttnLSTM", domain="com.microsoft")
def attention_lstm(
    b: Builder,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None,
    sequence_lens: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    query_weights: Value,
    memory_weights: Value,
    scorer: Value,
    memory: Value,
    memory_seq_lens: Value | None = None,
    mixer: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: bool = False,
) -> list[Value]:
    """An LSTM whose input is joined by what Bahdanau's attention finds in a memory for the last state.

    The first step has found nothing yet. A third state, which is 0 until then, says so.
    """
    defaults = ["Sigmoid", "Tanh", "Tanh"]
    functions = _activations(defaults, direction, activations, activation_alpha, activation_beta)
    for name, given in {"X": x, "W": weights, "R": recurrence, "MW": memory_weights, "M": memory}.items():
        expect(given.rank == 3, f"{name!r} must have three axes, but is {given.type}")
    expect_same_dtype(*(v.type for v in (x, query_weights, memory_weights, scorer, memory, mixer) if v))
    count, (_, batch, inputs), hidden = len(functions), x.shape, recurrence.shape[2]
    (_, places, depth), units = memory.shape, memory_weights.shape[2]
    memory = _conform(b, "'M'", memory, (batch, places, depth))
    keys = b.matmul(memory, b.unsqueeze(_conform(b, "'MW'", memory_weights, (count, depth, units)), 1))
    query_weights = _conform(b, "'QW'", query_weights, (count, hidden, units))
    scorer = _conform(b, "'V'", scorer, (count, units))
    found = mixer.shape[-1] if mixer and mixer.rank else depth
    mixer = mixer and _conform(b, "'AW'", mixer, (count, hidden + depth, found))
    weights = b.conform(
        weights, (count, 4 * hidden, inputs + found), f"'W' is {weights.type}: it does not fit"
    )
    feedback = b.move_axis(b.widen(b.narrow(weights, 2, inputs, found)), 1, 2)
    b.require(less_equal(1, places), "the memory 'M' is empty")
    lengths = b.full([batch], places, INT64)
    if memory_seq_lens:
        lengths = b.index(_conform(b, "'memory_seq_lens'", memory_seq_lens, [batch]))
        complaint = "'memory_seq_lens' must lie between 1 and the length of the memory"
        b.require_all(b.map("and", b.lt(0, lengths), b.le(lengths, places)), complaint)
    plain = _lstm_cell(peepholes, input_forget, count)

    def cell(b: Builder, layer: _Layer, projected: Value, states: Sequence[Value]) -> list[Value]:
        (h, c, has_begun), n = states, layer.number
        query = b.unsqueeze(b.matmul(h, element_at(b, query_weights, n)), 1)
        terms = b.mul(b.map("tanh", b.add(element_at(b, keys, n), query)), element_at(b, scorer, n))
        scores = b.squeeze(b.reduce("add", terms, [2]), 2)
        scores = b.select(b.lt(b.iota(places), b.unsqueeze(lengths, 1)), scores, -math.inf)
        context = b.squeeze(b.matmul(b.unsqueeze(b.emit(Softmax((1,)), scores), 1), memory), 1)
        if mixer:
            context = b.matmul(b.concat([h, context], 1), element_at(b, mixer, n))
        added = b.mul(b.matmul(context, element_at(b, feedback, n)), b.reduce("max", has_begun, [1]))
        return [*plain(b, layer, b.add(projected, added), [h, c]), b.full(h.shape, 1, h.dtype)]

    network = _Network(cell, 4, functions, clip, direction, hidden_size, 0)
    own = b.narrow(weights, 2, 0, inputs)
    return network.run(b, x, own, recurrence, bias, sequence_lens, [initial_h, initial_c, None])[:3]
