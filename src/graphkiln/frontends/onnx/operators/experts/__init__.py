"""Mixtures of experts, in which each token goes through a few of many feed-forward layers."""

from graphkiln.frontends.onnx.operators.experts import mixtures, routing

__all__ = ["mixtures", "routing"]
