"""Operators on quantised tensors, from the standard and from `com.microsoft`."""

from graphkiln.frontends.onnx.operators.quantized import fused, gguf, layers, linear, matmul, packed, weights

__all__ = ["fused", "gguf", "layers", "linear", "matmul", "packed", "weights"]
