"""Chooses the experts of each token, and the share that each has in its result."""

import math

from graphkiln.frontends.onnx.operators.activations import wide_float
from graphkiln.frontends.onnx.operators.quantized.linear import MICROSOFT
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.ir.module import Value
from graphkiln.ir.size import product
from graphkiln.ir.types import BOOL, FLOAT32
from graphkiln.ops import ArgSort, Builder, Softmax
from graphkiln.ops.rules import expect

MIN_SHARE = 1e-8
"""ONNX Runtime leaves out an expert whose given weight is no more than this, so a negative one too."""
MIN_SCORE = 1e-20


def best_experts(b: Builder, logits: Value, k: int, last_wins: bool) -> Value:
    """`[tokens, k]`. ONNX Runtime's kernels differ in which of two equal logits wins."""
    count = b.static(logits.shape[1])
    expect(0 < k <= count, f"'k' is {k}, but there are {count} experts")
    if not last_wins:
        return b.emit(ArgSort(1, True, k), logits)
    return b.sub(count - 1, b.emit(ArgSort(1, True, k), b.narrow(logits, 1, count - 1, count, -1)))


def softmax_shares(b: Builder, logits: Value, experts: Value, normalize: bool) -> Value:
    if normalize:
        return b.emit(Softmax((1,)), b.take_along_last(logits, experts))
    return b.take_along_last(b.emit(Softmax((1,)), logits), experts)


def positive_shares(b: Builder, shares: Value, normalize: bool) -> Value:
    if normalize:
        total = b.reduce("add", shares, [1])
        shares = b.select(b.eq(total, 0), 0, b.div(shares, total))
    return b.select(b.le(shares, MIN_SHARE), 0, shares)


def _is_among_best(b: Builder, scores: Value, count: int) -> Value:
    """Along the second of two axes. Of equal scores, the first is the better."""
    best = b.unsqueeze(b.emit(ArgSort(1, True, count), scores), 1)
    return b.squeeze(b.reduce("max", b.eq(best, b.iota(scores.shape[1], 1, 3)), [2]), 2)


@operator("MoEGroupRouter", domain=MICROSOFT)
def moe_group_router(
    b: Builder,
    logits: Value,
    expert_bias: Value,
    projection_weight: Value | None = None,
    *,
    top_k: int,
    n_group: int = 1,
    topk_group: int = 1,
    group_topk: int = 2,
    router_sentinel: float = -10000.0,
    node: Node,
) -> list[Value | None]:
    """The experts come from the best groups. The bias counts in choosing them, but not in their shares."""
    expect(logits.rank >= 2, f"the logits must have at least 2 axes, but are {logits.type}")
    tokens, wants_all = product(logits.shape[:-1]), node.wants(1) or node.wants(2)
    rows = b.reshape(wide_float(b, logits), (tokens, logits.shape[-1]))
    if projection_weight is not None:
        expect(wants_all, "'projection_weight' goes only with the outputs for all the scores")
        expect(projection_weight.rank == 2, f"'projection_weight' cannot be {projection_weight.type}")
        rows = b.matmul(rows, b.transpose(wide_float(b, projection_weight), (1, 0)))
    count = b.static(rows.shape[1])
    expect(n_group > 0 and count % n_group == 0, f"{count} experts cannot form {n_group} equal groups")
    expect(0 < topk_group <= n_group, f"'topk_group' is {topk_group}, but there are {n_group} groups")
    expect(0 < top_k <= count, f"'top_k' is {top_k}, but there are {count} experts")
    expect(group_topk > 0, f"'group_topk' is {group_topk}, but must be positive")
    scores = b.map("sigmoid", b.cast(rows, FLOAT32))
    bias = b.conform(expert_bias, [count], f"'expert_bias' must be [{count}], but is {expert_bias.type}")
    biased = b.add(scores, b.cast(bias, FLOAT32))
    if wants_all:
        expect(not node.wants(0), "'router_probs' cannot be had together with all the scores")
        expect(n_group == 1, "all the scores can be had only if there is one group")
        return [None, biased, scores]
    size, is_allowed = count // n_group, b.full(biased.shape, True, BOOL)
    if topk_group < n_group:
        groups = b.reshape(biased, (tokens, n_group, size))
        leaders = b.take_along_last(groups, b.emit(ArgSort(2, True, min(group_topk, size)), groups))
        totals = b.squeeze(b.reduce("add", leaders, [2]), 2)
        is_allowed = b.repeat(_is_among_best(b, totals, topk_group), 1, size)
    is_chosen = b.map("and", is_allowed, _is_among_best(b, b.select(is_allowed, biased, -math.inf), top_k))
    logarithms = b.map("log", b.max(scores, MIN_SCORE))
    return [b.cast(b.select(is_chosen, logarithms, router_sentinel), logits.dtype)]
