"""The operators of hybrid language models beside ONNX Runtime's, for one token and for a prompt.

The sizes are those of a layer of Qwen3.5, and the number of tokens is dynamic, as in a model's file.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx

from benchmarks.operators.case import Case, Fed, Given, between, floats, indices, measure, weights
from benchmarks.timing import describe_machine, parser, print_table

KEY_HEADS, HEADS, SIZE, HIDDEN = 16, 32, 128, 2048
CHANNELS = (2 * KEY_HEADS + HEADS) * SIZE
TOKENS = -1
"""Stands in a shape for the number of tokens."""


class Layer(Case):
    def __init__(self, count: int, node: str, *operands: object, outputs: int = 1, note: str = "") -> None:
        self.name = node.partition("<")[0] + note
        self._shapes = {f"x{n}": x.shape for n, x in enumerate(operands) if isinstance(x, Fed)}
        sized = [
            replace(x, shape=tuple(count if size == TOKENS else size for size in x.shape))
            if isinstance(x, Fed)
            else x
            for x in operands
        ]
        super().__init__(f"com.microsoft.{node}", *sized, outputs=outputs)

    def build(self) -> tuple[bytes, dict[str, np.ndarray]]:
        serialized, feeds = super().build()
        model = onnx.load_from_string(serialized)
        for info in model.graph.input:
            shape = self._shapes.get(info.name, feeds[info.name].shape)
            dims = ["tokens" if size == TOKENS else size for size in shape]
            info.type.CopyFrom(onnx.helper.make_tensor_type_proto(info.type.tensor_type.elem_type, dims))
        return model.SerializeToString(), feeds


def layers(count: int) -> Iterator[Layer]:
    def rows(*shape: int) -> Fed:
        return floats(1, TOKENS, *shape)

    keys = between(-0.15, 0.15, 1, TOKENS, KEY_HEADS * SIZE)  # Each is about 1 long.
    values, state = rows(HEADS * SIZE), floats(1, HEADS, SIZE, SIZE)
    decay, beta = between(-1, 0, 1, TOKENS, HEADS), between(0, 1, 1, TOKENS, HEADS)
    attention = f"LinearAttention<q_num_heads={KEY_HEADS},kv_num_heads={HEADS}>"
    yield Layer(count, attention, keys, keys, values, state, decay, beta, outputs=2)
    delta_net = "GatedDeltaNet<qk_l2_norm=1>", rows(CHANNELS), None, None, None
    yield Layer(count, *delta_net, decay, beta, state, outputs=2)
    by_key = between(-1, 0, 1, TOKENS, HEADS, SIZE)
    yield Layer(count, *delta_net, by_key, beta, state, outputs=2, note=", decay by key")
    taps, history = weights(CHANNELS, 1, 4), floats(1, CHANNELS, 3)
    silu = '<activation="silu">'
    yield Layer(
        count, "CausalConvWithState" + silu, floats(1, CHANNELS, TOKENS), taps, None, history, outputs=2
    )
    samples, offsets = floats(TOKENS, CHANNELS), Given(np.array([0, count], np.int32))
    yield Layer(count, "VarlenCausalConvWithState" + silu, samples, taps, offsets, None, history, outputs=2)
    yield Layer(count, "LinearAttentionGate", rows(HEADS), weights(HEADS), weights(HEADS), beta, outputs=2)
    yield Layer(count, "GatedRMSNorm", values, weights(SIZE), values)
    rotary = "MRotaryEmbedding<mrope_section=[11,11,10],mrope_layout=1,num_heads=8,rotary_embedding_dim=64>"
    yield Layer(
        count, rotary, rows(HIDDEN), indices(4096, 3, 1, TOKENS), weights(4096, 32), weights(4096, 32)
    )
    yield Layer(count, "GatedAdd", rows(HIDDEN), rows(HIDDEN), rows(1))
    yield Layer(count, "ScaledSiLU<alpha=0.5>", rows(HIDDEN))
    streams = rows(4, HIDDEN)
    yield Layer(count, "BranchwiseRMSNorm", streams, weights(4, HIDDEN))
    yield Layer(count, "HyperConnectionPreMix", streams, rows(4))
    yield Layer(count, "HyperConnectionPostMix", streams, rows(HIDDEN), rows(4), rows(4, 4))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("pattern", nargs="?", default="", help="a regular expression for the operators")
    arguments.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 256])
    options = arguments.parse_args()

    def rows() -> Iterator[list[str]]:
        for count in options.tokens:
            for layer in layers(count):
                if re.match(options.pattern, str(layer)):
                    ours, theirs = measure(layer, options.threads, options.rounds).values()
                    times = f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", f"{theirs / ours:.2f}"
                    yield [layer.name, str(count), *times]

    print(f"{describe_machine(options.threads)}. Times are in µs.\n")
    print_table(["operator", "tokens", "graphkiln", "ONNX Runtime", "× ONNX Runtime"], rows())


if __name__ == "__main__":
    main()
