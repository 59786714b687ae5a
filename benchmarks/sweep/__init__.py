"""Checks every family of timm and of transformers against ONNX Runtime. docs/sweep.md has the method."""
