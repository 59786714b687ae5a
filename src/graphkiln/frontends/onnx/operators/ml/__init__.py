"""The domain `ai.onnx.ml`: classical models, and the preparation of their features."""

from graphkiln.frontends.onnx.operators.ml import encoders, features, linear, maps, svm, trees

__all__ = ["encoders", "features", "linear", "maps", "svm", "trees"]
