"""The layers of language models that keep a state of fixed size in place of a KV cache, and their gates."""

from graphkiln.frontends.onnx.operators.hybrid import (
    gated_delta_net,
    gates,
    hyper_connections,
    linear_attention,
    ragged,
)

__all__ = ["gated_delta_net", "gates", "hyper_connections", "linear_attention", "ragged"]
