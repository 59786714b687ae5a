"""The attention operators, which all lower to the `Attention` composite, and rotary embedding."""

from graphkiln.frontends.onnx.operators.attention import group_query, multi_head, rotary, standard

__all__ = ["group_query", "multi_head", "rotary", "standard"]
