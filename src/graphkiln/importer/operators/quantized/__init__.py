"""Operators on quantised tensors, from the standard and from `com.microsoft`."""

from graphkiln.importer.operators.quantized import fused, gguf, layers, linear, products, weights

__all__ = ["fused", "gguf", "layers", "linear", "products", "weights"]
