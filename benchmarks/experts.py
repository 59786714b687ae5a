"""Times one layer of a mixture of experts beside ONNX Runtime, for one token and for prompts."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from benchmarks import engines
from benchmarks.timing import check, describe_machine, in_turns, milliseconds, parser, print_table

TOKENS = 1, 32, 512
ROUTINGS = 16
"""Calls take turns with so many, or the experts of a lone token would stay in the cache."""


class Layer(NamedTuple):
    experts: int
    k: int
    hidden: int
    inner: int


class Format(NamedTuple):
    bits: int
    block_size: int = 0
    accuracy_level: int = 0


LAYERS = {"64 small experts": Layer(64, 8, 1024, 512), "8 large experts": Layer(8, 2, 1536, 2048)}
FORMATS = {
    "float32": Format(32),
    "int4, blocks of 32": Format(4, 32),
    "int4, blocks of 32, level 4": Format(4, 32, 4),
    "int4, by column": Format(4),
    "int8, blocks of 128": Format(8, 128),
    "int8, by column": Format(8),
}


def weights(count: int, columns: int, depth: int, form: Format) -> list[np.ndarray]:
    """Those of one projection, their scales if they have any, and the bias."""
    random = np.random.default_rng(depth)
    bias = random.standard_normal((count, columns), np.float32)
    if form.bits == 32:
        return [random.standard_normal((count, columns, depth), np.float32) / np.float32(depth**0.5), bias]
    codes = random.integers(0, 256, (count, columns, depth * form.bits // 8), np.uint8)
    grid = (count, columns, depth // form.block_size) if form.block_size else (count, columns)
    return [codes, (random.uniform(2, 4, grid) / 2**form.bits / depth**0.5).astype(np.float32), bias]


def model_of(layer: Layer, form: Format) -> bytes:
    count, k, hidden, inner = layer
    arrays = [*weights(count, 2 * inner, hidden, form), *weights(count, hidden, inner, form)]
    constants = [numpy_helper.from_array(array, f"w{n}") for n, array in enumerate(arrays)]
    names = ["x", "logits", *(constant.name for constant in constants)]
    attributes = {"k": k, "activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
    if form.bits != 32:
        attributes |= {"expert_weight_bits": form.bits, "accuracy_level": form.accuracy_level}
    if form.block_size:
        attributes["block_size"] = form.block_size
    node = helper.make_node("MoE" if form.bits == 32 else "QMoE", names, ["y"], domain="com.microsoft")
    node.attribute.extend(itertools.starmap(helper.make_attribute, attributes.items()))
    x, logits, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["tokens", width])
        for name, width in (("x", hidden), ("logits", count), ("y", hidden))
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "experts", [x, logits], [y], constants)
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())


def rerouted(call: engines.Call, feeds: dict[str, np.ndarray], logits: np.ndarray) -> engines.Call:
    turns = itertools.cycle(logits)

    def run() -> list[np.ndarray]:
        feeds["logits"] = next(turns)
        return call()

    return run


def rows(threads: int, rounds: int) -> Iterator[list[str]]:
    random = np.random.default_rng(0)
    for (name, layer), (label, form) in itertools.product(LAYERS.items(), FORMATS.items()):
        file, feeds = model_of(layer, form), dict[str, np.ndarray]()
        loaded = {e.__name__: e(file, feeds, threads) for e in (engines.graphkiln, engines.onnxruntime)}
        for tokens in TOKENS:
            feeds["x"] = random.standard_normal((tokens, layer.hidden), np.float32)
            logits = random.standard_normal((ROUTINGS, tokens, layer.experts), np.float32)
            calls = {engine: rerouted(call, feeds, logits) for engine, call in loaded.items()}
            rounds_to_bytes = form.block_size and (form.bits == 8 or form.accuracy_level == 4)
            check(name, calls["graphkiln"](), calls["onnxruntime"](), 1e-2 if rounds_to_bytes else 1e-4)
            own, peer = in_turns(calls, rounds).values()
            yield [name, label, str(tokens), milliseconds(own), milliseconds(peer), f"{peer / own:.2f}"]


def main() -> None:
    options = parser(__doc__).parse_args()
    print(f"{describe_machine(options.threads)}. Times are in ms.\n")
    header = ["layer", "weights", "tokens", "graphkiln", "ONNX Runtime", "× ONNX Runtime"]
    print_table(header, rows(options.threads, options.rounds))


if __name__ == "__main__":
    main()
