"""Runs the feed-forward layers of the experts that were chosen."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

from graphkiln.frontends.onnx.operators.activations import gelu, relu, swish
from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Value
from graphkiln.ops import ArgSort, Builder, MatMul
from graphkiln.ops.grouped import GroupedMatMul, few_rows_for

ExpertFunction: TypeAlias = Literal["relu", "relu2", "gelu", "silu", "identity", "swiglu", "geglu"]


@immutable
class Projection:
    """One linear layer of every expert. Each tensor starts with an axis for the experts and one for N."""

    gemm: MatMul
    weights: Sequence[Value]
    bias: Value | None

    def columns(self, b: Builder, start: int, count: int, step: int) -> Projection:
        weights = [b.narrow(each, 1, start, count, step) for each in self.weights]
        return replace(self, weights=weights, bias=self.bias and b.narrow(self.bias, 1, start, count, step))

    def apply(self, b: Builder, rows: Value, experts: Value, few_rows: int) -> Value:
        weights = [b.move_axis(self.weights[0], 1, 2)] if self.gemm == MatMul() else self.weights
        result = b.emit(GroupedMatMul(self.gemm, few_rows), rows, *weights, experts)
        return b.add(result, b.take(self.bias, experts, 0)) if self.bias else result


@immutable
class ExpertActivation:
    """Only SwiGLU has parameters."""

    name: ExpertFunction
    alpha: float
    beta: float
    limit: float
    limits_result: bool
    """Whether the limit is on the activated gate, and not on its input."""

    @property
    def needs_gate(self) -> bool:
        return self.name in ("swiglu", "geglu")

    def of(self, b: Builder, x: Value) -> Value:
        match self.name:
            case "relu":
                return relu(b, x)
            case "relu2":
                return b.mul(relu(b, x), relu(b, x))
            case "gelu" | "geglu":
                return gelu(b, x, approximate="tanh")
            case "silu":
                return swish(b, x)
            case "swiglu" if self.limits_result:
                return self._capped(b, swish(b, x, alpha=self.alpha))
            case "swiglu":
                return swish(b, self._capped(b, x), alpha=self.alpha)
        return x

    def factor(self, b: Builder, linear: Value) -> Value:
        """What the activated gate is multiplied by."""
        if self.name != "swiglu":
            return linear
        if self.limit != math.inf:
            linear = b.clamp(linear, -self.limit, self.limit)
        return b.add(linear, self.beta) if self.beta else linear

    def _capped(self, b: Builder, x: Value) -> Value:
        return x if self.limit == math.inf else b.min(x, self.limit)


@immutable
class Experts:
    first: Projection
    linear: Projection | None
    """If there is one, `first` is its gate."""
    activation: ExpertActivation
    last: Projection

    def mix(self, b: Builder, x: Value, chosen: Value, shares: Value) -> Value:
        """`x` is `[tokens, hidden]`, and the others `[tokens, k]`. Each choice is a row, sorted by expert."""
        tokens, k = chosen.shape
        choices = b.reshape(chosen, [tokens * k])
        order = b.emit(ArgSort(0), choices)
        experts, rows = b.take(choices, order, 0), b.take(x, b.div(order, k), 0)
        few_rows = few_rows_for(b.static(self.last.weights[0].shape[0]), b.static(k))

        inner = self.activation.of(b, self.first.apply(b, rows, experts, few_rows))
        if self.linear:
            inner = b.mul(inner, self.activation.factor(b, self.linear.apply(b, rows, experts, few_rows)))
        results = self.last.apply(b, inner, experts, few_rows)

        places = b.inverse_permutation(order)
        terms = b.mul(b.take(results, b.reshape(places, (tokens, k)), 0), b.unsqueeze(shares, 2))
        return b.reshape(b.reduce("add", terms, [1]), x.shape)
