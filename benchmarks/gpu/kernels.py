"""Lone operators at dynamic sizes, beside PyTorch's. A time is that of a whole call, with its wait."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.parser

import graphkiln as gk
from benchmarks.timing import check, in_turns, milliseconds

HEADER = ["operator", "graphkiln, ms", "PyTorch, ms", "× PyTorch"]


class Case(NamedTuple):
    graph: str
    feeds: dict[str, np.ndarray]
    pytorch: Callable[..., Any]
    constants: dict[str, Any]
    precision: str = "fp32"


def cases(shrink: int, device: str) -> Iterator[tuple[str, Case]]:
    import torch

    random, side, words = np.random.default_rng(0), 4096 // shrink, 151_936 // shrink

    def normal(*shape: int, dtype: type = np.float32) -> np.ndarray:
        return random.standard_normal(shape, np.float32).astype(dtype)

    graph = "(float[1, n] x) => (float[1, 50] y) { y, at = TopK(x, k) }"
    yield f"TopK, 50 of {words:,}", Case(graph, {"x": normal(1, words)}, lambda x: x.topk(50)[0], {"k": [50]})

    graph = """(float[m, 64] x, int64[n, 1] at, float[n, 64] updates) => (float[m, 64] y) {
        y = ScatterND<reduction = "add">(x, at, updates) }"""
    feeds = {
        "x": normal(side, 64),
        "at": random.integers(side, size=(words, 1)),
        "updates": normal(words, 64),
    }
    yield (
        f"ScatterND, adding {words:,} rows",
        Case(graph, feeds, lambda x, at, updates: x.index_add(0, at[:, 0], updates), {}),
    )

    graph = "(float[m, n] x, float[n] c) => (float[m, n] y) { y = Add(x, c) }"
    yield (
        f"Add, {side} × {side}",
        Case(graph, {"x": normal(side, side), "c": normal(side)}, lambda x, c: x + c, {}),
    )

    graph = "(float[m, n] x) => (float[m, n] y) { y = Softmax(x) }"
    yield f"Softmax, {side} × {side}", Case(graph, {"x": normal(side, side)}, lambda x: x.softmax(-1), {})

    weights = normal(side, side, dtype=np.float16) / 64
    theirs = torch.tensor(weights.T.copy(), device=device)
    graph = f"(float16[m, {side}] x) => (float16[m, {side}] y) {{ y = MatMul(x, w) }}"
    for rows in 1, side:
        case = Case(
            graph, {"x": normal(rows, side, dtype=np.float16)}, lambda x: x @ theirs.T, {"w": weights}, "fp16"
        )
        yield f"MatMul in fp16, {rows} × {side} × {side}", case


def rows(device: str, rounds: int) -> Iterator[list[str]]:
    import torch

    for name, case in cases(1 if device == "cuda" else 256, device):
        proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> case {case.graph}')
        proto.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.array(x), k) for k, x in case.constants.items()
        )
        model = gk.compile(proto, target="gpu", precision=case.precision)
        feeds = {key: torch.tensor(x, device=device) for key, x in case.feeds.items()}

        def theirs(case: Case = case, feeds: dict[str, Any] = feeds) -> Any:
            result = case.pytorch(**feeds)
            getattr(torch, device).synchronize()
            return result

        def ours(model: gk.Model = model, feeds: dict[str, Any] = feeds) -> Any:
            return model.run(feeds)["y"]

        check(
            name, [np.asarray(ours())], [theirs().cpu().numpy()], 1e-5 if case.precision == "fp32" else 2e-3
        )
        seconds = in_turns({"ours": ours, "theirs": theirs}, rounds, turn=0.05, pause=0)
        yield [name, *map(milliseconds, seconds.values()), f"{seconds['theirs'] / seconds['ours']:.2f}"]
