"""ONNX Runtime's operators that generate text, each a loop over the subgraph of its decoder."""

from graphkiln.frontends.onnx.operators.decoding import beams, greedy, ngrams

__all__ = ["beams", "greedy", "ngrams"]
