"""From a float model to an ordinary ONNX model of lower precision."""

from graphkiln.quantizer.driver import quantize

__all__ = ["quantize"]
