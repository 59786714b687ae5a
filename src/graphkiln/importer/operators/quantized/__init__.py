"""Operators on quantised tensors, from the standard and from `com.microsoft`."""

from graphkiln.importer.operators.quantized import gguf, layers, linear, products, weights

__all__ = ["gguf", "layers", "linear", "products", "weights"]
